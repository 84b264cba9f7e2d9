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

var (
	otherKernel = flag.String("kernel", "", "the guest kernel that the part `kernel` compares ours with")
	otherBuild  = flag.String("build", "", "the build directory of the agentvm that the part `build` compares ours with")
)

const (
	kernels topic = "The guest's kernel"
	builds  topic = "Another build"
)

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
	return errors.Join(
		kernels.compareStarts("`ctr run --rm … true`", all[:2]),
		kernels.compareStarts("The same with `templates = false`", all[2:]),
		kernels.compareIdle(all[:2]),
	)
}

// compareBuilds measures the start and the idle cost of this build and of another, such as the one before a change.
func compareBuilds() error {
	if *otherBuild == "" {
		return errors.New("name the other build with -build")
	}
	pair := []candidate{{flags: []string{"--runtime", *otherBuild + "/bin/containerd-shim-agentvm-v2"}}, ours}
	return errors.Join(builds.compareStarts("`ctr run --rm … true`", pair), builds.compareIdle(pair))
}

// compareStarts takes the other candidate and then ours, as compareIdle does.
func (t topic) compareStarts(name string, pair []candidate) error {
	times, err := interleave(pair, *rounds, timeStart("ctr"))
	if err == nil {
		t.addComparison(name, "ms", times[0].millis(), times[1].millis())
	}
	return err
}

func (t topic) compareIdle(pair []candidate) error {
	var memory, cpu [2]float64
	for i, c := range pair {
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
	t.addComparison("Memory of an idle container (PSS)", "MiB", memory[0], memory[1])
	t.addComparison("Its CPU, as a share of one core", "%", cpu[0], cpu[1])
	return nil
}

func (t topic) addComparison(name, unit string, other, own float64) {
	t.add(row{Name: name + ", with the other", Unit: unit, Value: other})
	t.add(row{Name: "With ours", Unit: unit, Value: own})
	t.add(row{Name: "Ours ÷ the other", Value: own / other})
}
