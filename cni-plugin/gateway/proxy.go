package gateway

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/agentvm/agentvm/internal/audit"
	"github.com/agentvm/agentvm/internal/policy"
	"github.com/agentvm/agentvm/internal/redirect"
)

const (
	maxSessions = 1024
	// A client that says nothing is never connected, or silence would get a name past unread. A browser's spare
	// connections say nothing for a while.
	greetingTimeout = 30 * time.Second
)

// accessDenied is a fatal TLS alert.
var accessDenied = []byte{21, 3, 3, 0, 2, 2, 49}

// session is one of the guest's connections.
type session struct {
	*gateway
	guest *net.TCPConn
	// destination is where the guest meant it to go.
	destination netip.AddrPort
}

func (g *gateway) proxy(guest *net.TCPConn) {
	if destination, err := redirect.Destination(guest); err == nil {
		(&session{g, guest, destination}).serve()
	}
}

func (s *session) serve() {
	head, hello, err := s.readGreeting()
	name, valid := hostName(hello.host)
	switch {
	case len(head) == 0:
		addr := s.destination.Addr()
		if decision := s.config.Load().Stack.Decide(s.target("", addr)); !decision.Allow && !s.wasAnswered(addr) {
			s.refuse(speaksOther, s.deny("", decision))
		}
	case errors.Is(err, errMalformed):
		s.refuse(hello.speech, s.deny("", policy.Decision{Rule: "built in: a malformed or overlong start of TLS or HTTP"}))
	case !valid:
		s.refuse(hello.speech, s.deny(hello.host, policy.Decision{Rule: ruleBadName}))
	case hello.speech == speaksHTTP:
		s.web.serve(s, head, "")
	case hello.speech == speaksTLS && len(s.credentialsFor(name, s.destination.Port())) > 0:
		s.web.serve(s, head, name)
	default:
		up, err := s.dial(context.Background(), name)
		if err != nil {
			s.refuse(hello.speech, err)
			return
		}
		s.splice(head, up)
	}
}

func (s *session) readGreeting() (head []byte, hello greeting, err error) {
	_ = s.guest.SetReadDeadline(time.Now().Add(s.deadline(greetingTimeout)))
	defer s.guest.SetReadDeadline(time.Time{}) //nolint:errcheck // A closed connection fails its next use too.
	for err = errShort; err == errShort; {
		if len(head) >= maxHead {
			return head, hello, errMalformed
		}
		head = slices.Grow(head, 4096)
		n, readErr := s.guest.Read(head[len(head):cap(head)])
		if head = head[:len(head)+n]; readErr != nil {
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
	r := s.record(name, addr, d)
	s.report(r)
	return denial{r.Target, d.Rule}
}

// refuse tells the guest in its own protocol, if it was denied and that is possible, and else resets the connection.
func (s *session) refuse(speech speech, err error) {
	if _, denied := errors.AsType[denial](err); !denied || speech == speaksOther {
		s.reset()
		return
	}
	answer := accessDenied
	if speech == speaksHTTP {
		answer = fmt.Appendf(nil, "HTTP/1.1 403 Forbidden\r\nConnection: close\r\nContent-Type: text/plain\r\n\r\n%s\n", err)
	}
	// Closing with unread input would reset the connection before the answer is read.
	_ = s.guest.SetDeadline(time.Now().Add(s.deadline(time.Second)))
	_, _ = s.guest.Write(answer)
	_ = s.guest.CloseWrite()
	_, _ = io.Copy(io.Discard, s.guest)
}

func (s *session) reset() {
	_, _ = s.guest.SetLinger(0), s.guest.Close() // It may be closed already.
}

// splice passes bytes both ways, inside the kernel, until both sides have finished or one has failed.
func (s *session) splice(head []byte, up *upstream) {
	defer up.Close() //nolint:errcheck // Both copies have ended.
	pass := func(to, from *net.TCPConn) uint64 {
		n, err := io.Copy(to, from)
		if err == nil {
			_ = to.CloseWrite() // The other copy sees a failure too.
		} else {
			up.abort()
		}
		return uint64(n)
	}
	if _, err := up.Write(head); err != nil {
		s.reset()
		return
	}
	sent := make(chan uint64)
	go func() { sent <- pass(up.tcp, s.guest) }()
	up.received.Add(pass(s.guest, up.tcp))
	up.sent.Add(<-sent)
}
