//go:build e2e

package main

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/agentvm/agentvm/internal/sandbox/inventory"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/vm/driver"
)

const (
	runtime    = "io.containerd.agentvm.v2"
	image      = "agentvm.test/busybox:latest"
	blockRoot  = "--annotation=io.agentvm.rootfs=block"
	sharedRoot = "--annotation=io.agentvm.rootfs=shared"
)

var inLab = os.Getenv("AGENTVM_LAB") == "1"

// fewerInLab scales a number of files down for the lab, which is 10 to 50 times slower.
func fewerInLab(files int) int {
	if inLab {
		return files / 20
	}
	return files
}

// fewRounds is the number of rounds for measurements that take seconds each.
func fewRounds() int { return min(*rounds, 3) }

func where() string {
	vmm := map[string]string{"firecracker": "Firecracker", "qemu": "QEMU"}[os.Getenv("AGENTVM_VMM")]
	switch {
	case inLab:
		return vmm + " in the lab, with everything emulated"
	case driver.CheckKVM() != nil:
		return vmm + " emulating the guest, with the rest native"
	}
	return vmm + " on hardware"
}

// scaled multiplies a wait by the factor that the test environment applies to its timeouts.
func scaled(onHardware time.Duration) time.Duration {
	factor, _ := strconv.Atoi(os.Getenv("AGENTVM_DEADLINE_FACTOR"))
	return onHardware * time.Duration(max(factor, 1))
}

func inContainer(id, script string) ([]byte, error) {
	return output("ctr", "task", "exec", "--exec-id", "bench", id, "sh", "-ec", script)
}

// remove deletes containers. It ignores failures, because the next use of the ID reports them.
func remove(ids ...string) {
	_, _ = output(append([]string{"ctr", "task", "rm", "-f"}, ids...)...)
	_, _ = output(append([]string{"ctr", "container", "rm"}, ids...)...)
}

func listSandboxes() ([]inventory.Record, error) {
	node, err := settings.Load("")
	if err != nil {
		return nil, err
	}
	return inventory.List(node)
}

func onlySandbox() (inventory.Record, error) {
	records, err := listSandboxes()
	if err != nil || len(records) != 1 {
		return inventory.Record{}, errors.Join(fmt.Errorf("want one sandbox, got %d", len(records)), err)
	}
	return records[0], nil
}

// fileServers returns the PIDs of the running file servers.
func fileServers() ([]int, error) {
	pids := slices.DeleteFunc(processes(), func(pid int) bool {
		program, _ := os.Readlink(fmt.Sprintf("/proc/%d/exe", pid)) // A process that has exited has no program.
		return filepath.Base(program) != "agentvm-fs"
	})
	if len(pids) == 0 {
		return nil, errors.New("no file server is running")
	}
	return pids, nil
}

// hostLayer returns the directory from which clients read a container's changes.
func hostLayer(id string) (string, error) {
	mounts, err := output("ctr", "snapshots", "mounts", "/target", id)
	if err != nil {
		return "", err
	}
	match := regexp.MustCompile(`upperdir=([^,\s]+)`).FindSubmatch(mounts)
	if match == nil {
		return "", fmt.Errorf("the root of %s is not an overlay: %s", id, mounts)
	}
	return string(match[1]), nil
}

func output(args ...string) ([]byte, error) {
	stdout, err := exec.Command(args[0], args[1:]...).Output()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		return nil, fmt.Errorf("%s: %w: %s", args, err, exit.Stderr)
	}
	return stdout, err
}

type samples []time.Duration

func (s samples) median() time.Duration { return slices.Sorted(slices.Values(s))[(len(s)-1)/2] }

func (s samples) millis() float64 { return s.median().Seconds() * 1000 }

// over is the ratio of two medians.
func (s samples) over(other samples) float64 { return s.millis() / other.millis() }

// String lists the samples in the order in which they were taken.
func (s samples) String() string {
	var all []string
	for _, took := range s {
		all = append(all, strconv.FormatInt(took.Milliseconds(), 10))
	}
	return strings.Join(all, " ") + " ms"
}
