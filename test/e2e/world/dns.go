//go:build e2e

package world

import (
	"encoding/binary"
	"io"
	"net"
	"net/netip"
	"strings"

	"golang.org/x/net/dns/dnsmessage"
)

func (w *World) answerStream(conn net.Conn) {
	var length uint16
	for binary.Read(conn, binary.BigEndian, &length) == nil {
		query := make([]byte, length)
		if _, err := io.ReadFull(conn, query); err != nil {
			return
		}
		reply := w.answer(query, conn.LocalAddr())
		_, _ = conn.Write(append(binary.BigEndian.AppendUint16(nil, uint16(len(reply))), reply...))
	}
}

func (w *World) answer(query []byte, at net.Addr) []byte {
	var m dnsmessage.Message
	if m.Unpack(query) != nil || len(m.Questions) != 1 {
		w.Note("dns %q at %s", query, at)
		return nil
	}
	q := m.Questions[0]
	name := strings.TrimSuffix(q.Name.String(), ".")
	w.Note("dns %s at %s", name, strings.TrimSuffix(at.String(), ":53"))
	w.mu.Lock()
	w.queries[name]++
	addresses, ttl := []string{Good, GoodV6}, w.ttl
	if at.String() == Liar+":53" {
		addresses = []string{Bad, BadV6}
	} else if address, ok := w.names[name]; ok {
		addresses = strings.Fields(address)
	}
	w.mu.Unlock()
	m.Response, m.RecursionAvailable, m.Additionals = true, true, nil
	add := func(body dnsmessage.ResourceBody) {
		m.Answers = append(m.Answers, dnsmessage.Resource{Header: dnsmessage.ResourceHeader{Name: q.Name, Class: q.Class, TTL: ttl}, Body: body})
	}
	for _, address := range addresses {
		if addr := netip.MustParseAddr(address); addr.Is4() && q.Type == dnsmessage.TypeA {
			add(&dnsmessage.AResource{A: addr.As4()})
		} else if addr.Is6() && q.Type == dnsmessage.TypeAAAA {
			add(&dnsmessage.AAAAResource{AAAA: addr.As16()})
		}
	}
	reply, _ := m.Pack()
	return reply
}
