package sandbox

import (
	"errors"
	"slices"
	"syscall"
	"time"

	"github.com/agentvm/agentvm/internal/vm"
)

// A client stops a container with a signal, and sends SIGKILL once its own timeout has passed. A suspend in between would use
// up the time that the workload has to save its work. Clients pass on only the signal, so the stop is inferred from that.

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

	errMaybeStopping = errors.New("cannot suspend the container yet: it has just been sent a signal, which may be its stop signal")
)

// stopRequest is what the signals sent to a container's init process say about a stop.
type stopRequest struct {
	certain bool
	// windowEnd is stopWindow after the last signal that may have been a stop.
	windowEnd time.Time
}

func (r *stopRequest) record(sig syscall.Signal, now time.Time) {
	if !slices.Contains(neverStopSignals, sig) {
		r.certain, r.windowEnd = r.certain || slices.Contains(stopSignals, sig), now.Add(stopWindow)
	}
}

// recordSignal is called before the signal is sent. So a suspend either sees the signal, or is already under way and is undone
// by the call that carries the signal.
func (c *Container) recordSignal(sig syscall.Signal) {
	c.sandbox.mu.Lock()
	defer c.sandbox.mu.Unlock()
	c.stop.record(sig, time.Now())
	c.sandbox.syncStoppingLocked()
}

// stopLocked merges the stop requests of the containers that have not exited. The caller holds mu.
func (s *Sandbox) stopLocked() (certain, inWindow bool) {
	for _, c := range s.containers {
		if c.init.state.Status != Stopped {
			certain, inWindow = certain || c.stop.certain, inWindow || time.Now().Before(c.stop.windowEnd)
		}
	}
	return certain, inWindow
}

// syncStoppingLocked keeps an awake machine in the state Stopping for as long as any container is stopping.
func (s *Sandbox) syncStoppingLocked() {
	certain, _ := s.stopLocked()
	s.machine.SetStopping(certain)
}

// checkNotStopping returns nil if the sandbox may be suspended.
func (s *Sandbox) checkNotStopping() error { return s.checkStop(false) }

// checkMayDetain allows a stop only its window, so that a guest cannot escape a billing hold by ignoring the signal.
func (s *Sandbox) checkMayDetain() error { return s.checkStop(true) }

func (s *Sandbox) checkStop(onlyInWindow bool) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch certain, inWindow := s.stopLocked(); {
	case certain && (inWindow || !onlyInWindow):
		return vm.ErrStopping
	case inWindow:
		return errMaybeStopping
	}
	return nil
}
