package enforcer

import (
	"errors"
	"net"
	"net/netip"
	"slices"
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
	// Conntrack reports the end of a connection only minutes later, so it is polled while any connection is open. The slowest
	// poll is within the ten seconds for which conntrack keeps a connection that was reset.
	firstPoll, slowestPoll = time.Second, 8 * time.Second
)

// flows tracks the connections that bypass the gateway, to record their byte counts and to cut them.
type flows struct {
	network *network.Namespace
	record  func(audit.Record)

	mu       sync.Mutex
	open     map[flow]*openFlow // guarded by mu
	timer    *time.Timer        // guarded by mu
	interval time.Duration      // guarded by mu
}

type openFlow struct {
	opened         audit.Record
	names          []string // the address's names at the start, which may expire while the flow lasts
	since          time.Time
	sent, received uint64
}

func newFlows(n *network.Namespace, record func(audit.Record)) *flows {
	return &flows{network: n, record: record, open: map[flow]*openFlow{}}
}

// justOpened reports whether a flow began within the last second. After that, the same ports mean a new connection.
func (fs *flows) justOpened(f flow) bool {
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
	} else if fs.interval != firstPoll {
		fs.timer.Reset(firstPoll)
	}
	fs.interval = firstPoll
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
	fs.interval = min(2*fs.interval, slowestPoll)
	if len(fs.open) > 0 {
		fs.timer.Reset(fs.interval)
	}
}

// refresh reads the byte counts from conntrack, and records the flows that have ended.
func (fs *flows) refresh() {
	alive := map[flow]bool{}
	if err := fs.each(func(h *netlink.Handle, f flow, entry *netlink.ConntrackFlow) error {
		o := fs.open[f]
		o.sent, o.received = max(o.sent, entry.Forward.Bytes), max(o.received, entry.Reverse.Bytes)
		tcp, _ := entry.ProtoInfo.(*netlink.ProtoInfoTCP)
		alive[f] = tcp == nil || tcp.State != nl.TCP_CONNTRACK_TIME_WAIT && tcp.State != nl.TCP_CONNTRACK_CLOSE
		if alive[f] {
			return nil
		}
		// A guest could fake a close that the server never sees, and then keep using the connection unrecorded.
		return markCut(h, entry)
	}); err != nil {
		log.L.WithError(err).Warn("count the bytes of the open connections")
		return
	}
	for f, o := range fs.open {
		// Conntrack may not list a new flow yet, while its verdict is on the way.
		if stillOpen, seen := alive[f]; !stillOpen && (seen || time.Since(o.since) > firstPoll/2) {
			fs.end(f)
		}
	}
}

// each visits the conntrack entries of the open flows.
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

// cut ends the open flows that judge denies. It marks their conntrack entries instead of deleting them, because the server's next
// packet would otherwise pass as a new inbound connection.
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
			_ = provokeReset(f) // The connection is cut either way, and the guest learns so when it next sends.
		}
		return err
	})
}

// forgetNames makes the next cut judge each open flow without the names that match.
func (fs *flows) forgetNames(match func(f flow, name string) bool) {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	for f, o := range fs.open {
		o.names = slices.DeleteFunc(o.names, func(name string) bool { return match(f, name) })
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
