package clock

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/agentvm/agentvm/internal/wire"
)

func TestCorrection(t *testing.T) {
	const ms = time.Millisecond
	sample := &wire.ClockSample{Earliest: int64(1000 * ms), Latest: int64(1400 * ms)}
	for name, c := range map[string]struct {
		wall, offset time.Duration
		step         bool
	}{
		"behind":               {999 * ms, 411 * ms, true},
		"within a wide sample": {1001 * ms, 409 * ms, false},
		"right":                {1410 * ms, 0, false},
		"a little ahead":       {1600 * ms, -190 * ms, false},
		"far ahead":            {time.Hour, 1410*ms - time.Hour, true},
	} {
		if offset, step := correction(sample, int64(c.wall)); offset != c.offset || step != c.step {
			t.Errorf("%s: got %s and step %t, want %s and %t", name, offset, step, c.offset, c.step)
		}
	}
}

// The model corrects once a minute, as the host does, and slews no faster than the kernel does.
func TestADriftingClockStaysJustAheadForAWeek(t *testing.T) {
	const kernelSlew = 30 * time.Millisecond // in a minute
	random := rand.New(rand.NewPCG(1, 2))
	delay := func() time.Duration {
		if random.IntN(50) == 0 {
			return time.Duration(random.Int64N(int64(2 * time.Second)))
		}
		return time.Duration(random.Int64N(int64(time.Millisecond)))
	}
	for _, ppm := range []time.Duration{-150, -20, 0, 20, 150} {
		ahead := lead
		for minute := range 7 * 24 * 60 {
			offset, step := correction(&wire.ClockSample{Earliest: -int64(delay()), Latest: int64(delay())}, int64(ahead))
			ahead += min(max(offset, -kernelSlew), kernelSlew) + ppm*time.Minute/1e6
			if step || ahead < 0 || ahead > maxSlew {
				t.Fatalf("at %d ppm, after %d minutes, the guest is %s ahead, and step is %t", ppm, minute, ahead, step)
			}
		}
	}
}
