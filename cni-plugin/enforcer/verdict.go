package enforcer

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"slices"
	"strconv"

	nfqueue "github.com/florianl/go-nfqueue/v2"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/cni-plugin/rules"
	"github.com/agentvm/agentvm/internal/audit"
	"github.com/agentvm/agentvm/internal/policy"
)

// flow is a connection as its first packet names it. Only TCP and UDP have ports.
type flow struct {
	protocol uint8
	from, to netip.AddrPort
}

// parseFlow fails for a packet with IP options or extension headers, behind which a port or another destination
// could hide. It still returns the addresses.
func parseFlow(packet []byte) (f flow, ok bool) {
	var from, to netip.Addr
	var rest []byte
	switch {
	case len(packet) >= 20 && packet[0]>>4 == 4:
		from, to = netip.AddrFrom4([4]byte(packet[12:])), netip.AddrFrom4([4]byte(packet[16:]))
		f.protocol, rest, ok = packet[9], packet[20:], packet[0]&0xf == 5
	case len(packet) >= 40 && packet[0]>>4 == 6:
		from, to = netip.AddrFrom16([16]byte(packet[8:])), netip.AddrFrom16([16]byte(packet[24:]))
		extensions := []byte{unix.IPPROTO_HOPOPTS, unix.IPPROTO_ROUTING, unix.IPPROTO_FRAGMENT, unix.IPPROTO_AH, unix.IPPROTO_DSTOPTS}
		f.protocol, rest, ok = packet[6], packet[40:], !slices.Contains(extensions, packet[6]) && !to.Is4In6()
	}
	var fromPort, toPort uint16
	if f.hasPorts() {
		if ok = ok && len(rest) >= 4; ok {
			fromPort, toPort = binary.BigEndian.Uint16(rest), binary.BigEndian.Uint16(rest[2:])
		}
	}
	f.from, f.to = netip.AddrPortFrom(from, fromPort), netip.AddrPortFrom(to, toPort)
	return f, ok
}

func (f flow) hasPorts() bool {
	return f.protocol == unix.IPPROTO_TCP || f.protocol == unix.IPPROTO_UDP
}

func (f flow) record(name string, d policy.Decision) audit.Record {
	target := policy.Target{Name: name, Addr: f.to.Addr(), Port: f.to.Port()}
	if !f.hasPorts() {
		target.Name = ""
	}
	r := audit.Record{Event: audit.Connect, Target: target.String(), Address: f.to.Addr(), Verdict: d.Verdict(), Rule: d.Rule}
	switch f.protocol {
	case unix.IPPROTO_TCP:
		r.Protocol = "tcp"
	case unix.IPPROTO_UDP:
		r.Protocol = "udp"
	case unix.IPPROTO_ICMP, unix.IPPROTO_ICMPV6:
		r.Protocol = "icmp"
	default:
		r.Protocol = "ip-" + strconv.Itoa(int(f.protocol))
	}
	return r
}

// judge chooses the way of a connection. names is what its address was looked up as. The record is of use unless
// the connection goes to the gateway, which decides for itself.
func judge(stack *policy.Stack, f flow, names []string) (mark uint32, r audit.Record) {
	addr, port := f.to.Addr(), f.to.Port()
	byAddress := stack.Decide(policy.Target{Addr: addr, Port: port})
	var name string
	if len(names) > 0 {
		name = names[0]
	}
	decision := byAddress
	switch isTCP := f.protocol == unix.IPPROTO_TCP; {
	case !f.hasPorts():
	case port == policy.DNSPort:
		// A resolver of the guest's own choice is left alone where there is nothing to filter.
		if !byAddress.Allow || stack.FiltersLookups() || slices.Contains(stack.Place.Resolvers, addr) {
			return rules.ToDNS, r
		}
	case !stack.IsWebPort(port):
		decision, name = stack.DecideAny(addr, port, names)
	case byAddress.Allow && !stack.Inspects():
	case isTCP && (port == policy.HTTPPort || !byAddress.Final && (byAddress.Allow || stack.AllowsNames())):
		// Plain HTTP goes there even to be denied, so that the client is told the rule.
		return rules.ToProxy, r
	case byAddress.Allow || !isTCP && name != "":
		decision = policy.Decision{Rule: "built in: the name in QUIC cannot be checked, so clients must use TCP"}
	}
	if decision.Allow {
		mark = rules.Direct
	}
	return mark, f.record(name, decision)
}

