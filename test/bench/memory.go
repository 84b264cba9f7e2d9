//go:build e2e

package main

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"time"
)

const (
	density topic = "Each of 20 idle containers"

	idleCount = 20
	// settleTime is long enough for a guest to report its free pages.
	settleTime = 10 * time.Second
)

// measureIdle reports the memory and CPU of idle containers, summed over every process that they add to the environment.
func measureIdle() error {
	memory := row{Name: "Memory of an idle container (PSS)", Unit: "MiB", Goal: atMost(20).onFirecracker(), Charted: true}
	node := row{Name: "The same, with what the kernel keeps for it", Unit: "MiB"}
	idle := row{Name: "CPU, as a share of one core", Unit: "%", Goal: atMost(0.5).onFirecracker()}
	for _, c := range candidates() {
		if inLab && c.is(gVisor) {
			continue // In the lab, each idle gVisor container uses an eighth of the only CPU.
		}
		if err := c.runTrue("ctr", "bench"); err != nil {
			return err
		}
		others, kernel := processes(), kernelMiB()
		ids, err := c.startIdle(idleCount)
		if err == nil {
			time.Sleep(settleTime)
			*c.field(&idle) = idleCPUPercent(others)
			*c.field(&memory) = proportionalMiB(others) / idleCount
			*c.field(&node) = *c.field(&memory) + (kernelMiB()-kernel)/idleCount
		}
		if err == nil && c.is(ours) {
			density.add(memory)
			density.add(node)
			density.add(idle)
			density.add(row{Name: "So a node with 64 GiB holds", Value: float64(int(64 << 10 / node.Value))})
			err = measureSuspended(ids, others)
		}
		remove(ids...)
		if err != nil {
			return err
		}
	}
	return nil
}

func measureSuspended(ids []string, others []int) error {
	for _, id := range ids {
		if _, err := output("agentvm", "suspend", id); err != nil {
			return err
		}
	}
	density.add(row{Name: "Memory when suspended (PSS)", Unit: "MiB", Value: proportionalMiB(others) / idleCount, Goal: atMost(10)})
	return nil
}

func processes(except ...int) (pids []int) {
	entries, _ := os.ReadDir("/proc") // It is always there.
	for _, entry := range entries {
		if pid, err := strconv.Atoi(entry.Name()); err == nil && !slices.Contains(except, pid) {
			pids = append(pids, pid)
		}
	}
	return pids
}

func rollupMiB(pid int, field string) float64 {
	return float64(numberIn(fmt.Sprintf("/proc/%d/smaps_rollup", pid), "\n"+field+":")) / 1024
}

func proportionalMiB(others []int) (total float64) {
	for _, pid := range processes(others...) {
		total += rollupMiB(pid, "Pss")
	}
	return total
}

// kernelMiB returns the kernel memory of the whole machine, so unrelated work adds noise.
func kernelMiB() (total float64) {
	for _, field := range []string{"SUnreclaim", "KernelStack", "PageTables", "SecPageTables", "Percpu", "VmallocUsed"} {
		total += float64(numberIn("/proc/meminfo", "\n"+field+":")) / 1024
	}
	return total
}

// idleCPUPercent returns the CPU use of each idle container, as a percentage of one core.
func idleCPUPercent(others []int) float64 {
	const window = 30 * time.Second
	pids := processes(others...)
	used := func() (total time.Duration) {
		for _, pid := range pids {
			total += processCPU(pid)
		}
		return total
	}
	before := used()
	time.Sleep(window)
	return 100 * (used() - before).Seconds() / window.Seconds() / idleCount
}

// measureFreedMemory reports how much memory the VMM returns to the host after its guest has freed 1 GiB.
func measureFreedMemory() error {
	const heldMiB, window = 1024, 30 * time.Second
	defer remove("bench")
	if err := ours.detach("bench", "--mount", "type=tmpfs,src=tmpfs,dst=/held,options=size=2g", image); err != nil {
		return err
	}
	record, err := onlySandbox()
	if err != nil {
		return err
	}
	before := rollupMiB(record.VMMPID, "Pss")
	if _, err := inContainer("bench", fmt.Sprint("dd if=/dev/zero of=/held/all bs=1M count=", heldMiB)); err != nil {
		return err
	}
	held := rollupMiB(record.VMMPID, "Pss")
	if held-before < 0.9*heldMiB {
		return fmt.Errorf("the VMM grew by only %.0f MiB", held-before)
	}
	if _, err := inContainer("bench", "rm /held/all"); err != nil {
		return err
	}
	time.Sleep(window)
	returned := 100 * (held - rollupMiB(record.VMMPID, "Pss")) / heldMiB
	topic("Freed memory").add(row{Name: "Of 1 GiB, back with the host after 30 s", Unit: "%", Value: returned, Goal: atLeast(90)})
	return nil
}
