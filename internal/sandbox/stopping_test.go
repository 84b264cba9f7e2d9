package sandbox

import (
	"syscall"
	"testing"
	"time"
)

func TestSignalsThatPreventASuspend(t *testing.T) {
	for _, c := range []struct {
		signals         []syscall.Signal
		window, certain bool
	}{
		{nil, false, false},
		{[]syscall.Signal{0, syscall.SIGCONT}, false, false},
		{[]syscall.Signal{syscall.SIGTERM}, true, true},
		{[]syscall.Signal{syscall.SIGQUIT, syscall.SIGHUP, syscall.SIGCONT}, true, true},
		{[]syscall.Signal{syscall.SIGWINCH}, true, false},
		{[]syscall.Signal{37}, true, false},
	} {
		var r stopRequest
		now := time.Now()
		for _, sig := range c.signals {
			r.record(sig, now)
		}
		if r.windowEnd.Equal(now.Add(stopWindow)) != c.window || r.windowEnd.IsZero() == c.window || r.certain != c.certain {
			t.Errorf("after %v: got %+v, want a window %t and certainty %t", c.signals, r, c.window, c.certain)
		}
	}
}
