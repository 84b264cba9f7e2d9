package sandbox

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"syscall"
	"time"

	"github.com/containerd/log"

	"github.com/agentvm/agentvm/internal/vm"
	"github.com/agentvm/agentvm/internal/wire"
)

const (
	statusKilled = 128 + uint32(syscall.SIGKILL)
	// outputGrace is how long, on hardware, the exit of a killed process waits for a client that does not read.
	outputGrace = time.Second
	// oomPause bounds the rate of events that a guest can cause.
	oomPause = 100 * time.Millisecond
)

// follow waits for the process to exit, and reports the exit after the last byte of output.
func (p *Process) follow() {
	c := p.container
	exit, err := c.agent().Wait(context.Background(), p.ref)
	close(p.dead)
	if err == nil {
		err = p.deliverOutput(exit)
	} else {
		exit = &wire.Exit{Status: statusKilled}
	}
	if err != nil {
		p.interrupted = true
		p.endWithVM(err)
	}
	c.noteOOM(exit.OomKills)
	status := min(exit.Status, 255)
	if p.isInit() {
		c.reportExit(status, exit)
		return
	}
	c.notify(Event{Kind: ProcessExited, Exec: p.execID, Exit: p.setExited(status)})
	close(p.exited)
	// An exec whose client has gone is never deleted, and a VM has a limited number of connections.
	p.io.DisconnectAtEOF(p.outputWait)
}

// reportExit ends what is left of a container whose init process has exited, and then tells the client.
func (c *Container) reportExit(status uint32, fromGuest *wire.Exit) {
	c.transition.Lock()
	defer c.transition.Unlock()
	c.awaitExecs()
	if c.isPrimary() {
		// A guest may claim an exit and keep running, and clients need not delete a stopped container.
		c.sandbox.stop(context.Background())
		c.finishTrees(fromGuest)
	}
	c.init.dropOutputSoon()
	for _, p := range append(c.allExecs(), c.init) {
		p.io.End(c.init.outputWait, "")
	}
	exit := c.init.setExited(status)
	c.storeExit(cleanup{Sandbox: c.footprint(), Exit: &exit})
	c.notify(Event{Kind: ProcessExited, Exit: exit})
	c.anchor.Close()
	close(c.init.exited)
}

// deliverOutput waits until the client has the output of a process that has exited. It fails if the VM is lost meanwhile.
func (p *Process) deliverOutput(exit *wire.Exit) error {
	ctx, cancel := context.WithCancelCause(p.outputWait)
	defer cancel(nil)
	go func() {
		select {
		case <-p.container.sandbox.machine.Lost():
			cancel(vm.ErrLost)
		case <-ctx.Done():
		}
	}()
	p.interrupted = !p.io.Deliver(ctx, exit)
	if cause := context.Cause(ctx); cause == vm.ErrLost {
		return cause
	}
	return nil
}

// endWithVM ends the output of a process whose VM has died or must be killed, and writes the reason there.
func (p *Process) endWithVM(err error) {
	c, s := p.container, p.container.sandbox
	if err != vm.ErrLost {
		s.kill(fmt.Errorf("the guest lost track of a process: %w", err))
	}
	reason, message := s.whyLost(), ""
	if reason != errEnded {
		message = fmt.Sprintf("agentvm: %s\n", reason)
		if p.isInit() {
			log.L.WithError(reason).Error("the container ended with its VM")
		}
	}
	if reason == errHostOOM && p.isInit() {
		c.noteOOM(c.oomCount() + 1)
	}
	p.dropOutputSoon()
	// After a SIGKILL p.outputWait has ended by now, and the reason must still be written.
	ctx, cancel := context.WithTimeout(context.Background(), s.node.Deadline(outputGrace))
	defer cancel()
	p.io.End(ctx, message)
}

// dropOutputSoon keeps a client that does not read from delaying the report of an exit for long.
func (p *Process) dropOutputSoon() {
	time.AfterFunc(p.container.sandbox.node.Deadline(outputGrace), p.dropOutput)
}

// awaitExecs waits until the execs, which die with the init process, have been reported.
func (c *Container) awaitExecs() {
	s := c.sandbox
	// The init process can be killed while the container is paused, or exit as it is being paused.
	s.machine.KeepRunning()
	execs := slices.DeleteFunc(c.allExecs(), func(p *Process) bool { return p.status() != Running })
	if len(execs) > 0 && !c.isPrimary() {
		// In a shared PID namespace, the guest's own cleanup misses an exec that was still starting.
		_, _ = c.agent().Signal(s.life, &wire.SignalRequest{Process: c.init.ref, Signal: uint32(syscall.SIGKILL), All: true})
	}
	for _, p := range execs {
		p.dropOutputSoon()
	}
	for _, p := range execs {
		if s.machine.TimesOut(p.dead, s.node.Deadline(killGrace), killWriteBack) {
			s.kill(errors.New("a process outlived its container, so the VM was killed"))
		}
		<-p.exited
	}
}

func (p *Process) setExited(status uint32) Exit {
	exit := Exit{status, time.Now().UTC()}
	p.setState(State{Stopped, exit, p.interrupted})
	return exit
}

// followOOM reports the out-of-memory kills that do not end the container.
func (c *Container) followOOM() {
	for kills := c.oomCount(); ; time.Sleep(oomPause) {
		count, err := c.agent().WaitOOM(context.Background(), &wire.OOMCount{Container: c.guestID, Kills: kills})
		if err != nil {
			return
		}
		kills = count.Kills
		c.noteOOM(kills)
	}
}

func (c *Container) oomCount() uint64 {
	c.sandbox.mu.Lock()
	defer c.sandbox.mu.Unlock()
	return c.oomKills
}

func (c *Container) noteOOM(kills uint64) {
	c.sandbox.mu.Lock()
	defer c.sandbox.mu.Unlock()
	if kills > c.oomKills && c.init.state.Status != Stopped {
		c.oomKills = kills
		c.notify(Event{Kind: OutOfMemory})
	}
}
