package enforcer

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strconv"

	nfqueue "github.com/florianl/go-nfqueue/v2"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/cni-plugin/rules"
	"github.com/agentvm/agentvm/internal/audit"
	"github.com/agentvm/agentvm/internal/policy"
)

// flow identifies a connection by its first packet. Only TCP and UDP have ports.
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
		ok = ok && len(rest) >= 4
		if ok {
			fromPort, toPort = binary.BigEndian.Uint16(rest), binary.BigEndian.Uint16(rest[2:])
		}
	}
	f.from, f.to = netip.AddrPortFrom(from, fromPort), netip.AddrPortFrom(to, toPort)
	return f, ok
}

func (f flow) hasPorts() bool {
	return f.protocol == unix.IPPROTO_TCP || f.protocol == unix.IPPROTO_UDP
}

var protocolNames = map[uint8]string{unix.IPPROTO_TCP: "tcp", unix.IPPROTO_UDP: "udp", unix.IPPROTO_ICMP: "icmp", unix.IPPROTO_ICMPV6: "icmp"}

func (f flow) record(name string, d policy.Decision) audit.Record {
	target := policy.Target{Name: name, Addr: f.to.Addr(), Port: f.to.Port()}
	if !f.hasPorts() {
		target.Name = ""
	}
	protocol := cmp.Or(protocolNames[f.protocol], "ip-"+strconv.Itoa(int(f.protocol)))
	return audit.Record{Event: audit.Connect, Target: target.String(), Address: f.to.Addr(), Protocol: protocol, Verdict: d.Verdict(), Rule: d.Rule}
}

// judge returns the mark that routes a new connection. names are the names that resolved to its address. The record is empty if
// the connection goes to the gateway, which decides and records for itself.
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
		// The guest may query another resolver directly, if the policy has no lookups to filter.
		if !byAddress.Allow || stack.FiltersLookups() || slices.Contains(stack.Place.Resolvers, addr) {
			return rules.ToDNS, r
		}
	case !stack.IsWebPort(port):
		decision, name = stack.DecideAny(addr, port, names)
	case byAddress.Allow && !stack.Inspects():
	case isTCP && (port == policy.HTTPPort || !byAddress.Final && (byAddress.Allow || stack.AllowsNames())):
		// Plain HTTP goes to the gateway even to be denied, so that the client is told the rule.
		return rules.ToProxy, r
	case byAddress.Allow || !isTCP && name != "":
		decision = policy.Decision{Rule: "built in: the name in QUIC cannot be checked, so clients must use TCP"}
	}
	if decision.Allow {
		mark = rules.Direct
	}
	return mark, f.record(name, decision)
}

// rejudge decides about an open connection after a change. Such a connection can no longer be moved to the gateway.
func (e *Enforcer) rejudge(f flow, names []string) audit.Record {
	mark, r := judge(&e.stack, f, names)
	if mark == rules.ToProxy || mark == rules.ToDNS {
		// Nobody has read the connection's SNI or Host, so only its address can keep it open.
		decision, name := e.stack.DecideAny(f.to.Addr(), f.to.Port(), names)
		if decision.Allow && (mark == rules.ToDNS || !e.stack.Decide(policy.Target{Addr: f.to.Addr(), Port: f.to.Port()}).Allow) {
			decision = policy.Decision{Rule: "built in: the new policy checks the name on this port, which an open connection is past"}
		}
		return f.record(name, decision)
	}
	return r
}

// decide returns the mark for a first packet, after applying the limits and recording the flow or starting the gateway.
func (e *Enforcer) decide(packet []byte) uint32 {
	f, plain := parseFlow(packet)
	nodeErr := e.applyNodeChanges()
	names := e.namesOf(f.to.Addr())
	mark, r := judge(&e.stack, f, names)
	refuse := func(rule string) { mark, r = rules.Refuse, f.record("", policy.Decision{Rule: rule}) }
	switch {
	case !plain:
		refuse("built in: no IP options, extension headers or IPv4-mapped addresses")
	case nodeErr != nil:
		refuse("built in: the node's own networks are not known")
	case mark == rules.Direct && e.flows.justOpened(f):
		return mark // This is a retransmission that was queued before the first packet had passed.
	case (mark == rules.Direct || mark == rules.ToProxy) && e.newFlows != nil && !e.newFlows.Allow():
		refuse("limits: new_connections")
	case mark == rules.Direct && !e.flows.add(f, names, r):
		refuse("built in: too many open connections")
	case mark == rules.ToProxy || mark == rules.ToDNS:
		if err := e.ensureGateway(); err != nil {
			e.fail(err)
			return rules.Refuse
		}
		return mark
	}
	// Every packet of a refused flow comes here, so repeats are not logged.
	if mark == rules.Direct || !e.repeats.seen(fmt.Sprint(f)) {
		e.log.Add(r)
	}
	return mark
}

// judgePacket is called for each first packet in the queue. If only an expired name would allow the packet, the verdict
// waits until that name has been looked up again.
func (e *Enforcer) judgePacket(q *queue, a nfqueue.Attribute) {
	id, packet := *a.PacketID, slices.Clone(*a.Payload)
	giveVerdict := func() {
		if !e.closed.Load() {
			// A packet whose verdict is lost stays blocked.
			_ = q.SetVerdictWithOption(id, nfqueue.NfAccept, nfqueue.WithMark(e.decide(packet)))
		}
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	f, _ := parseFlow(packet)
	expired, gateway := e.expiredNames(f), e.gateway
	if len(expired) == 0 || gateway == nil {
		giveVerdict()
		return
	}
	go func() {
		e.recheck(gateway, expired, f.to.Addr())
		e.mu.Lock()
		defer e.mu.Unlock()
		giveVerdict()
	}()
}

func (e *Enforcer) queueFailed(err error) (stop int) {
	if errors.Is(err, unix.ENOENT) { // The kernel has dropped a packet that was waiting.
		return 0
	}
	e.fail(fmt.Errorf("read the netfilter queue: %w", err))
	return 1
}
