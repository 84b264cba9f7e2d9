package vm

import (
	"context"
	"errors"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/containerd/log"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire"
)

const (
	// clockPeriod is how often a running guest's clock is corrected.
	clockPeriod = time.Minute
	// minGain is how much better a sample must be to be worth another call.
	minGain = 5 * time.Millisecond
	// maxClockCalls bounds one correction.
	maxClockCalls = 4
)

// guestClock corrects the wall clock of a guest. A guest that cannot read the host's clock through KVM needs two calls:
// the host times the first, and sends the result as a sample with the second.
type guestClock struct {
	service wire.ClockService
	// due is true if the clock must be corrected before a container starts or is resumed.
	due atomic.Bool
	// awaited is true while a call waits for a correction, which then stops at the first usable sample.
	awaited atomic.Bool

	// mu is held during a correction, by a holder of the machine's gate.
	mu sync.Mutex
	// first is the sample that was taken during Init, until it has been sent.
	first *wire.ClockSample
}

// exchange makes one call. It returns no sample if the guest needs none, or if it fails, as it does with an older agent.
// That guest keeps the time that Init gave it.
func (c *guestClock) exchange(ctx context.Context, request *wire.SyncClockRequest) *wire.ClockSample {
	sent := time.Now()
	reading, err := c.service.SyncClock(Background(ctx), request)
	answered := time.Now()
	if err != nil {
		log.G(ctx).WithError(err).Debug("the guest's clock was not corrected")
	}
	if err != nil || reading.GetDirect() {
		return nil
	}
	return &wire.ClockSample{MonotonicNanos: reading.GetMonotonicNanos(), Earliest: sent.UnixNano(), Latest: answered.UnixNano()}
}

// correct sends samples for as long as they get better. With step, no workload may be running.
func (c *guestClock) correct(ctx context.Context, step bool) {
	sample := c.first
	c.first, step = nil, step || sample != nil
	for range maxClockCalls {
		next := c.exchange(ctx, &wire.SyncClockRequest{Sample: sample, Step: step})
		if next == nil || sample != nil && (c.awaited.Load() || gain(sample, next) < minGain) {
			return
		}
		sample = next
	}
}

// gain is how much less far ahead of the host the guest would be with the second sample.
func gain(first, second *wire.ClockSample) time.Duration {
	return time.Duration((first.GetLatest() - first.GetMonotonicNanos()) - (second.GetLatest() - second.GetMonotonicNanos()))
}

// sampleClock runs in parallel with the first Init. The sample is sent in parallel with the create, so a start waits for neither.
func (m *Machine) sampleClock(ctx context.Context) {
	m.clock.first = m.clock.exchange(ctx, &wire.SyncClockRequest{Step: true})
	m.clock.due.Store(m.clock.first != nil)
}

// correctClock corrects the clock if that is due. The caller holds the gate, and the VM is not suspended.
func (m *Machine) correctClock(ctx context.Context, step bool) {
	m.clock.mu.Lock()
	defer m.clock.mu.Unlock()
	if !m.clock.due.Swap(false) {
		return
	}
	// A suspend waits for the gate, so a guest that does not answer gets less time than with other calls.
	ctx, cancel := context.WithTimeout(ctx, m.callDeadline/6)
	defer cancel()
	m.clock.correct(ctx, step)
}

// awaitClock corrects the clock before a call that lets a workload run.
func (m *Machine) awaitClock(ctx context.Context) {
	m.clock.awaited.Store(true)
	defer m.clock.awaited.Store(false)
	m.correctClock(ctx, false)
}

// resetClock sets the clock before the workload is thawed after a snapshot, during which the guest's clocks stood still.
func (m *Machine) resetClock(ctx context.Context) {
	m.clock.first = nil // Nothing else runs, since the caller holds the gate for writing.
	m.clock.due.Store(true)
	m.correctClock(ctx, true)
}

// followClock corrects the clock each period, and whenever the host's is set, until the machine is closed.
func (m *Machine) followClock() {
	timer, err := newWallTimer()
	if err != nil {
		log.L.WithError(err).Error("the guest's clock will not follow the host's")
		return
	}
	defer timer.Close() //nolint:errcheck // It is only read.
	defer context.AfterFunc(m.life, func() { _ = timer.Close() })()
	// The timer is set before the correction, so that it notices a step of the host's clock during that.
	for timer.set(clockPeriod) == nil {
		m.correctClockIfRunning()
		if timer.wait() != nil {
			return
		}
		m.clock.due.Store(true)
	}
}

// correctClockIfRunning neither wakes a suspended VM nor continues a paused one, and does not count as activity.
func (m *Machine) correctClockIfRunning() {
	done, ok := m.tryUse()
	if !ok {
		return
	}
	defer done()
	m.mu.Lock()
	paused := m.reasonsToRun == 0
	m.mu.Unlock()
	if !paused {
		m.correctClock(m.life, false)
	}
}

// wallTimer is a timerfd that also fires when the wall clock is set, or the host comes back from sleep.
type wallTimer struct{ *os.File }

func newWallTimer() (wallTimer, error) {
	fd, err := unix.TimerfdCreate(unix.CLOCK_REALTIME, unix.TFD_NONBLOCK|unix.TFD_CLOEXEC)
	if err != nil {
		return wallTimer{}, err
	}
	return wallTimer{os.NewFile(uintptr(fd), "timer")}, nil
}

func (t wallTimer) set(after time.Duration) error {
	raw, err := t.SyscallConn()
	if err != nil {
		return err
	}
	at := unix.ItimerSpec{Value: unix.NsecToTimespec(time.Now().Add(after).UnixNano())}
	var setErr error
	err = raw.Control(func(fd uintptr) {
		setErr = unix.TimerfdSettime(int(fd), unix.TFD_TIMER_ABSTIME|unix.TFD_TIMER_CANCEL_ON_SET, &at, nil)
	})
	return errors.Join(err, unlessClockWasSet(setErr))
}

func (t wallTimer) wait() error {
	_, err := t.Read(make([]byte, 8))
	return unlessClockWasSet(err)
}

// unlessClockWasSet drops the error by which a timerfd tells of a step. The timer works all the same.
func unlessClockWasSet(err error) error {
	if errors.Is(err, unix.ECANCELED) {
		return nil
	}
	return err
}
