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
	otherBuild  = flag.String("build", "", "the other build directory, for the parts build, build-large and build-idle")
)

const (
	kernels topic = "The guest's kernel"
	builds  topic = "Another build"
)

// noSlowerStart bounds the start time of this build, divided by that of the other build.
var noSlowerStart = atMost(1.1)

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
		kernels.compareStarts("`ctr run --rm … true`", all[:2], goal{}, timeStart("ctr")),
		kernels.compareStarts("The same with `templates = false`", all[2:], goal{}, timeStart("ctr")),
		kernels.compareIdle(all[:2]),
	)
}

// bothBuilds returns the other build, such as the one before a change, and this build.
func bothBuilds() ([]candidate, error) {
	if *otherBuild == "" {
		return nil, errors.New("name the other build with -build")
	}
	return []candidate{{flags: []string{"--runtime", *otherBuild + "/bin/containerd-shim-agentvm-v2"}}, ours}, nil
}

func compareBuildStarts() error {
	pair, err := bothBuilds()
	if err != nil {
		return err
	}
	return builds.compareStarts("`ctr run --rm … true`", pair, noSlowerStart, timeStart("ctr"))
}

// compareFirstStarts gives each start an image of 1 GB that no container has used.
func compareFirstStarts() error {
	pair, err := bothBuilds()
	if err != nil {
		return err
	}
	large, err := readImage(largeImage)
	if err != nil {
		return err
	}
	const title = "The first start of a new 1 GB image"
	return builds.compareStarts(title, pair, noSlowerStart, func(c candidate) (time.Duration, error) {
		name, err := large.importVariant()
		if err != nil {
			return 0, err
		}
		return timed(func() error {
			_, err := output(slices.Concat([]string{"ctr", "run", "--rm"}, c.flags, []string{name, "bench", "true"})...)
			return err
		})
	})
}

func compareBuildsIdle() error {
	pair, err := bothBuilds()
	if err != nil {
		return err
	}
	return builds.compareIdle(pair)
}

// compareStarts takes the other candidate and then ours, as compareIdle does.
func (t topic) compareStarts(name string, pair []candidate, target goal, measure func(candidate) (time.Duration, error)) error {
	times, err := interleave(pair, *rounds, measure)
	if err != nil {
		return err
	}
	t.addComparison(name, "ms", times[0].millis(), times[1].millis(), target)
	fmt.Printf("  rounds of the other: %s\n  rounds of ours:      %s\n", times[0], times[1])
	return nil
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
	t.addComparison("Memory of an idle container (PSS)", "MiB", memory[0], memory[1], goal{})
	t.addComparison("Its CPU, as a share of one core", "%", cpu[0], cpu[1], goal{})
	return nil
}

func (t topic) addComparison(name, unit string, other, own float64, target goal) {
	t.add(row{Name: name + ", with the other", Unit: unit, Value: other})
	t.add(row{Name: "With ours", Unit: unit, Value: own})
	t.add(row{Name: "Ours ÷ the other", Value: own / other, Goal: target})
}
