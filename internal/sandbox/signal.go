package sandbox

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"

	"github.com/containerd/errdefs"

	"github.com/agentvm/agentvm/internal/wire"
)

// killGrace is how long, on hardware, a guest gets to carry out SIGKILL before its VM is killed.
const killGrace = 5 * time.Second

// killWriteBack is how much longer, on hardware, it gets while it is writing its files back.
const killWriteBack = 2 * time.Minute

var errFinished = fmt.Errorf("process already finished: %w", errdefs.ErrNotFound)

// Signal signals the process. With all, the init process passes the signal to every process in the container.
func (p *Process) Signal(ctx context.Context, sig syscall.Signal, all bool) error {
	c, killsContainer := p.container, p.isInit() && sig == syscall.SIGKILL
	if p.isInit() {
		c.recordSignal(sig)
	}
	p.starting.Lock()
	status := p.status()
	p.starting.Unlock()
	switch {
	case status == Stopped:
		return errFinished
	case status == Created && !p.isInit():
		return p.require("signal")
	case p.isInit() && c.signalWithoutWaking(sig):
		return nil
	case sig == syscall.SIGKILL:
		p.dropOutputSoon()
	default:
		c.sandbox.sendHostChanges(ctx) // A signal often asks a program to read a file again.
	}
	if killsContainer {
		c.sandbox.machine.KeepRunning()
		if c.isPrimary() {
			go c.enforceKill()
		} else {
			// The call may wait for the VM to be saved or woken, which is no reason to end the rest of the pod.
			defer func() { go c.enforceKill() }()
		}
	}
	_, err := c.agent().Signal(ctx, &wire.SignalRequest{Process: p.ref, Signal: uint32(sig), All: all && p.isInit()})
	switch {
	case err == nil || killsContainer: // The container ends either way.
		return nil
	case p.status() == Stopped:
		return errFinished
	}
	return c.sandbox.explain(err)
}

// kill ends the container for a reason of the runtime's own.
func (c *Container) kill(ctx context.Context, reason error) {
	if c.isPrimary() {
		c.sandbox.kill(reason)
	} else {
		_ = c.init.Signal(ctx, syscall.SIGKILL, false) // It fails only if the container has ended.
	}
}

// enforceKill kills the VM if the guest does not carry out a SIGKILL of the container.
func (c *Container) enforceKill() {
	s := c.sandbox
	var ended <-chan struct{} = c.init.dead
	if c.isPrimary() {
		// A guest could claim the exit, and then delay the report of it by leaving other calls unanswered.
		ended = s.life.Done()
	}
	if s.machine.TimesOut(ended, s.node.Deadline(killGrace)+s.plan.FlushTime, killWriteBack) {
		s.kill(errors.New("the guest ignored SIGKILL, so its VM was killed"))
	}
}

// relaySignals passes on the signals that are sent to the container's PID on the host. Killing that process kills the container.
func (c *Container) relaySignals() {
	for {
		sig, ended := c.anchor.NextSignal()
		if ended != nil {
			sig = syscall.SIGKILL
		}
		if c.init.Signal(context.Background(), sig, false) == errFinished || ended != nil {
			return
		}
	}
}
