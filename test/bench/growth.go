//go:build e2e

package main

import (
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"
)

const growth topic = "Growth"

// timeGrowth compares a start on an empty node with a start beside many sandboxes. runc is timed too, as a control for changes
// in the machine's load between the two measurements.
func timeGrowth() error {
	const neighbours = 99
	pair := []candidate{runc, ours}
	alone, err := interleave(pair, *rounds, timeStart("ctr"))
	if err != nil {
		return err
	}
	ids, err := ours.startIdle(neighbours)
	defer remove(ids...)
	if err != nil {
		return err
	}
	time.Sleep(settleTime)
	among, err := interleave(pair, *rounds, timeStart("ctr"))
	if err != nil {
		return err
	}
	growth.add(row{Name: "`ctr run --rm … true` on an empty node", Unit: "ms", Runc: alone[0].millis(), Value: alone[1].millis()})
	growth.add(row{Name: fmt.Sprintf("The same beside %d sandboxes", neighbours), Unit: "ms", Runc: among[0].millis(), Value: among[1].millis()})
	growth.add(row{Name: "Beside them ÷ empty", Runc: among[0].over(alone[0]), Value: among[1].over(alone[1]), Goal: atMost(1.2)})
	return nil
}

// timeBurst measures the CPU time of concurrent starts. It includes the client and containerd, because a node must run them too.
func timeBurst() error {
	const together = 20
	cpuEach := func(count int) func(candidate) (time.Duration, error) {
		return func(c candidate) (time.Duration, error) {
			before := environmentCPU()
			var all errgroup.Group
			for i := range count {
				all.Go(func() error { return c.runTrue("ctr", fmt.Sprint("bench-", i)) })
			}
			err := all.Wait()
			return (environmentCPU() - before) / time.Duration(count), err
		}
	}
	pair := []candidate{runc, ours}
	alone, err := interleave(pair, *rounds, cpuEach(1))
	if err != nil {
		return err
	}
	var burst [2]samples
	for i, c := range pair {
		each, err := cpuEach(together)(c)
		if err != nil {
			return err
		}
		burst[i] = samples{each}
	}
	growth.add(row{Name: "CPU time of a start alone, with ctr and containerd", Unit: "ms", Runc: alone[0].millis(), Value: alone[1].millis()})
	growth.add(row{Name: "That of each of 20 at once ÷ alone", Runc: burst[0].over(alone[0]), Value: burst[1].over(alone[1]), Goal: atMost(1.2)})
	growth.add(row{Name: "So a core starts, each second", Runc: 1000 / burst[0].millis(), Value: 1000 / burst[1].millis()})
	return nil
}
