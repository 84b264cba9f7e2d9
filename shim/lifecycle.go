package shim

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"syscall"
	"time"

	eventtypes "github.com/containerd/containerd/api/events"
	"github.com/containerd/errdefs"
	"github.com/containerd/log"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/agentvm/agentvm/internal/sandbox/ocispec"
	"github.com/agentvm/agentvm/internal/wire"
)

// Time limits on hardware.
const (
	// killGrace is how long a guest gets to carry out SIGKILL, before its VM is killed.
	killGrace = 5 * time.Second
	// outputGrace is how long the exit of a killed process waits for a client that does not read.
	outputGrace = time.Second
	loggerGrace = 2 * time.Second
	// hookGrace is how long a hook may go on after its create has been abandoned.
	hookGrace = 30 * time.Second
)

var errFinished = fmt.Errorf("process already finished: %w", errdefs.ErrNotFound)

func (c *container) start(ctx context.Context) error {
	c.transition.Lock()
	defer c.transition.Unlock()
	if err := c.require(c.first, "start", created); err != nil {
		return err
	}
	if err := c.startInGuest(ctx); err != nil {
		return err
	}
	err := c.hooks.Poststart(ctx, int(c.pid))
	if err == nil && c.adopts {
		err = c.keepDisk(ctx)
	}
	if err != nil {
		c.kill(ctx, err)
		return err
	}
	c.started.Store(true)
	c.setStatus(c.first, running)
	c.events.Publish("/tasks/start", &eventtypes.TaskStart{ContainerID: c.id, Pid: c.pid})
	go c.followOOM()
	c.limitLifetime()
	if limit := time.Duration(c.wishes.IdleSuspend); limit > 0 && c.founder {
		go c.suspendWhenIdle(limit)
	}
	return nil
}

// startInGuest reads the network namespace only now, because clients fill it at any time up to here.
func (c *container) startInGuest(ctx context.Context) error {
	start := func(network *wire.Network) error {
		_, err := c.agent.Start(ctx, &wire.StartRequest{Container: c.guestID, Network: network, Changed: c.changedFiles()})
		return c.explain(err)
	}
	if !c.founder {
		return start(nil)
	}
	c.step("wait for the client")
	defer c.step("start")
	return c.connect(start)
}

// kill ends the container for a reason of our own.
func (c *container) kill(ctx context.Context, reason error) {
	if c.founder {
		c.sandbox.Kill(reason)
	} else {
		_ = c.signal(ctx, c.first, syscall.SIGKILL, false) // It fails only if the container has ended.
	}
}

func (c *container) signal(ctx context.Context, p *process, sig syscall.Signal, all bool) error {
	if p == c.first {
		c.recordSignal(sig)
	}
	switch status := c.settledStatus(p); {
	case status == stopped:
		return errFinished
	case status == created && p != c.first:
		return c.require(p, "signal")
	case p == c.first && c.signalSuspended(sig):
		return nil
	case sig == syscall.SIGKILL:
		c.hurry(p)
		if p == c.first {
			c.sandbox.Machine.KeepRunning()
			if c.founder {
				go c.enforceKill()
			} else {
				// The call may wait for the VM to be saved or woken, which is no reason to end the rest of the pod.
				defer func() { go c.enforceKill() }()
			}
		}
	}
	_, err := c.agent.Signal(ctx, &wire.SignalRequest{Process: p.ref, Signal: uint32(sig), All: all})
	if err != nil && sig == syscall.SIGKILL && p == c.first {
		return nil // The container ends either way.
	}
	if err != nil && c.status(p) == stopped {
		return errFinished
	}
	return c.explain(err)
}

func (c *container) enforceKill() {
	var ended <-chan struct{} = c.first.dead
	if c.founder {
		// A guest could claim the exit, and hold up its report by leaving other calls unanswered.
		ended = c.life.Done()
	}
	select {
	case <-ended:
	case <-time.After(c.node.Deadline(killGrace) + c.sandbox.FlushTime()):
		c.sandbox.Kill(errors.New("the guest ignored SIGKILL, so its VM was killed"))
	}
}

// relaySignals passes on what is sent to the task's PID on the host. If that process is killed, so is the container.
func (c *container) relaySignals() {
	for {
		sig, ended := c.anchor.NextSignal()
		if ended != nil {
			sig = syscall.SIGKILL
		}
		if c.signal(context.Background(), c.first, sig, false) == errFinished || ended != nil {
			return
		}
	}
}

