//go:build e2e

package main

import (
	"fmt"
	"os/exec"
	"slices"
	"time"
)

// contender is a runtime, as ctr and nerdctl are told to use it.
type contender struct {
	flags []string
	field func(*row) *float64
}

var (
	runc   = contender{nil, func(r *row) *float64 { return &r.Runc }}
	gVisor = contender{[]string{"--runc-binary", "runsc"}, func(r *row) *float64 { return &r.GVisor }}
	ours   = contender{[]string{"--runtime", runtime}, func(r *row) *float64 { return &r.Value }}
)

// contenders ends with ours. gVisor is among them under `test/with-env --gvisor`.
func contenders() []contender {
	if _, err := exec.LookPath("runsc"); err != nil {
		return []contender{runc, ours}
	}
	return []contender{runc, gVisor, ours}
}

func (c contender) is(other contender) bool { return slices.Equal(c.flags, other.flags) }

// once runs `true` in a container, and removes that.
func (c contender) once(client, id string) error {
	args := slices.Concat([]string{client, "run", "--rm"}, c.flags, []string{image})
	if client == "ctr" {
		args = append(args, id)
	} else if i := slices.Index(args, "--runc-binary"); i >= 0 {
		args[i] = "--runtime"
	}
	_, err := output(append(args, "true")...)
	return err
}

// detach starts a container that sleeps. The flags end with the image.
func (c contender) detach(id string, flags ...string) error {
	_, err := output(slices.Concat([]string{"ctr", "run", "-d", "--null-io"}, c.flags, flags, []string{id, "sleep", "100000"})...)
	return err
}

// crowd starts so many containers that sleep. ids has them also after a failure.
func (c contender) crowd(count int) (ids []string, err error) {
	for len(ids) < count && err == nil {
		// runsc cannot kill a container whose ID is the start of another's.
		ids = append(ids, fmt.Sprintf("idle-%03d", len(ids)))
		err = c.detach(ids[len(ids)-1], image)
	}
	return ids, err
}

// inTurns measures each contender in every round, so that a change in the machine's load affects them alike. A first
// round fills the caches, and is not counted.
func inTurns(all []contender, rounds int, measure func(contender) (time.Duration, error)) ([]samples, error) {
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

// compare adds the row of the contenders' medians, and returns ours.
func (t topic) compare(r row, measure func(contender) (time.Duration, error)) (samples, error) {
	all := contenders()
	times, err := inTurns(all, *rounds, measure)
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
