package vm

import (
	"fmt"
	"os"
	"sync"
	"time"

	"github.com/containerd/log"

	"github.com/agentvm/agentvm/internal/sys/problem"
	"github.com/agentvm/agentvm/internal/wire"
)

// sleep is one period from a suspend to the wake after it.
type sleep struct {
	over chan struct{}
	// backgroundWake starts at most one goroutine for all calls of WakeSoon.
	backgroundWake sync.Once
}

func newSleep() *sleep { return &sleep{over: make(chan struct{})} }

func (m *Machine) currentSleep() (*sleep, State) {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.sleep, m.state
}

// use wakes the machine, and keeps it awake until done is called.
func (m *Machine) use() (done func(), err error) {
	m.uses.Add(1)
	return m.useAfter(m.Wake)
}

// useOnceAwake is use for a call that is not worth a wake, and can wait for one until giveUp is closed.
func (m *Machine) useOnceAwake(giveUp <-chan struct{}) (done func(), err error) {
	return m.useAfter(func() error {
		if s, state := m.currentSleep(); state.Asleep() {
			select {
			case <-s.over:
			case <-m.life.Done():
				return ErrLost
			case <-giveUp:
				return ErrSuspended
			}
		}
		return nil
	})
}

func (m *Machine) useAfter(wait func() error) (done func(), err error) {
	for m.gate.RLock(); m.State().Asleep(); m.gate.RLock() {
		m.gate.RUnlock()
		if err := wait(); err != nil {
			return nil, err
		}
	}
	if m.life.Err() != nil {
		m.gate.RUnlock()
		return nil, ErrLost
	}
	return m.gate.RUnlock, nil
}

// tryUse is use for the host's own polling. It neither waits, nor wakes the machine, nor counts as activity.
func (m *Machine) tryUse() (done func(), ok bool) {
	if !m.gate.TryRLock() {
		return nil, false
	}
	if state := m.State(); state != Running && state != Stopping {
		m.gate.RUnlock()
		return nil, false
	}
	began := time.Now()
	return func() {
		m.statsTime.Add(int64(time.Since(began)))
		m.gate.RUnlock()
	}, true
}

// WakeSoon calls Wake in the background until that succeeds. It does nothing while the machine is awake or detained.
func (m *Machine) WakeSoon() {
	s, state := m.currentSleep()
	if !state.Asleep() || state.detained() {
		return
	}
	s.backgroundWake.Do(func() {
		go func() {
			for pause := time.Second; !m.tryToEnd(s); pause = min(2*pause, time.Minute) {
				time.Sleep(pause)
			}
		}()
	})
}

// tryToEnd wakes the machine from a sleep, and returns false if that must be tried again.
func (m *Machine) tryToEnd(s *sleep) bool {
	m.gate.Lock()
	defer m.gate.Unlock()
	if now, state := m.currentSleep(); now != s || state.detained() {
		return true // Something else has woken the machine, or will have to.
	}
	if err := m.wake(); err != nil && m.life.Err() == nil {
		log.L.WithError(err).Error("the container stays suspended, until a later try succeeds")
		return false
	}
	return true
}

// Wake returns once the machine runs. If no VMM can be started, the machine stays suspended.
func (m *Machine) Wake() error {
	m.gate.Lock()
	defer m.gate.Unlock()
	return m.wake()
}

func (m *Machine) wake() error {
	if m.life.Err() != nil {
		return ErrLost
	}
	before := m.State()
	if before == Halted {
		m.markAwake()
	}
	if !m.transition(wakeBegins) {
		return nil
	}
	defer m.run()()
	ctx, cancel := m.options.transferContext(m.life)
	defer cancel()
	done, err := m.options.Observer.Waking()
	if err == nil {
		err = m.startVMM(ctx, m.options.restorer(m.SnapshotDir()))
		done(err == nil)
	}
	if err != nil {
		m.transition(wakeFails)
		if before == Detained {
			m.transition(detained)
		}
		return fmt.Errorf("wake the VM: %w", problem.ExplainFullDisk(m.options.Node.StateDir, err))
	}
	// The guest is writing to its disks again, so the snapshot no longer matches them.
	_ = os.RemoveAll(m.SnapshotDir()) // If it stays, the next suspend fails and says why.
	return m.thaw()
}

// thaw lets the workload run after a wake, or after a suspend that failed. The clock is set last, so that it is not behind.
func (m *Machine) thaw() error {
	ctx, cancel := m.current().Process().Watch(m.life)
	defer cancel()
	m.control.replace(nil)
	err := m.connect(ctx)
	if err == nil {
		m.resetClock(ctx)
		err = m.initialize(ctx, wire.Purpose_SUSPEND, nil)
	}
	if err != nil {
		m.fail(fmt.Errorf("the guest did not go on after a snapshot: %w", m.current().Process().Abandon(err)))
		return ErrLost
	}
	m.markAwake()
	return nil
}

func (m *Machine) markAwake() {
	m.transition(resumed)
	m.update(func() {
		close(m.sleep.over)
		m.sleep = newSleep()
	})
	m.forgetClosedStreams()
	m.options.Observer.Awake()
}
