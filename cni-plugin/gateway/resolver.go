package gateway

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"

	"golang.org/x/net/dns/dnsmessage"

	"github.com/agentvm/agentvm/internal/policy"
)

const (
	// retryInterval is how long to wait for a resolver before also asking the next, or retrying.
	retryInterval = 2 * time.Second
	// lookupTimeout matches the C library's two attempts of five seconds.
	lookupTimeout = 10 * time.Second
	// connectWindow is how long past its TTL an answer still serves for the guest's connection.
	connectWindow = 30 * time.Second
	// maxQueries bounds the queries to resolvers, which continue after their callers have given up.
	maxQueries = 2*maxLookups + maxDials
)

// dockerResolver is Docker's embedded DNS server, in the container's network namespace.
var dockerResolver = netip.AddrFrom4([4]byte{127, 0, 0, 11})

// resolve answers from the cache, or else asks the resolvers. Equal questions share one query.
func (g *gateway) resolve(ctx context.Context, c *config, q question) (*response, error) {
	outcome := c.cache.queries.DoChan(fmt.Sprint(q), func() (any, error) {
		if r := c.cache.get(q); r != nil && r.age() < r.lifetime {
			return r, nil
		}
		r, err := g.ask(c, q)
		if err != nil {
			return nil, err
		}
		if g.config.Load().cache != c.cache {
			return nil, errors.New("the container's resolvers have changed")
		}
		if c.mayBeAboutAContainer(r) {
			r.lifetime = 0
		}
		if r.lifetime > 0 {
			c.cache.put(q, r)
		}
		if !r.truncated && (q.kind == dnsmessage.TypeA || q.kind == dnsmessage.TypeAAAA) {
			c.cache.put(question{name: q.name, kind: q.kind}, r)
		}
		return r, nil
	})
	select {
	case result := <-outcome:
		r, _ := result.Val.(*response)
		return r, result.Err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// mayBeAboutAContainer finds the answers that must not be cached. Docker gives a container's name a TTL of ten minutes,
// and changes the answer whenever that container starts or stops.
func (c *config) mayBeAboutAContainer(r *response) bool {
	isNeighbour := func(addr netip.Addr) bool {
		return slices.ContainsFunc(c.Stack.Place.Near, func(p netip.Prefix) bool { return p.Contains(addr) })
	}
	return slices.Contains(c.Stack.Place.Resolvers, dockerResolver) && (len(r.addresses) == 0 || slices.ContainsFunc(r.addresses, isNeighbour))
}

// ask sends a question to the container's resolvers in order, until one answers. A late answer from an earlier resolver counts.
func (g *gateway) ask(c *config, q question) (*response, error) {
	defer g.queries.Add(-1)
	if g.queries.Add(1) > maxQueries {
		return nil, errors.New("too many lookups are in progress")
	}
	fqdn, err := dnsmessage.NewName(q.name + ".")
	if err != nil {
		return nil, err
	}
	query := dnsmessage.Message{
		Header:    dnsmessage.Header{ID: uint16(rand.Uint32()), RecursionDesired: true},
		Questions: []dnsmessage.Question{{Name: fqdn, Type: q.kind, Class: dnsmessage.ClassINET}}, Additionals: q.options(),
	}
	packed, err := query.Pack()
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(context.Background(), g.deadline(lookupTimeout))
	defer cancel()
	var last *response
	responses, queue := make(chan *response), slices.Clone(c.Stack.Place.Resolvers)
	for pending := 0; (pending > 0 || len(queue) > 0) && ctx.Err() == nil; {
		var retry <-chan time.Time
		var resolver netip.Addr
		if len(queue) > 0 {
			resolver, queue, pending, retry = queue[0], queue[1:], pending+1, time.After(g.deadline(retryInterval))
			go func() {
				r := g.exchange(ctx, q.network, resolver, query, packed)
				select {
				case responses <- r:
				case <-ctx.Done():
				}
			}()
		}
		select {
		case r := <-responses:
			if r != nil && r.code != dnsmessage.RCodeServerFailure && r.code != dnsmessage.RCodeRefused {
				return r, nil
			}
			pending, last = pending-1, cmp.Or(r, last)
		case <-retry:
			queue = append(queue, resolver)
		case <-ctx.Done():
		}
	}
	switch {
	case last != nil:
		return last, nil
	case len(c.Stack.Place.Resolvers) == 0:
		return nil, errors.New("the container has no resolver")
	}
	return nil, fmt.Errorf("no answer from the resolvers %s", c.Stack.Place.Resolvers)
}

// options returns the EDNS record of a question, if it has one.
func (q question) options() []dnsmessage.Resource {
	if q.size == 0 {
		return nil
	}
	option := dnsmessage.Resource{Body: &dnsmessage.OPTResource{}}
	_ = option.Header.SetEDNS0(q.size, dnsmessage.RCodeSuccess, q.dnssec) // It never fails.
	return []dnsmessage.Resource{option}
}

// exchange returns nil if the resolver cannot be reached, or has not answered when ctx ends.
func (g *gateway) exchange(ctx context.Context, network string, resolver netip.Addr, query dnsmessage.Message, packed []byte) *response {
	conn, err := g.connectResolver(ctx, network, resolver)
	if err != nil {
		return nil
	}
	context.AfterFunc(ctx, func() { _ = conn.Close() })
	if network == "tcp" {
		err = writeFramed(conn, packed)
	} else {
		_, err = conn.Write(packed)
	}
	for err == nil {
		var raw []byte
		if network == "tcp" {
			raw, err = readFramed(conn)
		} else {
			var n int
			raw = make([]byte, 4096)
			n, err = conn.Read(raw)
			raw = slices.Clone(raw[:n])
		}
		var m dnsmessage.Message
		if err == nil && (m.Unpack(raw) == nil || m.Truncated) && answers(m, query) {
			return newResponse(raw, m)
		}
	}
	return nil
}

func dialResolver(ctx context.Context, network string, resolver netip.Addr) (net.Conn, error) {
	return new(net.Dialer).DialContext(ctx, network, netip.AddrPortFrom(resolver, policy.DNSPort).String())
}

func answers(m, query dnsmessage.Message) bool {
	if !m.Response || m.ID != query.ID || len(m.Questions) != 1 {
		return false
	}
	got, asked := m.Questions[0], query.Questions[0]
	return got.Type == asked.Type && strings.EqualFold(got.Name.String(), asked.Name.String())
}

func addressesIn(m dnsmessage.Message) (addrs []netip.Addr) {
	for _, answer := range m.Answers {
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

// justAnswered returns the latest answer for a name, if the guest may just have taken addr from it. This spares the guest a
// second wait for the resolver when it connects.
func (c *config) justAnswered(name string, addr netip.Addr) []netip.Addr {
	r := c.cache.get(question{name: name, kind: typeOf(addr)})
	if r == nil || r.age() > r.lifetime+connectWindow*time.Duration(c.DeadlineFactor) || !slices.Contains(r.addresses, addr) {
		return nil
	}
	return slices.Clone(r.addresses)
}

// addresses resolves host, which is a name or the literal address from a rewrite.
func (g *gateway) addresses(ctx context.Context, c *config, host string, kind dnsmessage.Type) ([]netip.Addr, error) {
	if addr, err := netip.ParseAddr(host); err == nil && typeOf(addr) == kind {
		return []netip.Addr{addr}, nil
	} else if err == nil || kind != dnsmessage.TypeA && kind != dnsmessage.TypeAAAA {
		return nil, nil
	}
	if r := c.cache.get(question{name: host, kind: kind}); r != nil && r.age() < r.lifetime {
		return slices.Clone(r.addresses), nil
	}
	r, err := g.resolve(ctx, c, question{name: host, kind: kind, network: "udp", size: maxPacket})
	if err == nil && r.truncated {
		r, err = g.resolve(ctx, c, question{name: host, kind: kind, network: "tcp"})
	}
	if err != nil {
		return nil, err
	}
	return slices.Clone(r.addresses), nil
}

// recheck tells the enforcer whether a name still resolves to an address.
func (g *gateway) recheck(t policy.Target) (bool, error) {
	c := g.config.Load()
	addrs, err := g.addresses(context.Background(), c, c.Stack.Rewrite(t.Name), typeOf(t.Addr))
	return slices.Contains(addrs, t.Addr), err
}
