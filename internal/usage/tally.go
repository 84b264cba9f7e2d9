package usage

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"time"
)

const (
	// Records end on multiples of period. A sandbox that stays suspended changes little, so its records are longer.
	period, suspendedPeriod = 5 * time.Minute, time.Hour
	// clockStep is how far the wall clock may drift from the monotonic clock before a new record starts at the wall clock's time.
	clockStep = time.Second
	gib       = 1 << 30
)

// tally turns time and counters into records. It reads no clock and no file.
type tally struct {
	open Record
	// finished waits for the ledger. No other record ends meanwhile, so a full disk cannot make a tally grow.
	finished  *Record
	total     Amounts
	suspended bool
	// last holds the highest value of each counter, and the latest value of each gauge.
	last Counters
}

func newTally(s Subject, now time.Time) tally {
	t := tally{open: Record{
		Version: formatVersion, Run: fmt.Sprintf("%016x%016x", rand.Uint64(), rand.Uint64()),
		Identity: s.Identity, Labels: s.Labels, VCPUs: s.VCPUs, Memory: s.Memory,
	}}
	t.begin(now)
	return t
}

func (t *tally) begin(at time.Time) {
	r := &t.open
	r.Sequence++
	r.ID, r.Start, r.End, r.Amounts = fmt.Sprint(r.Run, "-", r.Sequence), at.UTC(), at.UTC(), Amounts{}
}

// cut finishes the open record and begins the next at the given time, unless a finished record is still waiting.
func (t *tally) cut(next time.Time) {
	if t.finished == nil {
		t.finished = new(t.open)
		t.begin(next)
	}
}

// advance accounts for time that has passed on the monotonic clock. now is the wall clock.
func (t *tally) advance(elapsed time.Duration, now time.Time) {
	length := period
	if t.suspended && t.open.RunningSeconds == 0 {
		length = suspendedPeriod
	}
	// A record can be past its end already: after a wake, or a full disk.
	if left := max(t.open.Start.Truncate(length).Add(length).Sub(t.open.End), 0); left <= elapsed {
		t.spend(left)
		t.cut(t.open.End)
		elapsed -= left
	}
	t.spend(elapsed)
	if now.Sub(t.open.End).Abs() > clockStep {
		t.cut(now)
	}
}

func (t *tally) spend(d time.Duration) {
	t.open.End = t.open.End.Add(d)
	seconds := d.Seconds()
	a := Amounts{SnapshotGiBSeconds: float64(t.last.Stored) / gib * seconds}
	if t.suspended {
		a.SuspendedSeconds = seconds
	} else {
		a.RunningSeconds = seconds
		a.VCPUSeconds = float64(t.open.VCPUs) * seconds
		a.GiBSeconds = float64(t.open.Memory) / gib * seconds
		a.UsedGiBSeconds = float64(t.last.Memory) / gib * seconds
	}
	t.add(a)
}

func (t *tally) observe(c Counters) {
	t.last.Memory, t.last.Stored = max(c.Memory, 0), max(c.Stored, 0)
	t.add(Amounts{
		UsedCPUSeconds: raise(&t.last.CPU, c.CPU).Seconds(),
		Sent:           raise(&t.last.Sent, c.Sent),
		Received:       raise(&t.last.Received, c.Received),
		DiskRead:       raise(&t.last.DiskRead, c.DiskRead),
		DiskWritten:    raise(&t.last.DiskWritten, c.DiskWritten),
	})
}

// raise returns how far a counter has risen above its highest value, so that a failed reading causes no double count.
func raise[T time.Duration | uint64](highest *T, now T) T {
	by := max(now, *highest) - *highest
	*highest += by
	return by
}

func (t *tally) add(a Amounts) {
	t.open.Add(a)
	t.total.Add(a)
}

func (t *tally) checkpoint() Checkpoint {
	c := Checkpoint{Version: formatVersion, Total: t.total, Resident: t.last.Memory, Stored: t.last.Stored, Records: []Record{t.open}}
	if t.finished != nil {
		c.Records = slices.Insert(c.Records, 0, *t.finished)
	}
	return c
}
