package gateway

import (
	"context"
	"crypto/x509"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/net/dns/dnsmessage"

	"github.com/agentvm/agentvm/internal/policy"
)

var usualResolver, deadResolver = netip.MustParseAddr("198.51.100.53"), netip.MustParseAddr("198.51.100.54")

// fakeDNS is a gateway whose resolvers give every name the server's address, except that missing.test does not exist.
type fakeDNS struct {
	*fakeGateway
	ttl     uint32
	delay   time.Duration
	queries atomic.Int64
}

func newFakeDNS(t *testing.T, ttl uint32, resolvers ...netip.Addr) *fakeDNS {
	d := &fakeDNS{fakeGateway: newFakeGateway(x509.NewCertPool(), policy.Place{Resolvers: resolvers}), ttl: ttl}
	t.Cleanup(func() { time.Sleep(time.Hour) }) // The slow resolvers finish.
	d.connectResolver = func(_ context.Context, _ string, resolver netip.Addr) (net.Conn, error) {
		near, far := net.Pipe()
		go func() {
			buf := make([]byte, maxPacket)
			if n, _ := far.Read(buf); resolver != deadResolver {
				d.queries.Add(1)
				time.Sleep(d.delay)
				_, _ = far.Write(d.respond(buf[:n]))
			}
		}()
		return near, nil
	}
	return d
}

func (d *fakeDNS) respond(query []byte) []byte {
	var m dnsmessage.Message
	_ = m.Unpack(query)
	name := m.Questions[0].Name
	header := dnsmessage.ResourceHeader{Name: name, Class: dnsmessage.ClassINET, TTL: d.ttl}
	if m.Response = true; name.String() == "missing.test." {
		m.RCode, m.Authorities = dnsmessage.RCodeNameError, []dnsmessage.Resource{{Header: header, Body: &dnsmessage.SOAResource{NS: name, MBox: name, MinTTL: d.ttl}}}
	} else {
		m.Answers = []dnsmessage.Resource{{Header: header, Body: &dnsmessage.AResource{A: serverAddress.As4()}}}
	}
	return must(m.Pack())
}

func queryFor(name string) []byte {
	return must((&dnsmessage.Message{Questions: []dnsmessage.Question{{Name: dnsmessage.MustNewName(name + "."), Type: dnsmessage.TypeA, Class: dnsmessage.ClassINET}}}).Pack())
}

func describeReply(raw []byte) string {
	var m dnsmessage.Message
	if err := m.Unpack(raw); err != nil || len(m.Answers) == 0 {
		return strings.TrimPrefix(m.RCode.String(), "RCode")
	}
	return fmt.Sprint(m.Questions[0].Name, " ", addressesIn(m), " ", m.Answers[0].Header.TTL)
}

func (d *fakeDNS) lookUp(name string) string {
	return describeReply(d.answer(queryFor(name), "udp", false))
}

// routeOf returns where the gateway would connect for a guest that has connected to an address.
func (d *fakeDNS) routeOf(name string, given netip.Addr) string {
	s := &session{gateway: d.gateway, destination: netip.AddrPortFrom(given, 443)}
	addrs, err := s.route(context.Background(), d.config.Load(), name)
	if err != nil {
		return err.Error()
	}
	return fmt.Sprint(addrs)
}

func TestAnswerIsCachedForItsTTL(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := newFakeDNS(t, 300, usualResolver)
		expect(t, "the first answer", d.lookUp("a.test"), "a.test. [198.51.100.10] 300")
		time.Sleep(299 * time.Second)
		expect(t, "the cached answer", d.lookUp("A.Test"), "A.Test. [198.51.100.10] 1")
		expect(t, "the route", d.routeOf("a.test", guestAddress), "[198.51.100.10]")
		expect(t, "the number of queries", d.queries.Load(), int64(1))
		expect(t, "the number of records", len(d.records), 2)
		time.Sleep(time.Second)
		expect(t, "the renewed answer", d.lookUp("a.test"), "a.test. [198.51.100.10] 300")
		expect(t, "the number of queries", d.queries.Load(), int64(2))
	})
}

func TestHowLongAnAnswerIsCached(t *testing.T) {
	for _, c := range []struct {
		what, name string
		ttl        uint32
		resolver   netip.Addr
		near       string
		want       time.Duration
	}{
		{"a TTL of zero", "a.test", 0, usualResolver, "10.0.0.0/8", 0},
		{"a TTL of a week", "a.test", 7 * 86400, usualResolver, "10.0.0.0/8", maxTTL},
		{"a TTL with the top bit", "a.test", 1 << 31, usualResolver, "10.0.0.0/8", 0},
		{"a missing name", "missing.test", 3600, usualResolver, "10.0.0.0/8", maxNegativeTTL},
		{"an outside name under Docker", "a.test", 600, dockerResolver, "10.0.0.0/8", 600 * time.Second},
		{"a container under Docker", "a.test", 600, dockerResolver, "198.51.100.0/24", 0},
		{"a missing name under Docker", "missing.test", 600, dockerResolver, "10.0.0.0/8", 0},
	} {
		synctest.Test(t, func(t *testing.T) {
			d := newFakeDNS(t, c.ttl, c.resolver)
			d.config.Load().Stack.Place.Near = []netip.Prefix{netip.MustParsePrefix(c.near)}
			d.lookUp(c.name)
			expect(t, "the lifetime of "+c.what, took(func() {
				for d.lookUp(c.name); d.queries.Load() == 1; d.lookUp(c.name) {
					time.Sleep(time.Second)
				}
			}), c.want)
		})
	}
}

