package enforcer

import (
	"errors"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/containerd/log"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/cni-plugin/rules"
	"github.com/agentvm/agentvm/internal/audit"
	"github.com/agentvm/agentvm/internal/host/network"
)

const (
	maxFlows = 32 << 10
	// The kernel reports the end of a connection only minutes later, so it is asked instead, while any is open. It
	// keeps one that was reset for ten seconds.
	firstPoll, slowestPoll = time.Second, 8 * time.Second
)

// flows follows the connections that pass unproxied, to record their bytes and to cut them.
type flows struct {
	network *network.Namespace
	record  func(audit.Record)

	mu    sync.Mutex
	open  map[flow]*openFlow
	timer *time.Timer
	pause time.Duration
}

type openFlow struct {
	opened         audit.Record
	names          []string // of its address, which may be forgotten while it lasts
	since          time.Time
	sent, received uint64
}

func newFlows(n *network.Namespace, record func(audit.Record)) *flows {
	return &flows{network: n, record: record, open: map[flow]*openFlow{}}
}

// has reports whether a flow has only just begun. After that, the same ports are a new connection.
func (fs *flows) has(f flow) bool {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	o := fs.open[f]
	return o != nil && time.Since(o.since) < time.Second
}

func (fs *flows) add(f flow, names []string, opened audit.Record) bool {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	if fs.open[f] != nil {
		fs.end(f)
	}
	if len(fs.open) >= maxFlows {
		return false
	}
	fs.open[f] = &openFlow{opened: opened, names: names, since: time.Now()}
	if fs.timer == nil {
		fs.timer = time.AfterFunc(firstPoll, fs.poll)
	} else if fs.pause != firstPoll {
		fs.timer.Reset(firstPoll)
	}
	fs.pause = firstPoll
	return true
}

func (fs *flows) end(f flow) {
	o := fs.open[f]
	r := o.opened
	r.Event, r.Sent, r.Received = audit.Close, &o.sent, &o.received
	fs.record(r)
	delete(fs.open, f)
}

func (fs *flows) poll() {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	fs.refresh()
	if fs.pause = min(2*fs.pause, slowestPoll); len(fs.open) > 0 {
		fs.timer.Reset(fs.pause)
	}
}

// refresh takes the kernel's counts, and ends the flows that are over.
func (fs *flows) refresh() {
	alive := map[flow]bool{}
	if err := fs.each(func(h *netlink.Handle, f flow, entry *netlink.ConntrackFlow) error {
		o := fs.open[f]
		o.sent, o.received = max(o.sent, entry.Forward.Bytes), max(o.received, entry.Reverse.Bytes)
		tcp, _ := entry.ProtoInfo.(*netlink.ProtoInfoTCP)
		if alive[f] = tcp == nil || tcp.State != nl.TCP_CONNTRACK_TIME_WAIT && tcp.State != nl.TCP_CONNTRACK_CLOSE; alive[f] {
			return nil
		}
		// A guest could show the kernel an end that the server never sees, and go on unwatched.
		return markCut(h, entry)
	}); err != nil {
		log.L.WithError(err).Warn("count the bytes of the open connections")
		return
	}
	for f, o := range fs.open {
		// The kernel may not have a flow yet whose verdict is on its way.
		if stillOpen, seen := alive[f]; !stillOpen && (seen || time.Since(o.since) > firstPoll/2) {
			fs.end(f)
		}
	}
}

// each visits the kernel's entries for the open flows.
func (fs *flows) each(visit func(*netlink.Handle, flow, *netlink.ConntrackFlow) error) error {
	if len(fs.open) == 0 {
		return nil
	}
	return fs.network.Do(func() error {
		h, err := netlink.NewHandle(unix.NETLINK_NETFILTER)
		if err != nil {
			return err
		}
		defer h.Close()
		entries, err := h.ConntrackTableList(netlink.ConntrackTable, unix.AF_UNSPEC)
		for _, entry := range entries {
			if f := flowOf(entry); err == nil && fs.open[f] != nil {
				err = visit(h, f, entry)
			}
		}
		return err
	})
}

func flowOf(entry *netlink.ConntrackFlow) flow {
	f := flow{protocol: entry.Forward.Protocol}
	end := func(ip net.IP, port uint16) netip.AddrPort {
		addr, _ := netip.AddrFromSlice(ip)
		if !f.hasPorts() {
			port = 0
		}
		return netip.AddrPortFrom(addr.Unmap(), port)
	}
	f.from, f.to = end(entry.Forward.SrcIP, entry.Forward.SrcPort), end(entry.Forward.DstIP, entry.Forward.DstPort)
	return f
}

// MatchConntrackFlow implements netlink.CustomConntrackFilter.
func (f flow) MatchConntrackFlow(entry *netlink.ConntrackFlow) bool { return flowOf(entry) == f }

// cut ends the open flows that judge denies. It marks them, because one that was merely forgotten would be taken
// for a new, inbound connection when the server next sent something.
func (fs *flows) cut(judge func(flow, []string) audit.Record) error {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	fs.refresh()
	return fs.each(func(h *netlink.Handle, f flow, entry *netlink.ConntrackFlow) error {
		r := judge(f, fs.open[f].names)
		if r.Verdict == audit.Allow || entry.Mark&rules.Cut != 0 {
			return nil
		}
		r.Detail = audit.DetailCut
		fs.record(r)
		if !f.hasPorts() {
			_, err := h.ConntrackDeleteFilters(netlink.ConntrackTable, netlink.InetFamily(entry.FamilyType), f)
			return err
		}
		err := markCut(h, entry)
		if err == nil && f.protocol == unix.IPPROTO_TCP {
			_ = poke(f) // The connection is cut either way, and the guest learns so when it next sends.
		}
		return err
	})
}

// forgetNames makes the next cut judge each open flow by its address alone.
func (fs *flows) forgetNames() {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	for _, o := range fs.open {
		o.names = nil
	}
}

func markCut(h *netlink.Handle, entry *netlink.ConntrackFlow) error {
	entry.Mark, entry.ProtoInfo = entry.Mark|rules.Cut, nil
	if err := h.ConntrackUpdate(netlink.ConntrackTable, netlink.InetFamily(entry.FamilyType), entry); !errors.Is(err, unix.ENOENT) {
		return err
	}
	return nil
}

func (fs *flows) close() {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	fs.refresh()
	for f := range fs.open {
		fs.end(f)
	}
}
