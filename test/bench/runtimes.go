//go:build e2e

package main

import (
	"fmt"
	"os/exec"
	"slices"
	"time"
)

// candidate is a runtime to measure: the flags that select it in ctr and nerdctl, and its column in the report.
type candidate struct {
	flags []string
	field func(*row) *float64
}

var (
	runc   = candidate{nil, func(r *row) *float64 { return &r.Runc }}
	gVisor = candidate{[]string{"--runc-binary", "runsc"}, func(r *row) *float64 { return &r.GVisor }}
	ours   = candidate{[]string{"--runtime", runtime}, func(r *row) *float64 { return &r.Value }}
)

// candidates returns the runtimes to compare, with agentvm last. gVisor is included under `test/with-env --gvisor`.
func candidates() []candidate {
	if _, err := exec.LookPath("runsc"); err != nil {
		return []candidate{runc, ours}
	}
	return []candidate{runc, gVisor, ours}
}

func (c candidate) is(other candidate) bool { return slices.Equal(c.flags, other.flags) }

// runTrue runs `true` in a new container, and removes the container.
func (c candidate) runTrue(client, id string) error {
	args := slices.Concat([]string{client, "run", "--rm"}, c.flags, []string{image})
	if client == "ctr" {
		args = append(args, id)
	} else if i := slices.Index(args, "--runc-binary"); i >= 0 {
		args[i] = "--runtime"
	}
	_, err := output(append(args, "true")...)
	return err
}

// detach starts a sleeping container in the background. The last element of flags must be the image.
func (c candidate) detach(id string, flags ...string) error {
	_, err := output(slices.Concat([]string{"ctr", "run", "-d", "--null-io"}, c.flags, flags, []string{id, "sleep", "100000"})...)
	return err
}

// startIdle starts count sleeping containers. It returns their IDs even after a failure, so that the caller can remove them.
func (c candidate) startIdle(count int) (ids []string, err error) {
	for len(ids) < count && err == nil {
		// The IDs are padded, because runsc cannot kill a container whose ID is a prefix of another ID.
		ids = append(ids, fmt.Sprintf("idle-%03d", len(ids)))
		err = c.detach(ids[len(ids)-1], image)
	}
	return ids, err
}

// interleave measures each candidate in every round, so that a change in the machine's load affects them alike. A first
// round fills the caches, and is not counted.
func interleave(all []candidate, rounds int, measure func(candidate) (time.Duration, error)) ([]samples, error) {
	times := make([]samples, len(all))
	for round := range rounds + 1 {
		for i, c := range all {
			took, err := measure(c)
			if err != nil {
				return nil, err
			}
			if round > 0 {
				times[i] = append(times[i], took)
			}
		}
	}
	return times, nil
}

// compare adds a row with each candidate's median, and returns agentvm's samples.
func (t topic) compare(r row, measure func(candidate) (time.Duration, error)) (samples, error) {
	all := candidates()
	times, err := interleave(all, *rounds, measure)
	if err != nil {
		return nil, err
	}
	for i, c := range all {
		*c.field(&r) = times[i].millis()
	}
	r.Unit = "ms"
	t.add(r)
	return times[len(all)-1], nil
}

func timed(do func() error) (time.Duration, error) {
	began := time.Now()
	err := do()
	return time.Since(began), err
}
