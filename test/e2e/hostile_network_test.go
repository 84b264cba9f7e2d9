//go:build e2e

package e2e

import (
	"testing"
	"time"

	"github.com/agentvm/agentvm/test/e2e/world"
)

// online starts a hostile guest that may reach ok.test, and the echo at the good address.
func (s *hostileRig) online() *guest {
	s.Helper()
	g := s.prepare(nil, s.withWorldsResolver(), withPolicy(s.policy("allow: [ok.test, "+good+":9999]")))
	s.wire(proc(int(g.Pid()), "ns/net"))
	s.check(g.Start(s.ctx))
	return g
}

// hoards opens more connections than the gateway accepts at once, and sends size bytes of a request on each.
func (g *guest) hoards(count, size int) {
	g.r.Helper()
	g.act("hoard-connections", good, count, size)
	descriptors := proc(g.hostProcesses()["agentvm-gateway"], "fd")
	g.r.within(10*time.Second, "the gateway is full", func() bool { return countEntries(descriptors) >= min(count, 1024) })
	if held := countEntries(descriptors); held > 1024+32 {
		g.r.Errorf("the gateway has %d descriptors for connections that lead nowhere", held)
	}
}

func TestHostileGuestGetsNothingPastTheGateway(t *testing.T) {
	s := newHostileRig(t)
	w := s.startWorld()
	g := s.online()
	const formatErrorsAndARefusal = "[1 1 1 5]"
	s.equal("the replies to its lookups", g.act("bad-lookups", resolver), formatErrorsAndARefusal)
	s.equal("the answers to its greetings", g.act("bad-greetings", good), "[reset reset 403 403 alert alert reset]")
	s.equal("the echo", g.act("forge-packets", "192.0.2.2", "192.0.2.77", good, world.Bad), "honest")
	g.hoards(scaled(3000), 10)
	s.equal("what arrived", w.Arrivals(), "udp "+good+":9999 from 192.0.2.2")
	s.remove(g)

	log := s.must("agentvm", "audit", g.ID())
	s.contains("the audit log", log, "not a plain DNS query", "malformed or overlong", "no IP options", world.Bad+":9999")
	s.isText("the audit log", log)
	s.isText("the audit log in JSON", s.must("agentvm", "audit", "--json", g.ID()))
}

func TestLongHostileGuestFillsTheGateway(t *testing.T) {
	takesMinutes(t)
	s := newHostileRig(t)
	s.startWorld()
	g := s.online()
	g.hoards(1100, 64<<10-100)
	s.remove(g)
}
