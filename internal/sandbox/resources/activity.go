package resources

import (
	"os"
	"time"

	"github.com/agentvm/agentvm/internal/wire"
)

// activity is one reading of the counters by which the host sees a sandbox's work.
type activity struct {
	at           time.Time
	cpu, polling time.Duration
	vmmBytes     uint64
	// events is the same only if nothing has been sent, received, asked of the file server or written to a disk, and the
	// CPU quota, however small, has not been used up.
	events [6]uint64
}

// WatchActivity returns a function that reports whether the sandbox has been idle since the function's last call.
func (s *Set) WatchActivity() (idle func() bool) {
	last := s.activity()
	return func() bool {
		before := last
		last = s.activity()
		return last.idleSince(before, s.options.Node.DeadlineFactor)
	}
}

func (s *Set) activity() activity {
	a := activity{at: time.Now(), cpu: s.group.CPUTime(), vmmBytes: transfersOf(s.machine.PID()).calls}
	a.events[0], a.polling = s.machine.Activity()
	a.events[1], a.events[2] = s.traffic()
	a.events[3] = transfersOf(s.files.PID()).calls
	a.events[5] = s.group.Throttles()
	for slot, d := range s.machine.Disks() {
		if d == "" || !wire.IsWritableSlot(slot) {
			continue
		}
		if info, err := os.Stat(string(d)); err == nil {
			a.events[4] += uint64(info.ModTime().UnixNano())
		}
	}
	return a
}

// idleSince reports whether the work between two readings is no more than a sleeping guest and the polling of its
// statistics cause. slowness is the node's deadline_factor.
func (a activity) idleSince(before activity, slowness int) bool {
	// A guest's kernel and agent have timers. Of the VMM's reads and writes, a few small ones signal events.
	const idleShare, idleBytes = 100, 32 << 10
	allowed := max(a.at.Sub(before.at), time.Second)/idleShare*time.Duration(min(slowness, 5)) + min(2*(a.polling-before.polling), 300*time.Millisecond)
	return a.events == before.events && a.vmmBytes-before.vmmBytes <= idleBytes && a.cpu-before.cpu <= allowed
}
