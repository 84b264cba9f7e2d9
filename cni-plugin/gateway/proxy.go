package gateway

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/agentvm/agentvm/internal/audit"
	"github.com/agentvm/agentvm/internal/policy"
	"github.com/agentvm/agentvm/internal/sys/redirect"
)

const (
	maxSessions = 1024
	// greetingTimeout is how long a client may stay silent towards an address that no allowed name is known to have.
	greetingTimeout = 30 * time.Second
)

// accessDenied is a fatal TLS alert.
var accessDenied = []byte{21, 3, 3, 0, 2, 2, 49}

// session is a proxied connection from the guest.
type session struct {
	*gateway
	guest tcpConn
	// destination is the address that the guest dialled, before the redirect.
	destination netip.AddrPort
}

func (g *gateway) proxy(guest *net.TCPConn) {
	if destination, err := redirect.Destination(guest); err == nil {
		_ = guest.SetKeepAliveConfig(idleProbes) // A closed connection fails its next use too.
		(&session{g, guest, destination}).serve()
	}
}

func (s *session) serve() {
	head, hello, err := s.readGreeting()
	name, valid := hostName(hello.host)
	switch {
	case len(head) == 0:
		if decision, likely := s.judgeAddress(); !likely {
			s.refuse(protocolOther, s.deny("", decision))
		}
	case errors.Is(err, errMalformed):
		s.refuse(hello.kind, s.deny("", policy.Decision{Rule: "built in: a malformed or overlong start of TLS or HTTP"}))
	case !valid:
		s.refuse(hello.kind, s.deny(hello.host, policy.Decision{Rule: ruleBadName}))
	case hello.kind == protocolHTTP:
		s.serveWeb(head, "")
	case hello.kind == protocolTLS && len(s.credentialsFor(name, s.destination.Port())) > 0:
		s.serveWeb(head, name)
	default:
		up, err := s.dial(context.Background(), name)
		if err != nil {
			s.refuse(hello.kind, err)
			return
		}
		s.splice(head, up)
	}
}

// judgeAddress decides by the address alone, and reports whether the SNI or Host is likely to allow the connection.
func (s *session) judgeAddress() (decision policy.Decision, likely bool) {
	addr, stack := s.destination.Addr(), &s.config.Load().Stack
	decision = stack.Decide(s.target("", addr))
	return decision, decision.Allow || s.wasAnswered(addr) || len(stack.Place.Hosts.Names(addr)) > 0
}

// readGreeting reads up to the SNI or Host. For a likely destination it has no timeout, because pools keep idle connections. A
// silent client is never connected, or it could send a denied name afterwards.
func (s *session) readGreeting() (head []byte, hello greeting, err error) {
	if _, likely := s.judgeAddress(); !likely {
		_ = s.guest.SetReadDeadline(time.Now().Add(s.deadline(greetingTimeout)))
		defer s.guest.SetReadDeadline(time.Time{}) //nolint:errcheck // A closed connection fails its next use too.
	}
	for err = errShort; err == errShort; {
		if len(head) >= maxHead {
			return head, hello, errMalformed
		}
		head = slices.Grow(head, 4096)
		n, readErr := s.guest.Read(head[len(head):cap(head)])
		head = head[:len(head)+n]
		if readErr != nil {
			return head, hello, errMalformed
		}
		hello, err = sniff(head)
	}
	return head, hello, err
}

// denial is an error that the policy caused.
type denial struct{ target, rule string }

func (d denial) Error() string {
	return fmt.Sprintf("agentvm denied %q. The rule: %s", d.target, d.rule)
}

func (s *session) target(name string, addr netip.Addr) policy.Target {
	return policy.Target{Name: name, Addr: addr, Port: s.destination.Port()}
}

func (s *session) record(name string, addr netip.Addr, d policy.Decision) audit.Record {
	return audit.Record{Event: audit.Connect, Target: s.target(name, addr).String(), Address: addr, Protocol: "tcp", Verdict: d.Verdict(), Rule: d.Rule}
}

// deny records a denial, and returns it as an error.
func (s *session) deny(name string, d policy.Decision) error {
	return s.denyAt(name, s.destination.Addr(), d)
}

func (s *session) denyAt(name string, addr netip.Addr, d policy.Decision) error {
	s.reportDetail(name, addr, d, "")
	return denial{s.target(name, addr).String(), d.Rule}
}

func (s *session) reportDetail(name string, addr netip.Addr, d policy.Decision, detail string) {
	r := s.record(name, addr, d)
	r.Detail = detail
	s.report(r)
}

// refuse reports a denial to the guest in TLS or HTTP. For any other error or protocol it resets the connection.
func (s *session) refuse(kind protocolKind, err error) {
	if _, denied := errors.AsType[denial](err); !denied || kind == protocolOther {
		reset(s.guest)
		return
	}
	answer := accessDenied
	if kind == protocolHTTP {
		answer = fmt.Appendf(nil, "HTTP/1.1 403 Forbidden\r\nConnection: close\r\nContent-Type: text/plain\r\n\r\n%s\n", err)
	}
	// Closing with unread input would reset the connection before the answer is read.
	_ = s.guest.SetDeadline(time.Now().Add(s.deadline(time.Second)))
	_, _ = s.guest.Write(answer)
	_ = s.guest.CloseWrite()
	_, _ = io.Copy(io.Discard, s.guest)
}

// splice passes bytes both ways, inside the kernel, until both sides have finished or one has failed.
func (s *session) splice(head []byte, up *upstream) {
	defer up.Close() //nolint:errcheck // Both copies have ended.
	if _, err := up.Write(head); err != nil {
		reset(s.guest)
		return
	}
	pass := func(to, from tcpConn, count *atomic.Uint64, ended chan<- struct{}, otherEnded <-chan struct{}) {
		n, err := io.Copy(to, from)
		count.Add(uint64(n))
		close(ended)
		if err != nil {
			if !errors.Is(err, os.ErrDeadlineExceeded) {
				up.abort()
			}
			return
		}
		_ = to.CloseWrite() // The other copy sees a failure too.
		if from == s.guest {
			_ = from.SetKeepAliveConfig(halfClosedProbes)
		}
		if awaitGone(from, otherEnded) {
			_ = to.SetReadDeadline(time.Now()) // This ends the other copy, whose bytes have nowhere to go.
		}
	}
	var copies sync.WaitGroup
	sent, received := make(chan struct{}), make(chan struct{})
	copies.Go(func() { pass(up.tcpConn, s.guest, &up.sent, sent, received) })
	pass(s.guest, up.tcpConn, &up.received, received, sent)
	copies.Wait()
}
