package gateway

import (
	"context"
	"encoding/binary"
	"io"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"

	"golang.org/x/net/dns/dnsmessage"

	"github.com/agentvm/agentvm/internal/audit"
	"github.com/agentvm/agentvm/internal/policy"
)

const (
	// maxLookups bounds the lookups that are in progress over UDP, and the connections for lookups over TCP.
	maxLookups = 256
	// burstWait is how long a burst of lookups may wait for free slots. After that the surplus is refused.
	burstWait = time.Second
	// maxPacket is the largest answer that fits any path without fragments.
	maxPacket  = 1232
	headerSize = 12
	rewriteTTL = 30

	ruleBadName        = "built in: not a valid host name"
	ruleTooManyLookups = "built in: too many lookups at once"
)

// slots is a semaphore for the lookups in progress. Only one goroutine may call take.
type slots struct {
	taken chan struct{}
	// giveUp is when take stops waiting. It is zero while there are free slots.
	giveUp time.Time
}

// take waits for a slot. Once the slots have been full on every arrival for the length of timeout, it fails without waiting.
func (s *slots) take(timeout time.Duration) bool {
	select {
	case s.taken <- struct{}{}:
		s.giveUp = time.Time{}
		return true
	default:
	}
	if s.giveUp.IsZero() {
		s.giveUp = time.Now().Add(timeout)
	}
	select {
	case s.taken <- struct{}{}:
		return true
	case <-time.After(time.Until(s.giveUp)):
		return false
	}
}

type packetConn interface {
	ReadFromUDPAddrPort([]byte) (int, netip.AddrPort, error)
	WriteToUDPAddrPort([]byte, netip.AddrPort) (int, error)
}

func (g *gateway) serveDNSPackets(conn packetConn) {
	lookups := slots{taken: make(chan struct{}, maxLookups)}
	serve := func(query []byte, peer netip.AddrPort, overloaded bool) {
		if reply := g.answer(query, "udp", overloaded); reply != nil {
			_, _ = conn.WriteToUDPAddrPort(reply, peer) // The guest asks again.
		}
	}
	for buf := make([]byte, maxPacket); ; {
		n, peer, err := conn.ReadFromUDPAddrPort(buf)
		switch query := slices.Clone(buf[:max(n, 0)]); {
		case err != nil:
			return
		case !g.isGuest(peer):
		case lookups.take(g.deadline(burstWait)):
			go func() {
				serve(query, peer, false)
				<-lookups.taken
			}()
		default:
			serve(query, peer, true)
		}
	}
}

// serveDNSStream answers queries over TCP. It closes an idle connection, as resolvers do.
func (g *gateway) serveDNSStream(conn *net.TCPConn) {
	extendDeadline := func() bool { return conn.SetDeadline(time.Now().Add(g.deadline(10*time.Second))) == nil }
	for extendDeadline() {
		query, err := readFramed(conn)
		if err != nil {
			return
		}
		if reply := g.answer(query, "tcp", false); reply == nil || !extendDeadline() || writeFramed(conn, reply) != nil {
			return
		}
	}
}

func readFramed(r io.Reader) ([]byte, error) {
	var length [2]byte
	if _, err := io.ReadFull(r, length[:]); err != nil {
		return nil, err
	}
	message := make([]byte, binary.BigEndian.Uint16(length[:]))
	_, err := io.ReadFull(r, message)
	return message, err
}

func writeFramed(w io.Writer, message []byte) error {
	_, err := w.Write(append(binary.BigEndian.AppendUint16(nil, uint16(len(message))), message...))
	return err
}

