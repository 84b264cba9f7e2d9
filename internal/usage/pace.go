package usage

import "time"

const (
	// A sandbox is idle after samplesUntilIdle samples in which it used under idleShare of a core and moved no bytes.
	samplesUntilIdle = 5
	idleShare        = 0.01
	idleTick         = 10 * time.Second
)

// pace slows the sampling of an idle sandbox, where sampling would be most of its cost. The counters are cumulative, so a later
// sample loses nothing.
type pace struct {
	last        Amounts
	at          time.Time
	idleSamples int
}

// next returns the pause after a sample.
func (p *pace) next(total Amounts, now time.Time) time.Duration {
	moved := func(a Amounts) uint64 { return a.Sent + a.Received + a.DiskRead + a.DiskWritten }
	p.idleSamples++
	if moved(total) != moved(p.last) || total.UsedCPUSeconds-p.last.UsedCPUSeconds > idleShare*now.Sub(p.at).Seconds() {
		p.idleSamples = 0
	}
	p.last, p.at = total, now
	if p.idleSamples >= samplesUntilIdle {
		return idleTick
	}
	return tick
}