func TestSlowResolverIsWaitedForOnce(t *testing.T) {
	for _, delay := range []time.Duration{time.Second, 7 * time.Second} {
		synctest.Test(t, func(t *testing.T) {
			d := newFakeDNS(t, 0, usualResolver)
			d.delay = delay
			expect(t, "the time of the lookup and the connection", took(func() {
				expect(t, "the answer", d.lookUp("a.test"), "a.test. [198.51.100.10] 0")
				expect(t, "the route", d.routeOf("a.test", serverAddress), "[198.51.100.10]")
			}), delay)
			time.Sleep(connectWindow + time.Second)
			expect(t, "the time of a later connection", took(func() { d.routeOf("a.test", serverAddress) }), delay)
		})
	}
}

func TestEqualLookupsShareAQueryAndOutliveADeadResolver(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := newFakeDNS(t, 0, deadResolver, usualResolver)
		var all sync.WaitGroup
		for range 50 {
			all.Go(func() { expect(t, "the answer", d.lookUp("a.test"), "a.test. [198.51.100.10] 0") })
		}
		expect(t, "their time", took(all.Wait), retryInterval)
		expect(t, "the number of queries", d.queries.Load(), int64(1))
	})
}

func TestCacheIsBoundedAndEndsWithItsResolvers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := newFakeDNS(t, 300, usualResolver)
		for i := range cacheSize / entryOverhead {
			d.lookUp(fmt.Sprint(i, ".test"))
		}
		d.lookUp("a.test")
		c, size := d.config.Load(), 0
		for _, r := range c.cache.responses {
			size += r.cost()
		}
		if size != c.cache.size || size > cacheSize || size < cacheSize/2 {
			t.Errorf("the cache holds %d bytes, and counts %d", size, c.cache.size)
		}
		next := c.Config
		next.Stack.Place.Resolvers = []netip.Addr{deadResolver}
		d.configure(next)
		expect(t, "the answer from other resolvers", d.lookUp("a.test"), "ServerFailure")
	})
}

// packets is a UDP socket whose guest sends all its queries at once.
type packets struct {
	queries [][]byte
	replies chan string
}

func (p *packets) ReadFromUDPAddrPort(buf []byte) (n int, from netip.AddrPort, err error) {
	if len(p.queries) == 0 {
		return 0, from, net.ErrClosed
	}
	n, p.queries = copy(buf, p.queries[0]), p.queries[1:]
	return n, netip.AddrPortFrom(guestAddress, 1), nil
}

func (p *packets) WriteToUDPAddrPort(reply []byte, _ netip.AddrPort) (int, error) {
	p.replies <- describeReply(reply)
	return len(reply), nil
}

func TestBurstOfLookupsPassesAndAFloodIsRefused(t *testing.T) {
	const count = 3 * maxLookups
	for delay, wantRefused := range map[time.Duration]int{50 * time.Millisecond: 0, 1500 * time.Millisecond: count - maxLookups} {
		synctest.Test(t, func(t *testing.T) {
			d, conn := newFakeDNS(t, 0, usualResolver), &packets{replies: make(chan string, count)}
			for i := range count {
				conn.queries = append(conn.queries, queryFor(fmt.Sprint(i, ".test")))
			}
			d.delay = delay
			d.serveDNSPackets(conn)
			refused := 0
			for range count {
				if <-conn.replies == "ServerFailure" {
					refused++
				}
			}
			expect(t, "the number of refusals", refused, wantRefused)
			expect(t, "the number of their records", d.count(ruleTooManyLookups), wantRefused)
		})
	}
}

func TestAbandonedLookupsAreBounded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := newFakeDNS(t, 0, usualResolver)
		d.delay = time.Second
		left, leave := context.WithCancel(t.Context())
		leave()
		for i := range maxQueries + 100 {
			_, _ = d.addresses(left, d.config.Load(), fmt.Sprint(i, ".test"), dnsmessage.TypeA)
		}
		time.Sleep(time.Minute)
		expect(t, "the number of queries", d.queries.Load(), int64(maxQueries))
	})
}

func TestHostsGiveOnlyTheirOwnAddressesAndAPodsGetNoCredential(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d, alias := newFakeDNS(t, 0, usualResolver), netip.MustParseAddr("198.51.100.9")
		hosts := &d.config.Load().Stack.Place.Hosts
		*hosts = policy.ParseHosts("198.51.100.9 wiki.test api.test")
		expect(t, "the route to an entry", d.routeOf("wiki.test", alias), "[198.51.100.9]")
		expect(t, "the route with a credential", d.routeOf("api.test", alias), "[198.51.100.9]")
		expect(t, "the number of queries", d.queries.Load(), int64(0))
		expect(t, "the route of another name", d.routeOf("other.test", alias), "[198.51.100.10]")
		expect(t, "the route to another address", d.routeOf("wiki.test", netip.MustParseAddr("203.0.113.66")), "[198.51.100.10]")
		hosts.ByPod = true
		expect(t, "the route to a pod's entry", d.routeOf("wiki.test", alias), "[198.51.100.9]")
		if got := d.routeOf("api.test", alias); !strings.Contains(got, "hostAliases cannot") {
			t.Errorf("a pod's entry for a credential's host gives %s", got)
		}
	})
}

func TestRecheckFollowsTheResolver(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := newFakeDNS(t, 0, usualResolver)
		expect(t, "the name's own address", must(d.recheck(policy.Target{Name: "a.test", Addr: serverAddress})), true)
		expect(t, "another", must(d.recheck(policy.Target{Name: "a.test", Addr: guestAddress})), false)
	})
}
