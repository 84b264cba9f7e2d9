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
	"github.com/agentvm/agentvm/internal/settings"
)

const (
	runtime = "io.containerd.agentvm.v2"
	image   = "agentvm.test/busybox:latest"
)

// timeStarts compares the start of a container under runc and agentvm.
func timeStarts() error {
	node, err := os.ReadFile(settings.DefaultPath)
	if err != nil {
		return err
	}
	const coldSettings = "/etc/agentvm/cold.toml"
	if err := os.WriteFile(coldSettings, append(node, "templates = false\n"...), 0o600); err != nil {
		return err
	}
	kinds := []struct {
		name  string
		flags []string
		times samples
	}{
		{name: "runc"},
		{name: "cold", flags: []string{"--runtime", runtime, "--runtime-config-path", coldSettings}},
		{name: "warm", flags: []string{"--runtime", runtime}},
	}
	// The kinds take turns, so that a change in the machine's load affects them alike. Round 0 fills the caches.
	for round := range *rounds + 1 {
		for i := range kinds {
			began := time.Now()
			if _, err := output(slices.Concat([]string{"ctr", "run", "--rm"}, kinds[i].flags, []string{image, "bench", "true"})...); err != nil {
				return err
			}
			if round > 0 {
				kinds[i].times = append(kinds[i].times, time.Since(began))
			}
		}
	}
	last, phases, err := warmPhases()
	if err != nil {
		return err
	}

	where := "on hardware"
	if os.Getenv("AGENTVM_LAB") == "1" {
		where = "in the lab, under emulation"
	} else if last.Emulated {
		where = "under emulation"
	}
	fmt.Printf("\n%s %s: `ctr run --rm … true`, %d rounds\n%-24s %8s %8s\n", last.VMM, where, *rounds, "", "median", "p95")
	for _, kind := range kinds {
		kind.times.print(kind.name)
	}
	median := func(kind int) float64 { return kinds[kind].times.percentile(50).Seconds() }
	fmt.Printf("warm / cold = %.2f, warm / runc = %.2f\n\nphases of a warm start, in the shim\n", median(2)/median(1), median(2)/median(0))
	for _, phase := range last.Phases {
		phases[phase.Name].print(phase.Name)
	}
	return nil
}

// warmPhases starts containers that stay, so that their records can be read.
func warmPhases() (last sandbox.Record, phases map[string]samples, err error) {
	phases = map[string]samples{}
	for range *rounds {
		if _, err := output("ctr", "run", "-d", "--null-io", "--runtime", runtime, image, "bench", "sleep", "1000"); err != nil {
			return last, nil, err
		}
		listing, err := output("agentvm", "ls", "--json")
		_, killErr := output("ctr", "task", "rm", "-f", "bench")
		_, removeErr := output("ctr", "container", "rm", "bench")
		var records []sandbox.Record
		if err := errors.Join(err, killErr, removeErr, json.Unmarshal(listing, &records)); err != nil {
			return last, nil, err
		}
		if len(records) != 1 || records[0].Boot != "warm" {
			return last, nil, fmt.Errorf("want one warm sandbox, got %s", listing)
		}
		last = records[0]
		for _, phase := range last.Phases {
			phases[phase.Name] = append(phases[phase.Name], phase.Took)
		}
	}
	return last, phases, nil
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