// pause freezes the workload in the guest, where its clients' calls can still be answered, and then stops the VMM,
// unless the rest of a pod needs that.
func (c *container) pause(ctx context.Context) error {
	c.transition.Lock()
	defer c.transition.Unlock()
	if err := c.require(c.first, "pause", running); err != nil {
		return err
	}
	if _, err := c.agent.Freeze(ctx, &wire.FreezeRequest{Container: c.guestID, Frozen: true}); err != nil {
		if c.kubernetes {
			return c.explain(err)
		}
		log.G(ctx).WithError(err).Warn("the guest did not freeze the container, so only the host holds it")
	}
	// Every call lets the VM run until it is answered, so statistics are not asked for during a pause.
	_, _ = c.stats(ctx)
	c.sandbox.Machine.Halt(!c.kubernetes)
	c.setStatus(c.first, paused)
	c.events.Publish("/tasks/paused", &eventtypes.TaskPaused{ContainerID: c.id})
	return nil
}

func (c *container) resume(ctx context.Context) error {
	c.transition.Lock()
	defer c.transition.Unlock()
	if err := c.require(c.first, "resume", paused); err != nil {
		return err
	}
	if _, err := c.agent.Freeze(ctx, &wire.FreezeRequest{Container: c.guestID}); err != nil {
		return c.explain(err)
	}
	c.sandbox.Machine.Halt(false)
	c.setStatus(c.first, running)
	c.events.Publish("/tasks/resumed", &eventtypes.TaskResumed{ContainerID: c.id})
	return nil
}

func (c *container) update(ctx context.Context, resourcesJSON []byte) error {
	var resources specs.LinuxResources
	if err := json.Unmarshal(resourcesJSON, &resources); err != nil {
		return fmt.Errorf("read the new limits: %w: %w", err, errdefs.ErrInvalidArgument)
	}
	if c.kubernetes {
		resources = *ocispec.WithoutCPUSet(&resources)
	}
	inGuest, err := ocispec.Resources(&resources)
	if err != nil {
		return err
	}
	body, err := json.Marshal(inGuest)
	if err != nil {
		return err
	}
	c.transition.Lock()
	defer c.transition.Unlock()
	if err := c.require(c.first, "update", created, running, paused); err != nil {
		return err
	}
	limits := ocispec.Limits(&resources, c.limits)
	if err := c.sandbox.Shape.Holds(limits.CPUs, limits.Memory); err != nil {
		return err
	}
	c.members.Lock()
	defer c.members.Unlock()
	memoryCap := c.memoryCap
	if memoryCap > 0 {
		memoryCap = max(memoryCap+limits.Memory-c.limits.Memory, limits.Memory/2)
	}
	if _, err := c.agent.Update(ctx, &wire.UpdateRequest{Container: c.guestID, Resources: body, PodMemory: memoryCap}); err != nil {
		return c.explain(err)
	}
	if c.limits, c.memoryCap, c.resources = limits, memoryCap, nil; c.kubernetes {
		return nil // kubelet keeps the pod's cgroup.
	}
	return c.sandbox.SetLimits(limits)
}

// delete asks nothing of a founder's guest, which reports that exit only after the last write has reached the host.
func (c *container) delete(ctx context.Context) error {
	c.transition.Lock()
	err := c.require(c.first, "delete", created, stopped)
	if err == nil {
		c.first.giveUp()
		c.kill(ctx, errEnded)
	}
	c.transition.Unlock()
	if err != nil {
		return err
	}
	<-c.first.exited

	c.transition.Lock()
	defer c.transition.Unlock()
	if c.deleted {
		// This call overlapped the one that did the work. containerd hangs up after whichever answer comes first, so each
		// must have the exit status.
		return nil
	}
	if err := c.release(ctx); err != nil {
		return err
	}
	c.deleted = true
	state := c.state(c.first)
	c.events.Publish("/tasks/delete", &eventtypes.TaskDelete{ContainerID: c.id, Pid: c.pid, ExitStatus: state.ExitStatus, ExitedAt: state.ExitedAt})
	return nil
}

// release gives back whatever create has taken, however far that got.
func (c *container) release(ctx context.Context) error {
	if c.anchor != nil {
		c.anchor.Close()
	}
	var err error
	finish := func() {
		for _, p := range append(c.allExecs(), c.first) {
			if p != nil {
				p.io.Close()
			}
		}
		err = errors.Join(err, releaseBundle(ctx, c.bundle, c.hooks))
	}
	if c.founder {
		c.stop(ctx)
		c.members.Lock()
		closeErr := errors.Join(c.sandbox.CloseWith(finish), c.origin.close())
		c.members.Unlock()
		err = errors.Join(err, closeErr)
	} else {
		err = c.leave(ctx)
		finish()
	}
	if err != nil || c.hooks.BundleIsGone() {
		return err
	}
	return clearDebts(c.bundle)
}
