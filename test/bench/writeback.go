//go:build e2e

package main

import (
	"errors"
	"flag"
	"fmt"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/agentvm/agentvm/test/fileload"
)

const (
	writeBack topic = "Write-back from the default root"

	// writeBackScale is how many times more files the second measurement writes.
	writeBackScale = 10
)

var writeBackFiles = flag.Int("writeback-files", fewerInLab(10_000), "the smaller number of files in the part writeback")

// writeBackCost is what it took to write files in the guest and bring them to the host's layer.
type writeBackCost struct {
	files int
	// whole runs until the client has heard of the writer's exit. writing is the part in which the writer ran.
	whole, writing, serverCPU time.Duration
	serverMiB, agentMiB       float64
}

// measureWriteBack checks that the cost of a write-back grows no faster than the number of files.
func measureWriteBack() error {
	files := *writeBackFiles
	if files < 1 {
		return errors.New("-writeback-files must be positive")
	}
	var costs [2]writeBackCost
	for i, count := range []int{files, files * writeBackScale} {
		cost, err := writeFiles(count)
		if err != nil {
			return err
		}
		cost.report()
		costs[i] = cost
	}
	few, many := costs[0], costs[1]
	// The target allows each file to cost a fifth more, for noise.
	addRatio := func(name string, ratio float64) {
		name = fmt.Sprintf("%d ÷ %d files: %s", many.files, few.files, name)
		writeBack.add(row{Name: name, Value: ratio, Goal: atMost(1.2 * writeBackScale)})
	}
	addRatio("time", many.whole.Seconds()/few.whole.Seconds())
	addRatio("the file server's CPU time", many.serverCPU.Seconds()/few.serverCPU.Seconds())
	addRatio("the file server's peak memory", many.serverMiB/few.serverMiB)
	addRatio("the agent's peak memory", many.agentMiB/few.agentMiB)
	moreMiB := many.serverMiB + many.agentMiB - few.serverMiB - few.agentMiB
	perFile := moreMiB * (1 << 20) / float64(many.files-few.files)
	writeBack.add(row{Name: "Their memory for each further file", Unit: "bytes", Value: perFile})
	return nil
}

func (c writeBackCost) report() {
	add := func(name, unit string, value float64) {
		writeBack.add(row{Name: fmt.Sprintf("%d files: %s", c.files, name), Unit: unit, Value: value})
	}
	add("until all are in the host's layer", "s", c.whole.Seconds())
	add("of that, outside the writer's run", "s", (c.whole - c.writing).Seconds())
	add("the file server's CPU time", "s", c.serverCPU.Seconds())
	add("the file server's peak memory", "MiB", c.serverMiB)
	add("the agent's peak memory", "MiB", c.agentMiB)
}

// A container cannot see the agent's process, so sampleMemory records the anonymous memory of the whole guest. That is the
// agent's memory, plus a constant amount for a few busybox processes.
const sampleMemory = "grep AnonPages /proc/meminfo >>/dev/shm/samples"

// withUptimes prints the guest's uptime before and after a script.
func withUptimes(script string) string {
	return "read began _ </proc/uptime\n" + script + "\nread ended _ </proc/uptime; echo $began $ended"
}

// writeFiles uses a new container, so that the peaks belong to this number of files. The writer is an exec, whose exit is a
// barrier that leaves the file server and the guest alive to be measured.
func writeFiles(count int) (cost writeBackCost, err error) {
	defer remove("bench")
	sampler := fmt.Sprintf("while :; do %s; sleep %g; done", sampleMemory, scaled(250*time.Millisecond).Seconds())
	if _, err := output("ctr", "run", "-d", "--null-io", "--runtime", runtime, image, "bench", "sh", "-c", sampler); err != nil {
		return cost, err
	}
	// A first exec loads the tools, so that the smaller measurement is not charged with that.
	if _, err := inContainer("bench", fileload.WriteScript("/warm-up", 1)); err != nil {
		return cost, err
	}
	layer, err := hostLayer("bench")
	if err != nil {
		return cost, err
	}
	servers, err := fileServers()
	if err != nil {
		return cost, err
	}
	for _, pid := range servers {
		cost.serverCPU -= processCPU(pid)
	}
	began := time.Now()
	uptimes, err := inContainer("bench", withUptimes(fileload.WriteScript("/out", count)))
	if err != nil {
		return cost, err
	}
	cost.files, cost.whole = count, time.Since(began)
	for _, pid := range servers {
		cost.serverCPU += processCPU(pid)
		cost.serverMiB += float64(numberIn(fmt.Sprintf("/proc/%d/status", pid), "VmHWM:")) / 1024
	}
	var first, last float64
	if _, err := fmt.Sscan(string(uptimes), &first, &last); err != nil {
		return cost, fmt.Errorf("the writer printed %q: %w", uptimes, err)
	}
	cost.writing = time.Duration((last - first) * float64(time.Second))
	// The check comes before the next exec, whose barrier could complete what this one left out.
	if err := fileload.CheckFiles(filepath.Join(layer, "out"), count); err != nil {
		return cost, fmt.Errorf("the host's layer is not complete: %w", err)
	}
	cost.agentMiB, err = peakAgentMiB()
	return cost, err
}

func peakAgentMiB() (float64, error) {
	printed, err := inContainer("bench", sampleMemory+"; awk '$2 > peak { peak = $2 } END { print peak }' /dev/shm/samples")
	if err != nil {
		return 0, err
	}
	kiB, err := strconv.ParseFloat(strings.TrimSpace(string(printed)), 64)
	return kiB / 1024, err
}
