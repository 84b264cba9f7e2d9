//go:build e2e

package main

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/agentvm/agentvm/internal/settings"
)

var otherKernel = flag.String("kernel", "", "the guest kernel that the part `kernel` compares ours with")

const kernels topic = "The guest's kernel"

// withSettings returns agentvm as a candidate, with extra lines in the node's settings.
func withSettings(name, lines string) (candidate, error) {
	path := "/etc/agentvm/" + name + ".toml"
	node, err := os.ReadFile(settings.DefaultPath)
	if err == nil {
		err = os.WriteFile(path, append(node, lines...), 0o600)
	}
	return candidate{flags: slices.Concat(ours.flags, []string{"--runtime-config-path", path})}, err
}

// compareKernels measures the start and the idle cost under our guest kernel and another, with all else the same.
func compareKernels() error {
	if *otherKernel == "" {
		return errors.New("name the other kernel with -kernel")
	}
	const cold = "templates = false\n"
	other := fmt.Sprintf("kernel = %q\n", *otherKernel)
	var all []candidate
	for i, lines := range []string{other, "", other + cold, cold} {
		c, err := withSettings(fmt.Sprint("kernel-", i), lines)
		if err != nil {
			return err
		}
		all = append(all, c)
	}
	times, err := interleave(all, *rounds, timeStart("ctr"))
	if err != nil {
		return err
	}
	addKernelRows("`ctr run --rm … true`", "ms", times[0].millis(), times[1].millis())
	addKernelRows("The same with `templates = false`", "ms", times[2].millis(), times[3].millis())

	var memory, cpu [2]float64
	for i, c := range all[:2] {
		others := processes()
		ids, err := c.startIdle(idleCount)
		if err == nil {
			time.Sleep(settleTime)
			cpu[i], memory[i] = idleCPUPercent(others), proportionalMiB(others)/idleCount
		}
		remove(ids...)
		if err != nil {
			return err
		}
	}
	addKernelRows("Memory of an idle container (PSS)", "MiB", memory[0], memory[1])
	addKernelRows("Its CPU, as a share of one core", "%", cpu[0], cpu[1])
	return nil
}

func addKernelRows(name, unit string, other, own float64) {
	kernels.add(row{Name: name + ", with the other kernel", Unit: unit, Value: other})
	kernels.add(row{Name: "With ours", Unit: unit, Value: own})
	kernels.add(row{Name: "Ours ÷ the other", Value: own / other})
}
