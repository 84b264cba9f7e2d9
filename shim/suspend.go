package shim

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"slices"
	"sync"
	"time"

	"github.com/containerd/log"

	"github.com/agentvm/agentvm/internal/sandbox"
	"github.com/agentvm/agentvm/internal/sandbox/control"
	"github.com/agentvm/agentvm/internal/sys/rpc"
)

// errBusy means that a pod was used before it could be suspended for being idle.
var errBusy = errors.New("the VM is in use")

// alarm wakes a pod at a set time, also if it has been woken and has gone back to sleep before then.
type alarm struct {
	mu    sync.Mutex
	timer *time.Timer
}

// commands is what the agentvm command can ask of the pod.
func (p *pod) commands() rpc.Handlers {
	handlers := rpc.Handlers{}
	control.Suspend.Handle(handlers, func(until time.Time) (none rpc.Nothing, err error) {
		if err = p.suspendOnRequest(); err == nil {
			p.setAlarm(until)
		}
		return none, err
	})
	control.Detain.Handle(handlers, func(none rpc.Nothing) (rpc.Nothing, error) {
		if err := p.requireStarted("suspend"); err != nil {
			return none, err
		}
		p.sampleAll(p.life)
		return none, p.explain(p.sandbox.Machine.Detain(p.checkMayDetain))
	})
	control.Resume.Handle(handlers, func(none rpc.Nothing) (_ rpc.Nothing, err error) {
		if err = p.requireStarted("resume"); err == nil {
			p.setAlarm(time.Time{})
			err = p.explain(p.sandbox.Machine.Wake())
		}
		return none, err
	})
	control.SaveTemplate.Handle(handlers, func(to control.Template) (rpc.Nothing, error) { return rpc.Nothing{}, p.saveTemplate(to) })
	control.RoundTrips.Handle(handlers, func(rpc.Nothing) (int, error) {
		if err := p.requireStarted("ask about"); err != nil {
			return 0, err
		}
		return p.sandbox.Machine.RoundTrips(), nil
	})
	control.SetPolicy.Handle(handlers, p.egress.SetPolicy)
	return handlers
}

func (p *pod) requireStarted(action string) error {
	for _, c := range p.containers() {
		if c.founder {
			return c.require(c.first, action, running, paused)
		}
	}
	return fmt.Errorf("cannot %s a container that is being created or deleted", action)
}

func (p *pod) setAlarm(at time.Time) {
	p.alarm.mu.Lock()
	defer p.alarm.mu.Unlock()
	if p.alarm.timer != nil {
		p.alarm.timer.Stop()
		p.alarm.timer = nil
	} else if at.IsZero() {
		return
	}
	p.note(func(r *sandbox.Record) { r.WakeAt = at })
	if !at.IsZero() {
		p.alarm.timer = time.AfterFunc(time.Until(at), func() {
			p.sandbox.Machine.Rouse()
			p.note(func(r *sandbox.Record) { r.WakeAt = time.Time{} })
		})
	}
}

// suspendOnRequest is refused while a caller of the API waits for the sandbox. It waits to see whether an ambiguous signal was a stop.
func (p *pod) suspendOnRequest() error {
	done, err := p.persistent().ExcludeUse(p.node.Deadline(usePatience))
	if err != nil {
		return err
	}
	defer done()
	for {
		if err := p.suspend(nil); !errors.Is(err, errMaybeStopping) {
			return err
		}
		time.Sleep(time.Second)
	}
}

// suspend puts the VM to sleep, unless a container is stopping. stillIdle may be nil. Otherwise it is asked at the last
// moment, and can call the suspend off.
func (p *pod) suspend(stillIdle func() bool) error {
	if err := cmp.Or(p.requireStarted("suspend"), p.checkNotStopping()); err != nil {
		return err
	}
	p.sampleAll(p.life)
	return p.explain(p.sandbox.Machine.Suspend(func() error {
		if stillIdle != nil && !stillIdle() {
			return errBusy
		}
		return p.checkNotStopping()
	}))
}

// sampleAll takes the statistics that clients are given while the guest cannot be asked.
func (p *pod) sampleAll(ctx context.Context) {
	for _, c := range p.containers() {
		if c.status(c.first) == running {
			_, _ = c.stats(ctx) // Without them, the last ones serve.
		}
	}
}

// Suspending implements machine.Observer.
func (p *pod) Suspending() error { return p.egress.Hold(p.sandbox.Machine.Rouse) }

// Suspended implements machine.Observer.
func (p *pod) Suspended() {
	p.storeMemory()
	p.setSuspended(true)
	go debug.FreeOSMemory() // The shim is now most of what the sandbox costs.
}

// Awake implements machine.Observer.
func (p *pod) Awake() {
	p.egress.Release()
	p.setSuspended(false)
}

func (p *pod) setSuspended(suspended bool) {
	p.meter.SetSuspended(suspended)
	p.note(func(*sandbox.Record) { p.suspended = suspended })
}

// suspendWhenIdle runs for as long as the pod does.
func (p *pod) suspendWhenIdle(limit time.Duration) {
	ticker := time.NewTicker(time.Second)
	defer ticker.Stop()
	last, since := p.sandbox.Activity(), time.Now()
	quiet := func() bool {
		before := last
		last = p.sandbox.Activity()
		return last.QuietSince(before, p.node.DeadlineFactor) && !p.hasAttachedExec()
	}
	for {
		select {
		case <-p.life.Done():
			return
		case <-ticker.C:
		}
		if p.sandbox.Machine.Resting() || !quiet() || p.checkNotStopping() != nil {
			since = time.Now()
		}
		if time.Since(since) < limit {
			continue
		}
		// A connection's end is traffic, so the time counts from then.
		if waiting, err := p.egress.Waiting(); err == nil && !waiting {
			err = p.suspend(quiet)
			if err != nil && !errors.Is(err, errBusy) && p.checkNotStopping() == nil && p.life.Err() == nil {
				log.L.WithError(err).Warn("the idle container stays awake")
			}
		}
		since = time.Now()
	}
}

func (p *pod) hasAttachedExec() bool {
	return slices.ContainsFunc(p.containers(), func(c *container) bool {
		return slices.ContainsFunc(c.allExecs(), func(e *process) bool { return c.status(e) == running && e.io.Attached() })
	})
}
