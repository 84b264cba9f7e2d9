package sandbox

import (
	"os"
	"time"

	"github.com/agentvm/agentvm/internal/wire"
)

// Activity is what the host sees of a sandbox's work, up to some moment.
type Activity struct {
	at            time.Time
	cpu, watching time.Duration
	vmmBytes      uint64
	// events is the same only if nothing has been sent, received, asked of the file server or written to a disk, and the
	// CPU quota, however small, has not been used up.
	events [6]uint64
}

// Activity takes a reading.
func (s *Sandbox) Activity() Activity {
	a := Activity{at: time.Now(), cpu: s.group.CPUTime(), vmmBytes: transfersOf(s.Machine.PID()).calls}
	a.events[0], a.watching = s.Machine.Activity()
	a.events[1], a.events[2] = s.traffic()
	a.events[3] = transfersOf(s.Files.PID()).calls
	a.events[5] = s.group.Throttles()
	for slot, d := range s.Machine.Disks() {
		if d == "" || !wire.IsWritableSlot(slot) {
			continue
		}
		if info, err := os.Stat(string(d)); err == nil {
			a.events[4] += uint64(info.ModTime().UnixNano())
		}
	}
	return a
}

// QuietSince reports whether no more happened between two readings than a sleeping guest does, and whoever watches its
// statistics causes. slowness is the node's deadline_factor.
func (a Activity) QuietSince(before Activity, slowness int) bool {
	// A guest's kernel and agent have timers. Of the VMM's reads and writes, a few small ones signal events.
	const idleShare, idleBytes = 100, 32 << 10
	allowed := max(a.at.Sub(before.at), time.Second)/idleShare*time.Duration(min(slowness, 5)) + min(2*(a.watching-before.watching), 300*time.Millisecond)
	return a.events == before.events && a.vmmBytes-before.vmmBytes <= idleBytes && a.cpu-before.cpu <= allowed
}