// rejudge is the decision about an open connection, which cannot be moved to the gateway.
func (e *Enforcer) rejudge(f flow, names []string) audit.Record {
	mark, r := judge(&e.stack, f, names)
	if mark == rules.ToProxy || mark == rules.ToDNS {
		// The name on it has not been read, so only its address can keep it open.
		decision, name := e.stack.DecideAny(f.to.Addr(), f.to.Port(), names)
		if decision.Allow && (mark == rules.ToDNS || !e.stack.Decide(policy.Target{Addr: f.to.Addr(), Port: f.to.Port()}).Allow) {
			decision = policy.Decision{Rule: "built in: the new policy checks the name on this port, which an open connection is past"}
		}
		return f.record(name, decision)
	}
	return r
}

// decide returns the mark for a first packet, and does what must come before the packet goes on.
func (e *Enforcer) decide(packet []byte) uint32 {
	f, plain := parseFlow(packet)
	nodeErr := e.catchUpWithNode()
	names := e.namesOf(f.to.Addr())
	mark, r := judge(&e.stack, f, names)
	refuse := func(rule string) { mark, r = rules.Refuse, f.record("", policy.Decision{Rule: rule}) }
	switch {
	case !plain:
		refuse("built in: no IP options, extension headers or IPv4-mapped addresses")
	case nodeErr != nil:
		refuse("built in: the node's own networks are not known")
	case mark == rules.Direct && e.flows.has(f):
		return mark // The packet was sent again before the first had passed.
	case (mark == rules.Direct || mark == rules.ToProxy) && e.newFlows != nil && !e.newFlows.Allow():
		refuse("limits: new_connections")
	case mark == rules.Direct && !e.flows.add(f, names, r):
		refuse("built in: too many open connections")
	case mark == rules.ToProxy || mark == rules.ToDNS:
		if err := e.needGateway(); err != nil {
			e.fail(err)
			return rules.Refuse
		}
		return mark
	}
	// Each packet of a refused flow asks again.
	if mark == rules.Direct || !e.repeats.seen(fmt.Sprint(f)) {
		e.log.Add(r)
	}
	return mark
}

type closerFunc func() error

func (f closerFunc) Close() error { return f() }

// openQueue opens a queue of the calling thread's namespace, for the headers of its packets.
func openQueue(number uint16, waiting uint32) (*nfqueue.Nfqueue, error) {
	const headers = 64
	queue, err := nfqueue.Open(&nfqueue.Config{
		NfQueue: number, MaxPacketLen: headers, MaxQueueLen: waiting, Copymode: nfqueue.NfQnlCopyPacket, Flags: nfqueue.NfQaCfgFlagGSO,
	})
	if err != nil {
		return nil, fmt.Errorf("open the netfilter queue: %w", err)
	}
	// The kernel drops a packet that does not fit, and its sender repeats it.
	_, _ = queue.Con.SetReadBuffer(4<<20), queue.SetOption(netlink.NoENOBUFS, true)
	return queue, nil
}

// listenForPackets judges the first packets in the calling thread's namespace.
func (e *Enforcer) listenForPackets() (io.Closer, error) {
	const waiting = 4096
	queue, err := openQueue(rules.Queue, waiting)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(context.Background())
	stop := closerFunc(func() error {
		cancel()
		return queue.Close()
	})
	giveVerdict := func(id uint32, packet []byte) {
		if !e.closed.Load() {
			// A packet whose verdict is lost goes nowhere.
			_ = queue.SetVerdictWithOption(id, nfqueue.NfAccept, nfqueue.WithMark(e.decide(packet)))
		}
	}
	err = queue.RegisterWithErrorFunc(ctx, func(a nfqueue.Attribute) int {
		if a.PacketID == nil || a.Payload == nil {
			return 0
		}
		e.mu.Lock()
		defer e.mu.Unlock()
		f, _ := parseFlow(*a.Payload)
		expired, gateway := e.expiredNames(f), e.gateway
		if len(expired) == 0 || gateway == nil {
			giveVerdict(*a.PacketID, *a.Payload)
			return 0
		}
		go func(id uint32, packet []byte) {
			e.recheck(gateway, expired, f.to.Addr())
			e.mu.Lock()
			defer e.mu.Unlock()
			giveVerdict(id, packet)
		}(*a.PacketID, slices.Clone(*a.Payload))
		return 0
	}, func(err error) int {
		if errors.Is(err, unix.ENOENT) { // The kernel has dropped a packet that was waiting.
			return 0
		}
		e.fail(fmt.Errorf("read the netfilter queue: %w", err))
		return 1
	})
	if err != nil {
		return nil, errors.Join(fmt.Errorf("bind the netfilter queue (the host needs nfnetlink_queue): %w", err), stop())
	}
	return stop, nil
}
