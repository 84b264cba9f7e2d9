package resources

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync"

	"github.com/agentvm/agentvm/internal/audit"
	"github.com/agentvm/agentvm/internal/host/network"
	"github.com/agentvm/agentvm/internal/usage"
	"github.com/agentvm/agentvm/internal/vm"
)

// vmmTotals adds up what a sandbox's VMMs have read from the host's disks and written to them for the workload. It leaves
// out what a VMM transfers to start and to save a snapshot.
type vmmTotals struct {
	mu sync.Mutex
	// pid is 0 while nothing is counted.
	pid         int
	last, total transfers
}

// follow takes a reading, and from then on counts the VMM with a PID.
func (t *vmmTotals) follow(pid int) {
	t.read()
	t.mu.Lock()
	defer t.mu.Unlock()
	t.pid, t.last = pid, transfersOf(pid)
}

func (t *vmmTotals) read() transfers {
	t.mu.Lock()
	defer t.mu.Unlock()
	if now := transfersOf(t.pid); now.calls > 0 && now.read >= t.last.read && now.written >= t.last.written {
		t.total.read, t.total.written, t.last = t.total.read+now.read-t.last.read, t.total.written+now.written-t.last.written, now
	}
	return t.total
}

// countingObserver stops the count for the length of a suspend.
type countingObserver struct {
	vm.Observer
	s *Set
}

func (o countingObserver) Suspending() error {
	o.s.vmmTotals.follow(0)
	return o.Observer.Suspending()
}

func (o countingObserver) Awake() {
	o.s.vmmTotals.follow(o.s.machine.PID())
	o.Observer.Awake()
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
func (s *Set) traffic() (sent, received uint64) {
	const label, firstSendingField = network.TapName + ":", 8
	links := procFile(s.files.PID(), "net/dev")
	return numberAfter(links, label, 0), numberAfter(links, label, firstSendingField)
}

// Meter starts to count usage. What came before is the runtime's work, such as filling the boot cache.
func (s *Set) Meter(id audit.Identity, labels map[string]string) *usage.Meter {
	before := s.group.CPUTime()
	s.vmmTotals.follow(s.machine.PID())
	return usage.Start(s.options.Node, usage.Subject{Identity: id, VCPUs: s.plan.Shape.VCPUs, Memory: s.plan.Shape.Memory, Labels: labels}, func() usage.Counters {
		c := s.counters()
		c.CPU = max(s.group.CPUTime()-before, 0)
		return c
	})
}

func (s *Set) counters() (c usage.Counters) {
	c.Sent, c.Received = s.traffic()
	if pid := s.machine.PID(); pid == 0 {
		c.Stored = s.machine.StoredBytes()
	} else {
		c.Memory = int64(numberAfter(procFile(pid, "statm"), " ", 0)) * int64(os.Getpagesize())
	}
	disks, files := s.vmmTotals.read(), transfersOf(s.files.PID())
	c.DiskRead, c.DiskWritten = disks.read+files.read, disks.written+files.written
	return c
}
