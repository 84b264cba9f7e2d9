package sandbox

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/agentvm/agentvm/internal/audit"
	"github.com/agentvm/agentvm/internal/network"
	"github.com/agentvm/agentvm/internal/usage"
	"github.com/agentvm/agentvm/internal/wire"
)

// vmmTotals adds up what each of a sandbox's VMMs has read from the host's disks and written to them.
type vmmTotals struct {
	mu           sync.Mutex
	pid          int
	last, before transfers
}

// transfers is from /proc/PID/io. calls is the bytes of all reads and writes, also on sockets and in the page cache.
type transfers struct{ read, written, calls uint64 }

func procFile(pid int, name string) string {
	content, _ := os.ReadFile(fmt.Sprintf("/proc/%d/%s", pid, name)) // A process that has gone counts nothing.
	return string(content)
}

// numberAfter returns the number that is some fields after a label.
func numberAfter(text, label string, skip int) uint64 {
	_, rest, _ := strings.Cut(text, label)
	fields := strings.Fields(rest)
	if len(fields) <= skip {
		return 0
	}
	n, _ := strconv.ParseUint(fields[skip], 10, 64)
	return n
}

func transfersOf(pid int) transfers {
	text := procFile(pid, "io")
	return transfers{
		read: numberAfter(text, "\nread_bytes:", 0), written: numberAfter(text, "\nwrite_bytes:", 0),
		calls: numberAfter(text, "rchar:", 0) + numberAfter(text, "wchar:", 0),
	}
}

// traffic is what the guest has sent and received. The file server is in its network namespace.
func (s *Sandbox) traffic() (sent, received uint64) {
	const label, firstSendingField = network.TapName + ":", 8
	links := procFile(s.Files.PID(), "net/dev")
	return numberAfter(links, label, 0), numberAfter(links, label, firstSendingField)
}

// Meter counts from now on. What came before is the runtime's work, such as the boot of a template.
func (s *Sandbox) Meter(id audit.Identity) *usage.Meter {
	before := s.group.CPUTime()
	return usage.Start(s.options.Node, usage.Subject{Identity: id, VCPUs: s.Shape.VCPUs, Memory: s.Shape.Memory}, func() usage.Counters {
		c := s.counters()
		c.CPU = max(s.group.CPUTime()-before, 0)
		return c
	})
}

// counters leaves out the writing of a snapshot.
func (s *Sandbox) counters() (c usage.Counters) {
	c.Sent, c.Received = s.traffic()
	t := &s.vmmTotals
	t.mu.Lock()
	defer t.mu.Unlock()
	pid := s.Machine.PID()
	if pid == 0 {
		c.Stored = s.Machine.Stored()
	} else {
		c.Memory = int64(numberAfter(procFile(pid, "statm"), " ", 0)) * int64(os.Getpagesize())
	}
	if now := transfersOf(pid); now.calls > 0 && !s.Machine.Resting() {
		if pid != t.pid {
			t.before = transfers{read: t.before.read + t.last.read, written: t.before.written + t.last.written}
		}
		t.pid, t.last = pid, now
	}
	files := transfersOf(s.Files.PID())
	c.DiskRead, c.DiskWritten = t.before.read+t.last.read+files.read, t.before.written+t.last.written+files.written
	return c
}

// Activity is what the host sees of a sandbox's work, up to some moment.
type Activity struct {
	at            time.Time
	cpu, watching time.Duration
	vmmBytes      uint64
	// events is the same only if nothing has been sent, received, asked of the file server or written to a disk.
	events [5]uint64
}

// Activity takes a reading.
func (s *Sandbox) Activity() Activity {
	a := Activity{at: time.Now(), cpu: s.group.CPUTime(), vmmBytes: transfersOf(s.Machine.PID()).calls}
	a.events[0], a.watching = s.Machine.Activity()
	a.events[1], a.events[2] = s.traffic()
	a.events[3] = transfersOf(s.Files.PID()).calls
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
	allowed := max(a.at.Sub(before.at), time.Second)/idleShare*time.Duration(min(slowness, 5)) + 2*(a.watching-before.watching)
	return a.events == before.events && a.vmmBytes-before.vmmBytes <= idleBytes && a.cpu-before.cpu <= allowed
}
