package gateway

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/net/dns/dnsmessage"

	"github.com/agentvm/agentvm/internal/audit"
	"github.com/agentvm/agentvm/internal/policy"
)

const (
	dialTimeout  = 10 * time.Second
	maxUpstreams = 2 * maxSessions
)

// noAddress asks about a name wherever it may lead.
var noAddress netip.Addr

// upstream is a connection that the gateway has made for a session.
type upstream struct {
	net.Conn
	tcp     *net.TCPConn
	session *session
	target  policy.Target
	opened  audit.Record

	sent, received atomic.Uint64
	closed         sync.Once
}

// dial is the only way out. It connects to an address that it has checked, and records the decision.
func (s *session) dial(ctx context.Context, name string) (*upstream, error) {
	stack := &s.config.Load().Stack
	addrs, err := s.route(ctx, stack, name)
	for _, addr := range addrs {
		decision := stack.Decide(s.target(name, addr))
		if !decision.Allow {
			continue
		}
		var conn net.Conn
		inTime, cancel := context.WithTimeout(ctx, s.deadline(dialTimeout))
		conn, err = s.connect(inTime, "tcp", netip.AddrPortFrom(addr, s.destination.Port()).String())
		if cancel(); err == nil {
			return s.adopt(conn, name, addr)
		}
		failed := s.record(name, addr, decision)
		failed.Detail = err.Error()
		s.report(failed)
	}
	if err == nil {
		return nil, s.denyAt(name, addrs[0], stack.Decide(s.target(name, addrs[0])))
	}
	return nil, err
}

// route returns the addresses to try. For an allowed name they are the gateway's own findings, since the guest
// could have put that name on a connection to anywhere.
func (s *session) route(ctx context.Context, stack *policy.Stack, name string) ([]netip.Addr, error) {
	given, host := s.destination.Addr(), stack.Rewrite(name)
	if name == "" || stack.Decide(s.target(name, given)).Final ||
		host == name && len(s.credentialsFor(name, s.destination.Port())) == 0 && stack.Decide(s.target("", given)).Allow {
		return []netip.Addr{given}, nil
	}
	// The name must pass before it is looked up.
	decision := stack.Decide(s.target(name, noAddress))
	if !decision.Allow {
		return nil, s.deny(name, decision)
	}
	addrs, err := s.addresses(ctx, host, typeOf(given))
	if err == nil && len(addrs) == 0 {
		addrs, err = s.addresses(ctx, host, dnsmessage.TypeA+dnsmessage.TypeAAAA-typeOf(given))
	}
	if len(addrs) == 0 {
		err = errors.Join(fmt.Errorf("the container's resolvers have no address for %s", host), err)
		failed := s.record(name, noAddress, decision)
		failed.Detail = err.Error()
		s.report(failed)
		return nil, err
	}
	if i := slices.Index(addrs, given); i > 0 {
		addrs[0], addrs[i] = addrs[i], addrs[0]
	}
	const worthTrying = 4
	return addrs[:min(len(addrs), worthTrying)], nil
}

// adopt decides once more under the lock, so that a change of policy either sees the connection or comes before it.
func (s *session) adopt(conn net.Conn, name string, addr netip.Addr) (*upstream, error) {
	up := &upstream{Conn: conn, tcp: conn.(*net.TCPConn), session: s, target: s.target(name, addr)}
	s.mu.Lock()
	decision := s.config.Load().Stack.Decide(up.target)
	switch {
	case s.finished:
		decision = policy.Decision{Rule: "built in: the container has stopped"}
	case len(s.open) >= maxUpstreams:
		decision = policy.Decision{Rule: "built in: too many open connections"}
	}
	if up.opened = s.record(name, addr, decision); decision.Allow {
		s.open[up] = true
		s.closing.Add(1)
	}
	s.mu.Unlock()
	if !decision.Allow {
		_ = conn.Close()
		return nil, s.denyAt(name, addr, decision)
	}
	s.report(up.opened)
	return up, nil
}

func (u *upstream) Read(p []byte) (int, error) {
	n, err := u.Conn.Read(p)
	u.received.Add(uint64(n))
	return n, err
}

func (u *upstream) Write(p []byte) (int, error) {
	n, err := u.Conn.Write(p)
	u.sent.Add(uint64(n))
	return n, err
}

// Close records the connection's bytes.
func (u *upstream) Close() error {
	err := u.Conn.Close()
	u.closed.Do(func() {
		g, r := u.session.gateway, u.opened
		r.Event, r.Sent, r.Received = audit.Close, new(u.sent.Load()), new(u.received.Load())
		g.report(r)
		g.mu.Lock()
		defer g.mu.Unlock()
		delete(g.open, u)
		g.closing.Done()
	})
	return err
}

// abort resets both sides. Whoever is using the connection then closes it.
func (u *upstream) abort() {
	u.session.reset()                        // First, or the guest could see an orderly end.
	_, _ = u.tcp.SetLinger(0), u.tcp.Close() // It may be closed already.
}

func (g *gateway) allOpen() []*upstream {
	g.mu.Lock()
	defer g.mu.Unlock()
	return slices.Collect(maps.Keys(g.open))
}

func (g *gateway) cutDenied() {
	stack := &g.config.Load().Stack
	for _, up := range g.allOpen() {
		if decision := stack.Decide(up.target); !decision.Allow {
			up.abort()
			r := up.session.record(up.target.Name, up.target.Addr, decision)
			r.Detail = audit.DetailCut
			g.report(r)
		}
	}
}

func (g *gateway) finish() {
	g.mu.Lock()
	g.finished = true
	g.mu.Unlock()
	for _, up := range g.allOpen() {
		up.abort()
	}
	g.closing.Wait()
}