// answer returns the reply to a query, or nil. It builds a new query from the name and type, so that no other byte of the guest's
// query can carry data out. If overloaded is set, it refuses the query.
func (g *gateway) answer(packet []byte, network string, overloaded bool) (result []byte) {
	var query dnsmessage.Message
	err := query.Unpack(packet)
	if len(packet) < headerSize || query.Response {
		return nil
	}
	reply := func(code dnsmessage.RCode, answers ...dnsmessage.Resource) []byte {
		packed, _ := (&dnsmessage.Message{ // A question that cannot be packed again gets no reply.
			Header:    dnsmessage.Header{ID: query.ID, Response: true, RecursionDesired: query.RecursionDesired, RecursionAvailable: true, RCode: code},
			Questions: query.Questions, Answers: answers,
		}).Pack()
		return packed
	}
	record := audit.Record{Event: audit.Lookup, Verdict: audit.Deny, Protocol: network}
	refuse := func(code dnsmessage.RCode, target, rule string) []byte {
		record.Target, record.Rule = target, rule
		g.report(record)
		return reply(code)
	}
	if err != nil || query.OpCode != 0 || len(query.Questions) != 1 || query.Questions[0].Class != dnsmessage.ClassINET {
		query.Questions = nil
		return refuse(dnsmessage.RCodeFormatError, string(packet[headerSize:min(len(packet), 80)]), "built in: not a plain DNS query")
	}
	asked := query.Questions[0]
	record.Detail = strings.TrimPrefix(asked.Type.String(), "Type")
	name, ok := policy.CleanName(asked.Name.String())
	if !ok {
		return refuse(dnsmessage.RCodeRefused, asked.Name.String(), ruleBadName)
	}
	c := g.config.Load()
	stack := &c.Stack
	decision := stack.Lookup(name)
	if decision.Allow && overloaded {
		return refuse(dnsmessage.RCodeServerFailure, name, ruleTooManyLookups)
	}
	record.Target, record.Verdict, record.Rule = name, decision.Verdict(), decision.Rule
	// The report comes before the reply, because it is what lets the guest connect to the answers.
	defer func() {
		g.reporting.RLock()
		defer g.reporting.RUnlock()
		if !g.config.Load().trusts(name, c.sourceOf(name)) {
			record.Answers, result = nil, reply(dnsmessage.RCodeServerFailure)
			record.Detail += ", the policy changed during the lookup"
		}
		g.noteAnswers(record.Answers)
		g.report(record)
	}()

	switch target := stack.Rewrite(name); {
	case !decision.Allow:
		// Unlike REFUSED, this makes a resolver go on to the next name in its search list.
		return reply(dnsmessage.RCodeNameError)
	case asked.Type == dnsmessage.TypeHTTPS && stack.FiltersLookups():
		// These records would make the client hide the name in TLS.
		return reply(dnsmessage.RCodeSuccess)
	case target != name:
		record.Detail += ", rewritten to " + target
		if record.Answers, err = g.addresses(context.Background(), c, target, asked.Type); err != nil {
			return reply(dnsmessage.RCodeServerFailure)
		}
		return reply(dnsmessage.RCodeSuccess, addressRecords(asked.Name, record.Answers)...)
	}
	response, err := g.resolve(context.Background(), c, questionOf(query, name, network))
	if err != nil {
		record.Detail += ", " + err.Error()
		return reply(dnsmessage.RCodeServerFailure)
	}
	record.Answers = response.addresses
	raw := response.aged()
	// Restore the guest's query ID, and the letter case of its question.
	binary.BigEndian.PutUint16(raw, query.ID)
	if own := reply(0); len(own) <= len(raw) && strings.EqualFold(string(own[headerSize:]), string(raw[headerSize:len(own)])) {
		copy(raw[headerSize:], own[headerSize:])
	}
	return raw
}

func (g *gateway) noteAnswers(addrs []netip.Addr) {
	const kept = 8 << 10
	g.mu.Lock()
	defer g.mu.Unlock()
	if len(g.answered) > kept {
		clear(g.answered)
	}
	for _, addr := range addrs {
		g.answered[addr] = true
	}
}

func (g *gateway) wasAnswered(addr netip.Addr) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.answered[addr]
}

// questionOf reduces a query to a question. Of the EDNS record it keeps only the size and the DNSSEC flag.
func questionOf(query dnsmessage.Message, name, network string) question {
	q := question{name: name, kind: query.Questions[0].Type, network: network}
	for _, extra := range query.Additionals {
		if extra.Header.Type == dnsmessage.TypeOPT {
			q.size, q.dnssec = maxPacket, extra.Header.DNSSECAllowed()
			if extra.Header.Class < maxPacket {
				q.size = 512
			}
			break
		}
	}
	return q
}

func addressRecords(name dnsmessage.Name, addrs []netip.Addr) (records []dnsmessage.Resource) {
	const fitInAnyAnswer = 8
	for _, addr := range addrs[:min(len(addrs), fitInAnyAnswer)] {
		r := dnsmessage.Resource{Header: dnsmessage.ResourceHeader{Name: name, Class: dnsmessage.ClassINET, TTL: rewriteTTL}}
		r.Body = &dnsmessage.AAAAResource{AAAA: addr.As16()}
		if addr.Is4() {
			r.Body = &dnsmessage.AResource{A: addr.As4()}
		}
		records = append(records, r)
	}
	return records
}
