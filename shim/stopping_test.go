package shim

import (
	"syscall"
	"testing"
	"time"
)

func TestSignalsThatPreventASuspend(t *testing.T) {
	for _, c := range []struct {
		signals       []syscall.Signal
		atOnce, later error
	}{
		{nil, nil, nil},
		{[]syscall.Signal{0, syscall.SIGCONT}, nil, nil},
		{[]syscall.Signal{syscall.SIGTERM}, errStopping, errStopping},
		{[]syscall.Signal{syscall.SIGQUIT, syscall.SIGHUP, syscall.SIGCONT}, errStopping, errStopping},
		{[]syscall.Signal{syscall.SIGWINCH}, errMaybeStopping, nil},
		{[]syscall.Signal{37}, errMaybeStopping, nil},
	} {
		var state stopState
		now := time.Now()
		for _, sig := range c.signals {
			state.record(sig, now)
		}
		if atOnce, later := state.check(now), state.check(now.Add(stopWindow)); atOnce != c.atOnce || later != c.later {
			t.Errorf("after %v: got %v and later %v, want %v and %v", c.signals, atOnce, later, c.atOnce, c.later)
		}
	}
}
