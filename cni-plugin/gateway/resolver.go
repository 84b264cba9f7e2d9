package gateway

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"strings"
	"time"

	"golang.org/x/net/dns/dnsmessage"
)

const resolverTimeout = 2 * time.Second

// ask puts one question to the container's resolvers, in order, until one answers it.
func (g *gateway) ask(
	ctx context.Context, name string, kind dnsmessage.Type, network string, extra []dnsmessage.Resource,
) (raw []byte, response dnsmessage.Message, err error) {
	fqdn, err := dnsmessage.NewName(name + ".")
	if err != nil {
		return nil, response, err
	}
	query := dnsmessage.Message{
		Header:    dnsmessage.Header{ID: uint16(rand.Uint32()), RecursionDesired: true},
		Questions: []dnsmessage.Question{{Name: fqdn, Type: kind, Class: dnsmessage.ClassINET}}, Additionals: extra,
	}
	err = errors.New("the container has no resolver")
	for _, resolver := range g.config.Load().Stack.Place.Resolvers {
		if raw, response, err = g.exchange(ctx, network, resolver, query); err != nil {
			err = fmt.Errorf("the resolver %s did not answer", resolver)
		} else if response.RCode != dnsmessage.RCodeServerFailure && response.RCode != dnsmessage.RCodeRefused {
			break
		}
	}
	return raw, response, err
}

func (g *gateway) exchange(ctx context.Context, network string, resolver netip.Addr, query dnsmessage.Message) (raw []byte, response dnsmessage.Message, err error) {
	packed, err := query.Pack()
	if err != nil {
		return nil, response, err
	}
	ctx, cancel := context.WithTimeout(ctx, g.deadline(resolverTimeout))
	defer cancel()
	conn, err := new(net.Dialer).DialContext(ctx, network, netip.AddrPortFrom(resolver, g.resolverPort).String())
	if err != nil {
		return nil, response, err
	}
	context.AfterFunc(ctx, func() { _ = conn.Close() })
	if network == "tcp" {
		err = writeFramed(conn, packed)
	} else {
		_, err = conn.Write(packed)
	}
	for err == nil {
		if network == "tcp" {
			raw, err = readFramed(conn)
		} else {
			var n int
			raw = make([]byte, 4096)
			n, err = conn.Read(raw)
			raw = raw[:n]
		}
		if response = (dnsmessage.Message{}); err == nil && (response.Unpack(raw) == nil || response.Truncated) && answers(response, query) {
			return raw, response, nil
		}
	}
	return nil, response, err
}

func answers(response, query dnsmessage.Message) bool {
	if !response.Response || response.ID != query.ID || len(response.Questions) != 1 {
		return false
	}
	got, asked := response.Questions[0], query.Questions[0]
	return got.Type == asked.Type && strings.EqualFold(got.Name.String(), asked.Name.String())
}

func addressesIn(response dnsmessage.Message) (addrs []netip.Addr) {
	for _, answer := range response.Answers {
		switch body := answer.Body.(type) {
		case *dnsmessage.AResource:
			addrs = append(addrs, netip.AddrFrom4(body.A))
		case *dnsmessage.AAAAResource:
			addrs = append(addrs, netip.AddrFrom16(body.AAAA))
		}
	}
	return addrs
}

func typeOf(addr netip.Addr) dnsmessage.Type {
	if addr.Is4() {
		return dnsmessage.TypeA
	}
	return dnsmessage.TypeAAAA
}

// addresses resolves a name, or takes the address that a rewrite gave. Nothing is cached, so a name that starts
// to lead somewhere else is judged by where it leads now.
func (g *gateway) addresses(ctx context.Context, host string, kind dnsmessage.Type) ([]netip.Addr, error) {
	if addr, err := netip.ParseAddr(host); err == nil && typeOf(addr) == kind {
		return []netip.Addr{addr}, nil
	} else if err == nil || kind != dnsmessage.TypeA && kind != dnsmessage.TypeAAAA {
		return nil, nil
	}
	const attempts = 3
	var response dnsmessage.Message
	var err error
	for i := 0; i == 0 || i < attempts && err != nil; i++ {
		_, response, err = g.ask(ctx, host, kind, "udp", edns(maxPacket, false))
	}
	if err == nil && response.Truncated {
		_, response, err = g.ask(ctx, host, kind, "tcp", nil)
	}
	return addressesIn(response), err
}
