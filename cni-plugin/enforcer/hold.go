package enforcer

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	nfqueue "github.com/florianl/go-nfqueue/v2"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/cni-plugin/rules"
	"github.com/agentvm/agentvm/internal/host/nft"
)

// maxEndings is how many packets that end a connection may wait. The rest of the queue is for those that wake the guest.
const maxEndings = 256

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

// errand is what a packet for a suspended guest amounts to.
type errand int

const (
	// needless is an acknowledgement or a keep-alive, which the peer will repeat if it matters.
	needless errand = iota
	// ending closes a connection, which the guest can learn later.
	ending
	urgent
)

// errandOf is given the start of a packet, and the length of all of it.
func errandOf(head []byte, length int) errand {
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
		return ending
	}
	return needless
}

// hold is the packets that wait in the kernel for a guest.
type hold struct {
	queue *nfqueue.Nfqueue
	stop  context.CancelFunc

	mu       sync.Mutex
	packets  []uint32
	released bool
}

// Hold keeps back what is sent to the guest until Release, and calls wake for each packet that wants an answer.
func (e *Enforcer) Hold(wake func()) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.closed.Load() {
		return errStopped
	}
	if e.queue == nil || e.hold != nil {
		return nil // Without the first queue the guest has no link.
	}
	return e.host.Network.Do(func() (err error) {
		const waiting = 1024
		h := &hold{}
		if h.queue, err = openQueue(rules.HoldQueue, waiting); err != nil {
			return err
		}
		var ctx context.Context
		ctx, h.stop = context.WithCancel(context.Background())
		// A packet that is lost to an error is sent again.
		if err := h.queue.RegisterWithErrorFunc(ctx, func(a nfqueue.Attribute) int {
			if a.PacketID != nil && a.Payload != nil && h.take(a) == urgent {
				wake()
			}
			return 0
		}, func(error) int { return 0 }); err != nil {
			h.stop()
			return errors.Join(fmt.Errorf("hold the guest's packets: %w", err), h.queue.Close())
		}
		e.hold = h
		return nil
	})
}

func (h *hold) take(a nfqueue.Attribute) errand {
	length := len(*a.Payload)
	if a.CapLen != nil {
		length = int(*a.CapLen)
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	kind := errandOf(*a.Payload, length)
	switch {
	case h.released:
		_ = h.queue.SetVerdict(*a.PacketID, nfqueue.NfAccept)
	case kind == urgent || kind == ending && len(h.packets) < maxEndings:
		h.packets = append(h.packets, *a.PacketID)
	default:
		_ = h.queue.SetVerdict(*a.PacketID, nfqueue.NfDrop)
	}
	return kind
}

// Release sends on what Hold has kept back.
func (e *Enforcer) Release() {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.release()
}

func (e *Enforcer) release() {
	h := e.hold
	if e.hold = nil; h == nil {
		return
	}
	h.mu.Lock()
	h.released = true
	for _, id := range h.packets {
		_ = h.queue.SetVerdict(id, nfqueue.NfAccept) // The peer sends again what is lost.
	}
	h.mu.Unlock()
	h.stop()
	_ = h.queue.Close()
}
