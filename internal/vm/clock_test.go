package vm

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/agentvm/agentvm/internal/wire"
)

// slowGuest is a guest whose monotonic clock is the host's wall clock, and whose answers take these times to arrive.
type slowGuest struct {
	delays []time.Duration
	direct bool
	err    error

	calls int
	// ahead is how far the last sample would have put it ahead of the host.
	ahead time.Duration
}

func (g *slowGuest) SyncClock(_ context.Context, r *wire.SyncClockRequest) (*wire.ClockReading, error) {
	g.ahead = time.Duration(r.GetSample().GetLatest() - r.GetSample().GetMonotonicNanos())
	reading := &wire.ClockReading{MonotonicNanos: time.Now().UnixNano(), Direct: g.direct}
	time.Sleep(g.delays[g.calls])
	g.calls++
	return reading, g.err
}

func TestClockCorrectionStopsOnceSamplesNoLongerImprove(t *testing.T) {
	const ms = time.Millisecond
	for name, c := range map[string]struct {
		guest   slowGuest
		awaited bool
		calls   int
		ahead   time.Duration
	}{
		"quick answers":          {slowGuest{delays: []time.Duration{ms, ms}}, false, 2, ms},
		"a slow first answer":    {slowGuest{delays: []time.Duration{400 * ms, 2 * ms, 90 * ms}}, false, 3, 2 * ms},
		"a start is waiting":     {slowGuest{delays: []time.Duration{400 * ms, 2 * ms}}, true, 2, 400 * ms},
		"answers ever better":    {slowGuest{delays: []time.Duration{400 * ms, 300 * ms, 200 * ms, 100 * ms}}, false, 4, 200 * ms},
		"a guest that asks KVM":  {slowGuest{delays: []time.Duration{ms}, direct: true}, false, 1, 0},
		"an agent that lacks it": {slowGuest{delays: []time.Duration{ms}, err: errors.New("unknown service")}, false, 1, 0},
	} {
		synctest.Test(t, func(t *testing.T) {
			clock := guestClock{service: &c.guest}
			clock.awaited.Store(c.awaited)
			clock.correct(t.Context(), false)
			if c.guest.calls != c.calls || c.guest.ahead != c.ahead {
				t.Errorf("%s: %d calls leave it %s ahead, want %d and %s", name, c.guest.calls, c.guest.ahead, c.calls, c.ahead)
			}
		})
	}
}

func TestWallTimerFiresAndEndsWhenClosed(t *testing.T) {
	timer, err := newWallTimer()
	if err != nil {
		t.Fatal(err)
	}
	if err := errors.Join(timer.set(time.Millisecond), timer.wait(), timer.set(time.Hour)); err != nil {
		t.Fatal(err)
	}
	time.AfterFunc(time.Millisecond, func() { _ = timer.Close() })
	if timer.wait() == nil {
		t.Error("it fired an hour early")
	}
}
