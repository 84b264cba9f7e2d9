//go:build e2e

package e2e

import (
	"testing"
	"time"

	"github.com/containerd/containerd/v2/pkg/oci"
)

func withProbe() oci.SpecOpts { return bind(beside("probe"), "/probe", "ro") }

// clockIsRight reports whether the container's clock is not behind the host's, and at most a second ahead.
func (t *task) clockIsRight() bool {
	before := time.Now()
	read := time.Unix(0, int64(t.r.number(t.sh("/probe now"))))
	return !read.Before(before) && time.Until(read) < limit(time.Second)
}

func TestClockIsNeverBehindANewFile(t *testing.T) {
	likeRunc(t, func(r *rig) {
		c := r.start(withProbe(), bind(r.TempDir(), "/shared"))
		c.probes("mtimes /shared /tmp", "ok")
		r.check(c.Pause(r.ctx))
		r.check(c.Resume(r.ctx))
		c.probes("mtimes /shared", "ok")
		r.equal("whether the clock is right", c.clockIsRight(), true)
	})
}

func TestClockIsCorrectedBothWaysAtAWake(t *testing.T) {
	r := onAgentvm(t)
	c := r.start(withProbe(), bind(r.TempDir(), "/shared"), oci.WithAddedCapabilities([]string{"CAP_SYS_TIME"}))
	for _, wrong := range []string{"1h", "-1h"} {
		c.probes("setclock "+wrong, "ok")
		r.suspend(c.ID())
		c.probes("mtimes /shared", "ok")
		r.equal("whether the clock is right after an error of "+wrong, c.clockIsRight(), true)
	}
}

// The test sets the guest's clock wrong, which to the guest looks the same as drift or as a step of the host's clock.
func TestLongClockFollowsTheHosts(t *testing.T) {
	takesMinutes(t)
	r := onAgentvm(t)
	options := []oci.SpecOpts{withProbe(), bind(r.TempDir(), "/shared"), oci.WithAddedCapabilities([]string{"CAP_SYS_TIME"})}
	paused, ahead, behind := r.start(options...), r.start(options...), r.start(options...)
	paused.probes("setclock -1h", "ok")
	r.check(paused.Pause(r.ctx))
	ahead.probes("setclock 1h", "ok")
	behind.probes("setclock -1h", "ok")
	for _, c := range []*task{ahead, behind} {
		r.within(time.Minute, "the clock is corrected", func() bool { time.Sleep(5 * time.Second); return c.clockIsRight() })
		c.probes("mtimes /shared", "ok")
	}
	// The paused container's clock correction was due before the others'.
	r.check(paused.Resume(r.ctx))
	paused.probes("mtimes /shared", "ok")
}
