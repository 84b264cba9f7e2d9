package sandbox

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/containerd/log"

	"github.com/agentvm/agentvm/internal/sandbox/inventory"
)

// requestGrace is how long, on hardware, a suspend waits for API requests that are about to end.
const requestGrace = 250 * time.Millisecond

// errBusy means that a sandbox was used just as it was being suspended for being idle.
var errBusy = errors.New("the VM is in use")

// Suspend saves the VM to disk and ends its VMM, until something needs the guest or until a time that is not zero. It is refused
// while a caller of the API waits for the sandbox, and while a container is stopping. After an ambiguous signal, it waits to see
// whether that was a stop.
func (s *Sandbox) Suspend(until time.Time) error {
	done, err := s.persistent().ExcludeUse(s.node.Deadline(requestGrace))
	if err != nil {
		return err
	}
	defer done()
	if s.primary.WasStarted() {
		s.writeBackAhead(s.life)
	}
	for err = s.suspend(nil); errors.Is(err, errMaybeStopping); err = s.suspend(nil) {
		time.Sleep(time.Second)
	}
	if err == nil {
		s.setAlarm(until)
	}
	return err
}

// Detain is a suspend that the guest cannot refuse, and that neither the guest, a packet nor a set time ends.
func (s *Sandbox) Detain() error {
	if err := s.requireStarted("suspend"); err != nil {
		return err
	}
	s.refreshStats(s.life)
	return s.explain(s.machine.Detain(s.checkMayDetain))
}

// Wake undoes Suspend or Detain, and clears the time that Suspend has set.
func (s *Sandbox) Wake() error {
	if err := s.requireStarted("resume"); err != nil {
		return err
	}
	s.setAlarm(time.Time{})
	return s.explain(s.machine.Wake())
}

// suspend calls stillIdle, unless that is nil, at the last moment at which the suspend can be cancelled.
func (s *Sandbox) suspend(stillIdle func() bool) error {
	if err := s.requireStarted("suspend"); err != nil {
		return err
	}
	if err := s.checkNotStopping(); err != nil {
		return err
	}
	s.refreshStats(s.life)
	return s.explain(s.machine.Suspend(func() error {
		if stillIdle != nil && !stillIdle() {
			return errBusy
		}
		return s.checkNotStopping()
	}))
}

// refreshStats takes the statistics that clients are given while the guest cannot be asked.
func (s *Sandbox) refreshStats(ctx context.Context) {
	for _, c := range s.allContainers() {
		if c.init.status() == Running {
			_, _ = c.Stats(ctx) // If it fails, the last statistics serve.
		}
	}
}

// alarm wakes a sandbox at a set time, even if it has been woken and suspended again before then.
type alarm struct {
	mu    sync.Mutex
	timer *time.Timer // guarded by mu
}

// setAlarm replaces the alarm. A zero time clears it.
func (s *Sandbox) setAlarm(at time.Time) {
	s.alarm.mu.Lock()
	defer s.alarm.mu.Unlock()
	if s.alarm.timer != nil {
		s.alarm.timer.Stop()
		s.alarm.timer = nil
	} else if at.IsZero() {
		return
	}
	s.updateRecord(func(r *inventory.Record) { r.WakeAt = at })
	if !at.IsZero() {
		s.alarm.timer = time.AfterFunc(time.Until(at), func() {
			s.machine.WakeSoon()
			s.updateRecord(func(r *inventory.Record) { r.WakeAt = time.Time{} })
		})
	}
}

// observer is the sandbox's vm.Observer.
type observer struct{ s *Sandbox }

func (o observer) Suspending() error { return o.s.network.Hold(o.s.machine.WakeSoon) }

func (o observer) Suspended() {
	o.s.storeMemory()
	o.setSuspended(true)
	if after := o.s.primary.config.AfterSuspend; after != nil {
		go after()
	}
}

func (o observer) Waking() (done func(started bool), err error) { return o.s.withdrawMemory() }

func (o observer) Awake() {
	o.s.network.Release()
	o.setSuspended(false)
	o.s.mu.Lock()
	defer o.s.mu.Unlock()
	o.s.syncStoppingLocked()
}

func (o observer) setSuspended(suspended bool) {
	o.s.meter.SetSuspended(suspended)
	o.s.updateRecord(func(*inventory.Record) { o.s.recorder.showSuspended = suspended })
}

// suspendWhenIdle suspends the sandbox each time that it has been idle for limit, until it stops.
func (s *Sandbox) suspendWhenIdle(limit time.Duration) {
	ticker := time.NewTicker(time.Second)
	defer ticker.Stop()
	hostIdle, since := s.host.WatchActivity(), time.Now()
	idle := func() bool { return hostIdle() && !s.hasAttachedExec() }
	for {
		select {
		case <-s.life.Done():
			return
		case <-ticker.C:
		}
		if s.machine.State().Asleep() || !idle() || s.checkNotStopping() != nil {
			since = time.Now()
		}
		if time.Since(since) < limit {
			continue
		}
		// An open connection keeps the sandbox awake. Its end is traffic, so the idle time counts from then.
		if waiting, err := s.network.Waiting(); err == nil && !waiting {
			err = s.suspend(idle)
			if err != nil && !errors.Is(err, errBusy) && s.checkNotStopping() == nil && s.life.Err() == nil {
				log.L.WithError(err).Warn("the idle container stays awake")
			}
		}
		since = time.Now()
	}
}

func (s *Sandbox) hasAttachedExec() bool {
	return slices.ContainsFunc(s.allContainers(), func(c *Container) bool {
		return slices.ContainsFunc(c.allExecs(), func(p *Process) bool { return p.status() == Running && p.io.Attached() })
	})
}
