//go:build e2e

package main

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// timeHost compares the CPU time of a container's whole lifecycle, from the shim's launch to its exit.
func timeHost() error {
	const cpu topic = "CPU time of a container that runs `true`"
	var inVMM samples
	all := candidates()
	times, err := interleave(all, *rounds, func(c candidate) (time.Duration, error) {
		before := runtimesCPU()
		vmm, err := c.runAndDelete()
		if c.is(ours) {
			inVMM = append(inVMM, vmm)
		}
		return runtimesCPU() - before, err
	})
	if err != nil {
		return err
	}
	whole, outside := row{Name: "All of the runtime's processes", Unit: "ms"}, slices.Clone(times[len(all)-1])
	for i, c := range all {
		*c.field(&whole) = times[i].millis()
	}
	for i := range outside {
		outside[i] -= inVMM[i+1]
	}
	cpu.add(whole)
	cpu.add(row{Name: "Those outside the VMM and guest", Unit: "ms", Runc: whole.Runc, Value: outside.millis(), Goal: timesRunc(1)})
	return nil
}

// runAndDelete runs a container and deletes it in a separate step, so that the VMM's CPU time can be read in between.
func (c candidate) runAndDelete() (vmm time.Duration, err error) {
	defer remove("bench")
	if _, err := output(slices.Concat([]string{"ctr", "run", "-d"}, c.flags, []string{image, "bench", "true"})...); err != nil {
		return 0, err
	}
	time.Sleep(scaled(100 * time.Millisecond))
	for tries := 0; c.is(ours) && vmm == 0; tries++ {
		record, err := onlySandbox()
		if err != nil || tries > 100 {
			return 0, errors.Join(errors.New("the sandbox did not stop"), err)
		}
		vmm = record.VMMTime
		if vmm == 0 {
			time.Sleep(scaled(100 * time.Millisecond))
		}
	}
	return vmm, nil
}

// runtimesCPU returns the CPU time of the environment's processes, excluding containerd, this program and the clients.
func runtimesCPU() time.Duration {
	var self, children unix.Rusage
	_, _ = unix.Getrusage(unix.RUSAGE_SELF, &self), unix.Getrusage(unix.RUSAGE_CHILDREN, &children) // They cannot fail.
	clients := self.Utime.Nano() + self.Stime.Nano() + children.Utime.Nano() + children.Stime.Nano()
	return environmentCPU() - processCPU(int(numberIn(os.Getenv("AGENTVM_ENV_DIR")+"/containerd.pid", ""))) - time.Duration(clients)
}

// environmentCPU returns the CPU time of the environment's top cgroup, which includes processes that have exited.
func environmentCPU() time.Duration {
	if nanos := numberIn("/sys/fs/cgroup/cpuacct/cpuacct.usage", ""); nanos > 0 {
		return time.Duration(nanos)
	}
	return time.Duration(numberIn("/sys/fs/cgroup/cpu.stat", "usage_usec")) * time.Microsecond
}

func processCPU(pid int) time.Duration {
	const schedulersClock = 2
	var used unix.Timespec
	_ = unix.ClockGettime(int32(^pid<<3|schedulersClock), &used) // A process that has exited counts as zero.
	return time.Duration(used.Nano())
}

// numberIn returns the number after a label in a file, or 0.
func numberIn(path, label string) (n int64) {
	content, _ := os.ReadFile(path)
	if _, rest, found := strings.Cut(string(content), label); found {
		_, _ = fmt.Sscan(rest, &n)
	}
	return n
}
