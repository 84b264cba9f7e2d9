//go:build e2e

package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/agentvm/agentvm/internal/sandbox/control"
	"github.com/agentvm/agentvm/internal/sandbox/inventory"
	"github.com/agentvm/agentvm/internal/sys/rpc"
)

const starts topic = "Start"

func timeStart(client string) func(candidate) (time.Duration, error) {
	return func(c candidate) (time.Duration, error) {
		return timed(func() error { return c.runTrue(client, "bench") })
	}
}

func timeStarts() error {
	warm, err := starts.compare(row{Name: "`ctr run --rm … true`", Goal: timesRunc(1.5).onFirecracker(), Charted: true}, timeStart("ctr"))
	if err != nil {
		return err
	}
	starts.add(row{Name: fmt.Sprint("The slowest of those ", len(warm)), Unit: "ms", Value: slices.Max(warm).Seconds() * 1000})
	_, err = starts.compare(row{Name: "`nerdctl run --rm … true`, with a network", Goal: timesRunc(1.3).onFirecracker(), Charted: true}, timeStart("nerdctl"))
	if err != nil {
		return err
	}
	return errors.Join(timeColdStarts(), timePhases(), timeExecs())
}

func timeColdStarts() error {
	cold, err := withSettings("cold", "templates = false\n")
	if err != nil {
		return err
	}
	times, err := interleave([]candidate{cold}, fewRounds(), timeStart("ctr"))
	if err == nil {
		starts.time("`ctr run` with `templates = false`", times[0])
	}
	return err
}

// timePhases reports the phases of a start. Its containers keep running, so that their records can be read.
func timePhases() error {
	var last inventory.Record
	phases := map[string]samples{}
	for range fewRounds() {
		err := ours.detach("bench", image)
		if err == nil {
			last, err = onlySandbox()
		}
		remove("bench")
		if err != nil {
			return err
		}
		if last.Boot != "warm" {
			return fmt.Errorf("the start was %s", last.Boot)
		}
		for _, phase := range last.Phases {
			phases[phase.Name] = append(phases[phase.Name], phase.Took)
		}
	}
	for _, phase := range last.Phases {
		starts.time("Phase: "+phase.Name, phases[phase.Name])
	}
	return nil
}

func roundTrips() (int, error) {
	record, err := onlySandbox()
	if err != nil {
		return 0, err
	}
	return control.Call(context.Background(), record, control.RoundTrips, rpc.Nothing{})
}

func timeExecs() error {
	idOf := func(c candidate) string { return fmt.Sprint("bench-", slices.IndexFunc(candidates(), c.is)) }
	for _, c := range candidates() {
		defer remove(idOf(c))
		if err := c.detach(idOf(c), image); err != nil {
			return err
		}
	}
	toStart, err := roundTrips()
	if err != nil {
		return err
	}
	starts.add(row{Name: "Serial round trips to the agent before the workload runs", Value: float64(toStart), Goal: atMost(4)})
	execs, err := starts.compare(row{Name: "`ctr task exec … true`", Charted: true}, func(c candidate) (time.Duration, error) {
		return timed(func() error {
			_, err := output("ctr", "task", "exec", "--exec-id", "bench", idOf(c), "true")
			return err
		})
	})
	if err != nil {
		return err
	}
	total, err := roundTrips()
	if err == nil {
		starts.add(row{Name: "Serial round trips of an exec, to its exit", Value: float64(total-toStart) / float64(len(execs)+1), Goal: atMost(2)})
	}
	return err
}
