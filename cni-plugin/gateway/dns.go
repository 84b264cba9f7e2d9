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
	maxLookups = 256
	// maxPacket is the largest answer that fits any path without fragments.
	maxPacket  = 1232
	headerSize = 12
	rewriteTTL = 30

	ruleBadName = "built in: not a valid host name"
)

func (g *gateway) serveDNSPackets(conn *net.UDPConn) {
	slots := make(chan struct{}, maxLookups)
	for buf := make([]byte, maxPacket); ; {
		n, peer, err := conn.ReadFromUDPAddrPort(buf)
		if err != nil {
			return
		}
		if !g.isGuest(peer) {
			continue
		}
		slots <- struct{}{}
		go func(query []byte) {
			if reply := g.answer(query, "udp"); reply != nil {
				_, _ = conn.WriteToUDPAddrPort(reply, peer) // The guest asks again.
			}
			<-slots
		}(slices.Clone(buf[:n]))
	}
}

func (g *gateway) serveDNSStream(conn *net.TCPConn) {
	for conn.SetDeadline(time.Now().Add(g.deadline(10*time.Second))) == nil {
		query, err := readFramed(conn)
		if err != nil {
			return
		}
		if reply := g.answer(query, "tcp"); reply == nil || writeFramed(conn, reply) != nil {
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

// answer returns the reply to a query, or nil. No byte of the query is passed on: a new one is made from its name
// and type, so that nothing else in it can carry data out.
func (g *gateway) answer(packet []byte, network string) []byte {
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
	if err != nil || query.OpCode != 0 || len(query.Questions) != 1 || query.Questions[0].Class != dnsmessage.ClassINET {
		record.Target, record.Rule, query.Questions = string(packet[headerSize:min(len(packet), 80)]), "built in: not a plain DNS query", nil
		g.report(record)
		return reply(dnsmessage.RCodeFormatError)
	}
	question := query.Questions[0]
	record.Detail = strings.TrimPrefix(question.Type.String(), "Type")
	name, ok := policy.CleanName(question.Name.String())
	if !ok {
		record.Target, record.Rule = question.Name.String(), ruleBadName
		g.report(record)
		return reply(dnsmessage.RCodeRefused)
	}
	stack := &g.config.Load().Stack
	decision := stack.Lookup(name)
	record.Target, record.Verdict, record.Rule = name, decision.Verdict(), decision.Rule
	// The report comes before the reply, because it is what lets the guest connect to the answers.
	defer func() {
		g.noteAnswers(record.Answers)
		g.report(record)
	}()

	switch target := stack.Rewrite(name); {
	case !decision.Allow:
		// Unlike REFUSED, this makes a resolver go on to the next name in its search list.
		return reply(dnsmessage.RCodeNameError)
	case question.Type == dnsmessage.TypeHTTPS && stack.FiltersLookups():
		// These records would make the client hide the name in TLS.
		return reply(dnsmessage.RCodeSuccess)
	case target != name:
		record.Detail += ", rewritten to " + target
		if record.Answers, err = g.addresses(context.Background(), target, question.Type); err != nil {
			return reply(dnsmessage.RCodeServerFailure)
		}
		return reply(dnsmessage.RCodeSuccess, addressRecords(question.Name, record.Answers)...)
	}
	raw, response, err := g.ask(context.Background(), name, question.Type, network, options(query))
	if err != nil {
		record.Detail += ", " + err.Error()
		return reply(dnsmessage.RCodeServerFailure)
	}
	record.Answers = addressesIn(response)
	// The guest's ID, and its name in its own case.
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

// options returns the EDNS record to send for a query, which keeps only its size and its wish for DNSSEC.
func options(query dnsmessage.Message) []dnsmessage.Resource {
	for _, extra := range query.Additionals {
		if extra.Header.Type == dnsmessage.TypeOPT {
			size := maxPacket
			if extra.Header.Class < maxPacket {
				size = 512
			}
			return edns(size, extra.Header.DNSSECAllowed())
		}
	}
	return nil
}

func edns(size int, dnssec bool) []dnsmessage.Resource {
	option := dnsmessage.Resource{Body: &dnsmessage.OPTResource{}}
	_ = option.Header.SetEDNS0(size, dnsmessage.RCodeSuccess, dnssec) // It never fails.
	return []dnsmessage.Resource{option}
}

func addressRecords(name dnsmessage.Name, addrs []netip.Addr) (records []dnsmessage.Resource) {
	const fitInAnyAnswer = 8
	for _, addr := range addrs[:min(len(addrs), fitInAnyAnswer)] {
		r := dnsmessage.Resource{Header: dnsmessage.ResourceHeader{Name: name, Class: dnsmessage.ClassINET, TTL: rewriteTTL}}
		if r.Body = (&dnsmessage.AAAAResource{AAAA: addr.As16()}); addr.Is4() {
			r.Body = &dnsmessage.AResource{A: addr.As4()}
		}
		records = append(records, r)
	}
	return records
}
