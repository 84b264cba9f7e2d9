//go:build e2e

package main

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/agentvm/agentvm/internal/sandbox"
	"github.com/agentvm/agentvm/internal/settings"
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

	heading("`ctr run --rm … true`", *rounds)
	for _, kind := range kinds {
		kind.times.print(kind.name)
	}
	fmt.Printf("warm / cold = %.2f, warm / runc = %.2f\n\nphases of a warm start, in the shim\n", kinds[2].times.over(kinds[1].times), kinds[2].times.over(kinds[0].times))
	for _, phase := range last.Phases {
		phases[phase.Name].print(phase.Name)
	}
	return nil
}

// warmPhases starts containers that stay, so that their records can be read.
func warmPhases() (last sandbox.Record, phases map[string]samples, err error) {
	phases = map[string]samples{}
	for range *rounds {
		err := detach("bench", image)
		records, listErr := listSandboxes()
		if remove("bench"); err != nil || listErr != nil {
			return last, nil, errors.Join(err, listErr)
		}
		if len(records) != 1 || records[0].Boot != "warm" {
			return last, nil, fmt.Errorf("want one warm sandbox, got %v", records)
		}
		last = records[0]
		for _, phase := range last.Phases {
			phases[phase.Name] = append(phases[phase.Name], phase.Took)
		}
	}
	return last, phases, nil
}
