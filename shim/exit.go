package shim

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"syscall"
	"time"

	eventtypes "github.com/containerd/containerd/api/events"
	"github.com/containerd/log"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/agentvm/agentvm/internal/sandbox"
	"github.com/agentvm/agentvm/internal/vm"
	"github.com/agentvm/agentvm/internal/wire"
)

const (
	statusKilled = 128 + uint32(syscall.SIGKILL)
	// oomPause bounds the rate of events that a guest can cause.
	oomPause = 100 * time.Millisecond
)

// errEnded is the reason for a VM's end that needs no telling.
var errEnded = errors.New("the container has ended")

// follow waits for a process to exit, and reports that after its last byte of output.
func (c *container) follow(p *process) {
	exit, err := c.agent.Wait(context.Background(), p.ref)
	close(p.dead)
	if err == nil {
		err = c.deliver(p, exit)
	} else {
		exit = &wire.Exit{Status: statusKilled}
	}
	if err != nil {
		c.lost(p, err)
	}
	c.noteOOM(exit.OomKills)

	if p == c.first {
		c.transition.Lock()
		defer c.transition.Unlock()
		c.awaitExecs()
		if c.founder {
			// A guest may claim an exit and go on running, and clients need not delete a stopped task.
			c.stop(context.Background())
		}
		c.hurry(p)
		for _, ended := range append(c.allExecs(), p) {
			ended.io.End(p.patient, "")
		}
	}
	status := min(exit.Status, 255)
	exitedAt := c.setExited(p, status)
	if p == c.first && !c.hooks.BundleIsGone() {
		c.keepExit(Exit{status, exitedAt.AsTime()})
	}
	c.events.Publish("/tasks/exit", &eventtypes.TaskExit{
		ContainerID: c.id, ID: cmp.Or(p.exec, c.id), Pid: c.pid, ExitStatus: status, ExitedAt: exitedAt,
	})
	if p == c.first {
		c.anchor.Close()
	}
	close(p.exited)
	if p != c.first {
		// An exec whose client has gone is never deleted, and a VM has only so many connections.
		p.io.DisconnectAtEOF(p.patient)
	}
}

// deliver waits for the output of a process that has exited. It fails if the VM is lost meanwhile.
func (c *container) deliver(p *process, exit *wire.Exit) error {
	ctx, cancel := context.WithCancelCause(p.patient)
	defer cancel(nil)
	go func() {
		select {
		case <-c.sandbox.Machine.Lost():
			cancel(vm.ErrLost)
		case <-ctx.Done():
		}
	}()
	p.io.Deliver(ctx, exit)
	if cause := context.Cause(ctx); cause == vm.ErrLost {
		return cause
	}
	return nil
}

// lost ends the output of a process whose VM has died, or has to, with the reason.
func (c *container) lost(p *process, err error) {
	if err != vm.ErrLost {
		c.sandbox.Kill(fmt.Errorf("the guest lost track of a process: %w", err))
	}
	reason, message := c.sandbox.Why(), ""
	if reason != errEnded {
		message = fmt.Sprintf("agentvm: %s\n", reason)
		if p == c.first {
			log.L.WithError(reason).Error("the container ended with its VM")
		}
	}
	if reason == sandbox.ErrHostOOM && p == c.first {
		c.noteOOM(c.oomCount() + 1)
	}
	c.hurry(p)
	// The patience of a process that was sent SIGKILL has run out by now, and the reason must still be written.
	ctx, cancel := context.WithTimeout(context.Background(), c.node.Deadline(outputGrace))
	defer cancel()
	p.io.End(ctx, message)
}

// hurry stops a client that does not read from holding up an exit for long.
func (c *container) hurry(p *process) {
	time.AfterFunc(c.node.Deadline(outputGrace), p.giveUp)
}

// awaitExecs lets the execs, which die with the first process, be reported before it.
func (c *container) awaitExecs() {
	// The first process can be killed while the container is paused, or exit as it is being paused.
	c.sandbox.Machine.KeepRunning()
	execs := slices.DeleteFunc(c.allExecs(), func(p *process) bool { return c.status(p) != running })
	if len(execs) > 0 && !c.founder {
		// Where the PID namespace is shared, one that was starting has missed the guest's own sweep.
		_, _ = c.agent.Signal(c.life, &wire.SignalRequest{Process: c.first.ref, Signal: uint32(syscall.SIGKILL), All: true})
	}
	for _, p := range execs {
		c.hurry(p)
	}
	for _, p := range execs {
		select {
		case <-p.dead:
		case <-time.After(c.node.Deadline(killGrace)):
			c.sandbox.Kill(errors.New("a process outlived its container, so the VM was killed"))
		}
		<-p.exited
	}
}

func (c *container) setExited(p *process, status uint32) *timestamppb.Timestamp {
	now := timestamppb.Now()
	c.mu.Lock()
	p.exitStatus, p.exitedAt = status, now
	c.mu.Unlock()
	c.setStatus(p, stopped)
	return now
}

// followOOM reports kills that do not end the container.
func (c *container) followOOM() {
	for kills := c.oomCount(); ; time.Sleep(oomPause) {
		count, err := c.agent.WaitOOM(context.Background(), &wire.OOMCount{Container: c.guestID, Kills: kills})
		if err != nil {
			return
		}
		kills = count.Kills
		c.noteOOM(kills)
	}
}

func (c *container) oomCount() uint64 {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.oomKills
}

func (c *container) noteOOM(kills uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if kills > c.oomKills && c.first.status != stopped {
		c.oomKills = kills
		c.events.Publish("/tasks/oom", &eventtypes.TaskOOM{ContainerID: c.id})
	}
}
