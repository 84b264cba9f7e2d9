package usage

import "time"

const (
	// A sandbox is idle after so many samples in which it used under idleShare of a core, and moved no byte.
	calmSamples = 5
	idleShare   = 0.01
	idleTick    = 10 * time.Second
)

// pace spaces out the samples of an idle sandbox, which would otherwise be most of what it costs. Its counters and its clock
// go on, so a later sample loses nothing.
type pace struct {
	last Amounts
	at   time.Time
	calm int
}

// next returns the pause after a sample.
func (p *pace) next(total Amounts, now time.Time) time.Duration {
	moved := func(a Amounts) uint64 { return a.Sent + a.Received + a.DiskRead + a.DiskWritten }
	if p.calm++; moved(total) != moved(p.last) || total.UsedCPUSeconds-p.last.UsedCPUSeconds > idleShare*now.Sub(p.at).Seconds() {
		p.calm = 0
	}
	if p.last, p.at = total, now; p.calm >= calmSamples {
		return idleTick
	}
	return tick
}
