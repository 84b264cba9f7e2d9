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
	// dialTimeout applies while there is another address to try. The last address gets as long as the kernel allows.
	dialTimeout = 10 * time.Second
	// maxUpstreams bounds the open connections to servers, and maxDials the connection attempts.
	maxUpstreams, maxDials = 2 * maxSessions, maxSessions

	ruleTooMany = "built in: too many open connections"
)

// noAddress in a target asks the policy about the name alone.
var noAddress netip.Addr

// upstream is a connection that the gateway has made for a session.
type upstream struct {
	tcpConn
	session *session
	target  policy.Target
	opened  audit.Record
	source  addressSource

	sent, received atomic.Uint64
	closed         sync.Once
}

// dial makes every proxied connection. It connects only to an address that it has checked, and records the decision.
func (s *session) dial(ctx context.Context, name string) (*upstream, error) {
	defer s.dials.Add(-1)
	if s.dials.Add(1) > maxDials {
		return nil, s.deny(name, policy.Decision{Rule: ruleTooMany})
	}
	c := s.config.Load()
	stack := &c.Stack
	addrs, err := s.route(ctx, c, name)
	for i, addr := range addrs {
		decision := stack.Decide(s.target(name, addr))
		if !decision.Allow {
			continue
		}
		var conn net.Conn
		dialCtx, cancel := ctx, func() {}
		if i < len(addrs)-1 {
			dialCtx, cancel = context.WithTimeout(ctx, s.deadline(dialTimeout))
		}
		conn, err = s.connect(dialCtx, "tcp", netip.AddrPortFrom(addr, s.destination.Port()).String())
		cancel()
		if err == nil {
			up := &upstream{tcpConn: conn.(tcpConn), session: s, target: s.target(name, addr), source: c.sourceOf(name)}
			return s.register(up)
		}
		s.reportDetail(name, addr, decision, err.Error())
	}
	if err == nil {
		return nil, s.denyAt(name, addrs[0], stack.Decide(s.target(name, addrs[0])))
	}
	return nil, err
}

// route returns the addresses to try. The gateway resolves an allowed name itself, because the guest could put that name on a
// connection to any address.
func (s *session) route(ctx context.Context, c *config, name string) ([]netip.Addr, error) {
	stack := &c.Stack
	given, host := s.destination.Addr(), stack.Rewrite(name)
	hasCredential := len(s.credentialsFor(name, s.destination.Port())) > 0
	if name == "" || stack.Decide(s.target(name, given)).Final || host == name && !hasCredential && stack.Decide(s.target("", given)).Allow {
		return []netip.Addr{given}, nil
	}
	if hosts := stack.Place.Hosts; host == name && hosts.Has(name, given) {
		if hosts.ByPod && hasCredential {
			return nil, s.deny(name, policy.Decision{Rule: "built in: a pod's hostAliases cannot give the address of a credential's host"})
		}
		return []netip.Addr{given}, nil
	}
	// Check the name first, because the lookup itself could leak data.
	decision := stack.Decide(s.target(name, noAddress))
	if !decision.Allow {
		return nil, s.deny(name, decision)
	}
	var err error
	addrs := c.justAnswered(host, given)
	if addrs == nil {
		addrs, err = s.addresses(ctx, c, host, typeOf(given))
	}
	if err == nil && len(addrs) == 0 {
		addrs, err = s.addresses(ctx, c, host, dnsmessage.TypeA+dnsmessage.TypeAAAA-typeOf(given))
	}
	if len(addrs) == 0 {
		err = errors.Join(fmt.Errorf("the container's resolvers have no address for %s", host), err)
		s.reportDetail(name, noAddress, decision, err.Error())
		return nil, err
	}
	if i := slices.Index(addrs, given); i > 0 {
		addrs[0], addrs[i] = addrs[i], addrs[0]
	}
	const maxAttempts = 4
	return addrs[:min(len(addrs), maxAttempts)], nil
}

// register adds a connection to the open set. It decides again under the lock, so that no policy change can miss it.
func (s *session) register(up *upstream) (*upstream, error) {
	name, addr := up.target.Name, up.target.Addr
	s.mu.Lock()
	decision := up.judge(s.config.Load())
	switch {
	case s.finished:
		decision = policy.Decision{Rule: "built in: the container has stopped"}
	case len(s.open) >= maxUpstreams:
		decision = policy.Decision{Rule: ruleTooMany}
	}
	up.opened = s.record(name, addr, decision)
	if decision.Allow {
		s.open[up] = true
		s.closing.Add(1)
	}
	s.mu.Unlock()
	if !decision.Allow {
		_ = up.tcpConn.Close()
		return nil, s.denyAt(name, addr, decision)
	}
	s.report(up.opened)
	return up, nil
}

// judge decides about the connection under c, which may be newer than the configuration that chose its address.
func (u *upstream) judge(c *config) policy.Decision {
	decision := c.Stack.Decide(u.target)
	if decision.Allow && !c.trusts(u.target.Name, u.source) {
		return c.Stack.Decide(policy.Target{Addr: u.target.Addr, Port: u.target.Port})
	}
	return decision
}

func (u *upstream) Read(p []byte) (int, error) {
	n, err := u.tcpConn.Read(p)
	u.received.Add(uint64(n))
	return n, err
}

func (u *upstream) Write(p []byte) (int, error) {
	n, err := u.tcpConn.Write(p)
	u.sent.Add(uint64(n))
	return n, err
}

// Close closes the connection, and records its byte counts.
func (u *upstream) Close() error {
	err := u.tcpConn.Close()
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
	reset(u.session.guest) // The guest's side goes first, or the guest could see an orderly close.
	reset(u.tcpConn)
}

func (g *gateway) allOpen() []*upstream {
	g.mu.Lock()
	defer g.mu.Unlock()
	return slices.Collect(maps.Keys(g.open))
}

func (g *gateway) cutDenied() {
	c := g.config.Load()
	for _, up := range g.allOpen() {
		if decision := up.judge(c); !decision.Allow {
			up.abort()
			up.session.reportDetail(up.target.Name, up.target.Addr, decision, audit.DetailCut)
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
