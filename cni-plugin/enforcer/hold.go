package enforcer

import (
	"slices"
	"sync"

	nfqueue "github.com/florianl/go-nfqueue/v2"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/cni-plugin/rules"
	"github.com/agentvm/agentvm/internal/host/nft"
)

// maxClosing bounds the held FIN and RST packets, to leave room in the queue for packets that wake the guest.
const maxClosing = 256

// Waiting reports whether the guest has opened a TCP connection that neither side has closed.
func (e *Enforcer) Waiting() (waiting bool, err error) {
	e.mu.Lock()
	addresses := e.addresses
	e.mu.Unlock()
	err = e.host.Network.Do(func() error {
		entries, err := netlink.ConntrackTableList(netlink.ConntrackTable, unix.AF_UNSPEC)
		waiting = slices.ContainsFunc(entries, func(entry *netlink.ConntrackFlow) bool {
			tcp, _ := entry.ProtoInfo.(*netlink.ProtoInfoTCP)
			return tcp != nil && tcp.State >= nl.TCP_CONNTRACK_SYN_SENT && tcp.State <= nl.TCP_CONNTRACK_ESTABLISHED &&
				entry.Mark&(nft.GuestMark|rules.Cut) == nft.GuestMark && slices.Contains(addresses, flowOf(entry).from.Addr())
		})
		return err
	})
	return waiting, err
}

// packetKind says how a packet for a suspended guest is treated.
type packetKind int

const (
	// ignorable is a bare ACK or keep-alive. It is dropped, and the peer repeats it if it matters.
	ignorable packetKind = iota
	// closing is a FIN or RST. It is held without waking the guest. An urgent packet is held, and wakes the guest.
	closing
	urgent
)

// classify takes the start of a packet, and the packet's full length.
func classify(head []byte, length int) packetKind {
	const tcpHeader, fin, syn, rst = 20, 1, 2, 4
	f, plain := parseFlow(head)
	ipHeader := 40
	if f.to.Addr().Is4() {
		ipHeader = 20
	}
	if !plain || f.protocol != unix.IPPROTO_TCP || len(head) < ipHeader+tcpHeader {
		return urgent
	}
	switch tcp := head[ipHeader:]; {
	case tcp[13]&syn != 0 || length > ipHeader+int(tcp[12]>>4)*4:
		return urgent
	case tcp[13]&(fin|rst) != 0:
		return closing
	}
	return ignorable
}

// hold keeps packets in the kernel while their guest is suspended.
type hold struct {
	queue *queue
	wake  func()

	mu       sync.Mutex
	packets  []uint32 // guarded by mu
	released bool     // guarded by mu
}

// Hold queues the packets for the guest until Release, and calls wake for each packet that needs an answer.
func (e *Enforcer) Hold(wake func()) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.closed.Load() {
		return errStopped
	}
	if e.queue == nil || e.hold != nil {
		return nil // Before Guard has opened its queue, the guest has no link.
	}
	return e.host.Network.Do(func() (err error) {
		const length = 1024
		h := &hold{wake: wake}
		// Errors are ignored, because the sender retransmits a lost packet.
		if h.queue, err = openQueue(rules.HoldQueue, length, h.take, func(error) int { return 0 }); err == nil {
			e.hold = h
		}
		return err
	})
}

func (h *hold) take(q *queue, a nfqueue.Attribute) {
	length := len(*a.Payload)
	if a.CapLen != nil {
		length = int(*a.CapLen)
	}
	kind := classify(*a.Payload, length)
	h.mu.Lock()
	switch {
	case h.released:
		_ = q.SetVerdict(*a.PacketID, nfqueue.NfAccept)
	case kind == urgent || kind == closing && len(h.packets) < maxClosing:
		h.packets = append(h.packets, *a.PacketID)
	default:
		_ = q.SetVerdict(*a.PacketID, nfqueue.NfDrop)
	}
	h.mu.Unlock()
	if kind == urgent {
		h.wake()
	}
}

// Release delivers the packets that Hold has queued.
func (e *Enforcer) Release() {
	e.mu.Lock()
	defer e.mu.Unlock()
	h := e.hold
	if h == nil {
		return
	}
	e.hold = nil
	h.mu.Lock()
	h.released = true
	for _, id := range h.packets {
		_ = h.queue.SetVerdict(id, nfqueue.NfAccept) // The peer retransmits a lost packet.
	}
	h.mu.Unlock()
	_ = h.queue.Close()
}
