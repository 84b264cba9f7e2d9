package gateway

import (
	"context"
	"crypto/x509"
	"net"
	"net/netip"
	"testing"
	"testing/synctest"
	"time"

	"github.com/agentvm/agentvm/internal/audit"
	"github.com/agentvm/agentvm/internal/policy"
)

// setRewrites replaces the policy with one that allows the names below test, and has the given rewrites.
func (g *fakeGateway) setRewrites(rewrites string) {
	c := g.config.Load().Config
	c.Stack.Layers = []*policy.Policy{must(policy.Parse("p", []byte("version: 1\nallow: ['*.test']\nrewrite: {"+rewrites+"}")))}
	g.configure(c)
}

func TestLookupThatANewPolicyOvertakesOpensNothing(t *testing.T) {
	for rewrites, want := range map[string]int{"a.test: old.test": 1, "a.test: new.test": 0, "": 0} {
		synctest.Test(t, func(t *testing.T) {
			d := newFakeDNS(t, 300, usualResolver)
			d.delay = time.Second
			d.setRewrites("a.test: old.test")
			time.AfterFunc(d.delay/2, func() { d.setRewrites(rewrites) })
			reply := d.lookUp("a.test")
			expect(t, "whether the lookup failed under "+rewrites, reply == "ServerFailure", want == 0)
			expect(t, "the number of answers reported under "+rewrites, len(d.records[0].Answers), want)
		})
	}
}

// The enforcer forgets stale answers as soon as Configure returns, so a report must not arrive after that.
func TestNewPolicyWaitsForTheAnswersBeingReported(t *testing.T) {
	g := newFakeGateway(x509.NewCertPool(), policy.Place{})
	g.setRewrites("a.test: 198.51.100.10")
	g.report = func(audit.Record) {
		if g.reporting.TryLock() {
			g.reporting.Unlock()
			t.Error("the configuration can change while an answer is being reported")
		}
	}
	expect(t, "the answer", describeReply(g.answer(queryFor("a.test"), "udp", false)), "a.test. [198.51.100.10] 30")
}

func TestConnectionIsCutWhenItsRewriteChanges(t *testing.T) {
	g := newFakeGateway(x509.NewCertPool(), policy.Place{})
	g.setRewrites("a.test: 198.51.100.10")
	guest, _ := memoryPair()
	server, _ := memoryPair()
	g.connect = func(context.Context, string, string) (net.Conn, error) { return server, nil }
	s := &session{g.gateway, guest, netip.AddrPortFrom(serverAddress, 443)}
	up := must(s.dial(t.Context(), "a.test"))
	defer up.Close() //nolint:errcheck // It is in memory.
	g.setRewrites("a.test: 198.51.100.10, b.test: c.test")
	expect(t, "the number of records while the rewrite stays", len(g.records), 1)
	g.setRewrites("")
	expect(t, "the last record", g.records[len(g.records)-1].Detail, audit.DetailCut)
}
