package shim

import (
	"errors"
	"fmt"
	"slices"
	"syscall"
	"time"

	"github.com/containerd/errdefs"
)

// A client stops a container with a signal, and sends SIGKILL once its own timeout has passed. A suspend in between
// would use up the time that the workload has to save its work. The task API carries only the signal, so the shim must
// infer the stop from that.

// stopWindow is how long an ambiguous signal keeps a container awake. It is systemd's default stop timeout, which is
// longer than that of any containerd client.
const stopWindow = 90 * time.Second

var (
	// stopSignals mean that a container is to end, however long that takes.
	stopSignals = []syscall.Signal{syscall.SIGTERM, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGKILL}
	// neverStopSignals are no image's STOPSIGNAL. All others are ambiguous: SIGUSR1 stops HAProxy and rotates nginx's logs.
	neverStopSignals = []syscall.Signal{
		0, syscall.SIGCONT, syscall.SIGSTOP, syscall.SIGTSTP, syscall.SIGTTIN, syscall.SIGTTOU, syscall.SIGCHLD, syscall.SIGURG, syscall.SIGPIPE,
	}

	errStopping      = fmt.Errorf("cannot suspend a container that is stopping: %w", errdefs.ErrFailedPrecondition)
	errMaybeStopping = errors.New("cannot suspend the container yet: it has just been sent a signal, which may be its stop signal")
)

// stopState is what the signals sent to a container's init process say about a stop.
type stopState struct {
	stopping bool
	// windowEnd is stopWindow after the last signal that may have been a stop.
	windowEnd time.Time
}

func (s *stopState) record(sig syscall.Signal, now time.Time) {
	if !slices.Contains(neverStopSignals, sig) {
		s.stopping, s.windowEnd = s.stopping || slices.Contains(stopSignals, sig), now.Add(stopWindow)
	}
}

// check returns nil if the container may be suspended.
func (s stopState) check(now time.Time) error {
	switch {
	case s.stopping:
		return errStopping
	case now.Before(s.windowEnd):
		return errMaybeStopping
	}
	return nil
}

// recordSignal comes before the signal is sent. A suspend therefore either sees it, or is already under way and is
// undone by the call that carries the signal.
func (c *container) recordSignal(sig syscall.Signal) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.stopState.record(sig, time.Now())
}

// stopProgress merges the stop states of the pod's containers that have not exited.
func (p *pod) stopProgress() (merged stopState) {
	for _, c := range p.containers() {
		c.mu.Lock()
		if c.first.status != stopped {
			merged.stopping = merged.stopping || c.stopState.stopping
			if c.stopState.windowEnd.After(merged.windowEnd) {
				merged.windowEnd = c.stopState.windowEnd
			}
		}
		c.mu.Unlock()
	}
	return merged
}

// checkNotStopping returns nil if the pod may be suspended.
func (p *pod) checkNotStopping() error { return p.stopProgress().check(time.Now()) }

// checkMayDetain allows a stop only its window, so that a guest cannot escape a billing hold by ignoring the signal.
func (p *pod) checkMayDetain() error {
	if state, now := p.stopProgress(), time.Now(); now.Before(state.windowEnd) {
		return state.check(now)
	}
	return nil
}
