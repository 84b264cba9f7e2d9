//go:build e2e

package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"time"

	"github.com/agentvm/agentvm/internal/sandbox"
	"github.com/agentvm/agentvm/internal/vmm"
)

const (
	runtime   = "io.containerd.agentvm.v2"
	image     = "agentvm.test/busybox:latest"
	blockRoot = "--annotation=io.agentvm.rootfs=block"
)

var inLab = os.Getenv("AGENTVM_LAB") == "1"

// fewRounds is for what takes seconds each time.
func fewRounds() int { return min(*rounds, 3) }

func where() string {
	driver := os.Getenv("AGENTVM_VMM")
	switch {
	case inLab:
		return driver + " in the lab, under emulation"
	case vmm.CheckKVM() != nil:
		return driver + " under emulation"
	}
	return driver + " on hardware"
}

func heading(what string, rounds int) {
	fmt.Printf("\n%s: %s, %d rounds\n%-24s %8s %8s\n", where(), what, rounds, "", "median", "p95")
}

// detach starts a container that sleeps. The flags end with the image.
func detach(id string, flags ...string) error {
	_, err := output(slices.Concat([]string{"ctr", "run", "-d", "--null-io", "--runtime", runtime}, flags, []string{id, "sleep", "100000"})...)
	return err
}

func inContainer(id, script string) ([]byte, error) {
	return output("ctr", "task", "exec", "--exec-id", "bench", id, "sh", "-ec", script)
}

// remove leaves a failure to be found by the next use of the ID.
func remove(id string) {
	_, _ = output("ctr", "task", "rm", "-f", id)
	_, _ = output("ctr", "container", "rm", id)
}

func listSandboxes() (records []sandbox.Record, err error) {
	listing, err := output("agentvm", "ls", "--json")
	if err == nil {
		err = json.Unmarshal(listing, &records)
	}
	return records, err
}

func output(args ...string) ([]byte, error) {
	stdout, err := exec.Command(args[0], args[1:]...).Output()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		return nil, fmt.Errorf("%s: %w: %s", args, err, exit.Stderr)
	}
	return stdout, err
}

type samples []time.Duration

// percentile uses the nearest rank.
func (s samples) percentile(p int) time.Duration {
	return slices.Sorted(slices.Values(s))[(len(s)*p+99)/100-1]
}

func (s samples) print(name string) {
	fmt.Printf("%-24s %5d ms %5d ms\n", name, s.percentile(50).Milliseconds(), s.percentile(95).Milliseconds())
}

// over is the ratio of two medians.
func (s samples) over(other samples) float64 {
	return s.percentile(50).Seconds() / other.percentile(50).Seconds()
}
