//go:build e2e

package e2e

import (
	"fmt"
	"io"
	"net"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/agentvm/agentvm/test/e2e/world"
)

// everyWay lists a URL for each way in which policyForEveryWay handles traffic: inspected, spliced, decrypted and unproxied.
var everyWay = []string{"http://ok.test:80", "https://ok.test:443", "https://api.test:443", "http://ok.test:8080"}

func (r *rig) policyForEveryWay(w *world.World) string {
	return r.policy(fmt.Sprintf(`allow: [ok.test, "ok.test:8080"]
		trust: [%s]
		credentials: [{env: TOKEN, file: %s, hosts: [api.test]}]
		`, r.write(r.TempDir()+"/ca.pem", string(w.CA)), r.setSecret("token", secret)))
}

// withManyFiles lets the probe raise its limit on descriptors.
var withManyFiles = edit(func(s *specs.Spec) {
	s.Process.Rlimits = []specs.POSIXRlimit{{Type: "RLIMIT_NOFILE", Soft: 1 << 14, Hard: 1 << 14}}
})

func TestEgressPassesOnClosesAndHalfCloses(t *testing.T) {
	likeRunc(t, func(r *rig) {
		w := r.startWorld()
		w.SetTTL(300)
		c := r.startOnline(busybox, withPolicy(r.policyForEveryWay(w)), withManyFiles)
		var attempts []string
		for _, url := range everyWay {
			attempts = append(attempts, "closes 2 "+url+"/then-close", "2", "halfclose "+url+"/after-half-close/0 0", "200 first last")
		}
		// This is more connections than the gateway holds at once.
		count := fmt.Sprint(scaled(1100))
		c.probes(append(attempts, "closes "+count+" http://ok.test:80/then-close", count)...)
	})
}

func TestEgressRefusesAConnectionBeyondTheLimit(t *testing.T) {
	r := onAgentvm(t)
	r.startWorld()
	c := r.startOnline(busybox, withPolicy(r.policy("allow: ["+good+"]\ndeny: [no.test]")), withManyFiles)
	c.probes("beyond 1024 http://"+good+":80/", "refused")
	r.contains("the audit log", r.must("agentvm", "audit", c.ID()), "deny  connect    "+good+":80", "too many open connections")
	r.within(10*time.Second, "there is room again", func() bool { return c.try("wget", "-qO-", "http://"+good+"/").status == 0 })
}

func TestEgressCachesAnswersForTheirTTL(t *testing.T) {
	r := onAgentvm(t)
	w := r.startWorld()
	c := r.startOnline(busybox, withPolicy(r.policy(`allow: ["*.ok.test"]`)))
	lookUpAndConnect := func(name string) {
		c.probes("lookup "+name+". A udp "+resolver, good, "http "+good+":80 "+name, "200", "tls "+good+":443 "+name+" "+name, "200")
	}
	lookUpAndConnect("brief.ok.test")
	r.equal("the queries for one lookup and its connections", w.Queries("brief.ok.test"), 1)
	w.Point("brief.ok.test", bad)
	c.probes("lookup brief.ok.test. A udp "+resolver, bad)

	w.SetTTL(3000)
	for range 3 {
		lookUpAndConnect("lasting.ok.test")
	}
	r.equal("the queries within the TTL", w.Queries("lasting.ok.test"), 1)
	r.must("agentvm", "policy", "set", c.ID(), "none")
	c.probes("lookup lasting.ok.test. A udp "+resolver, "NameError")
}

func TestEgressKeepsTheNodesNetworksClosedOnIPv6(t *testing.T) {
	r := onAgentvm(t)
	w := r.startWorld()
	node, err := net.Listen("tcp", ":9999")
	r.check(err)
	defer func() { _ = node.Close() }()
	const lan, gained = "[" + world.LANV6 + "]", "2001:db8:2::1"
	w.Point("lan.test", world.LANV6)
	c := r.startOnline(busybox, withPolicy(r.policy("allow: [public]\ndeny: [no.test]")))
	c.probes("tcp "+goodV6+":9999", "echoed", "tcp "+lan+":9999", "failed", "fetch GET http://lan.test/", "403")

	var output buffer
	p := c.add(into(&output, &output), false, "sh", "-c", "(echo open; sleep 1000) | (nc "+world.BadV6+" 9999; echo over)")
	r.check(p.Start(r.ctx))
	r.within(5*time.Second, "a connection is open", func() bool { return strings.Contains(output.String(), "open") })
	// The node gains an address, and a router tells it that some of the mocks are on its link.
	r.must("ip", "address", "add", gained+"/128", "dev", "world", "nodad")
	r.must("ip", "route", "add", world.BadV6+"/128", "dev", "world")
	r.within(5*time.Second, "the open connection is cut", func() bool { return strings.Contains(output.String(), "over") })
	c.probes("tcp ["+gained+"]:9999", "failed", "tcp "+badV6+":9999", "failed", "http "+badV6+":80 "+badV6, "403", "tcp "+goodV6+":9999", "echoed")
	r.contains("the audit log", r.must("agentvm", "audit", c.ID()), gained+" is the node itself", world.LANV6+" is on one of the node's networks")
	r.contains("the explanation", r.must("agentvm", "policy", "explain", "public", lan+":22"), "deny")

	r.must("agentvm", "policy", "set", c.ID(), r.policy(`allow: [public, "`+world.LANV6+`"]`))
	c.probes("tcp "+lan+":9999", "echoed")
}

// quietContainer runs attempts that take minutes. It also answers on port 7000, long after its client has half-closed.
type quietContainer struct {
	*rig
	name, address string
	all           *sync.WaitGroup
}

// underBothAtOnce runs a test under runc and agentvm side by side, so that its minutes are spent only once.
func underBothAtOnce(t *testing.T, test func(quietContainer)) {
	takesMinutes(t)
	r := onAgentvm(t)
	policy := r.policyForEveryWay(r.startWorld())
	var all sync.WaitGroup
	defer all.Wait()
	for i, runtime := range []string{runc, agentvm} {
		c := quietContainer{rig: &rig{T: t, ctx: r.ctx, runtime: runtime}, address: fmt.Sprint("10.4.0.", 200+i), all: &all}
		c.name = c.detach(withDockerProbe(annotation("policy", policy), "--dns", resolver, "--ip", c.address, busybox,
			"nc", "-ll", "-p", "7000", "-e", "sh", "-c", "cat; sleep 150; echo last")...)
		test(c)
	}
}

func (c quietContainer) startProbe(attempt, want string) {
	c.all.Go(func() {
		got := c.try("nerdctl", "exec", c.name, "/probe", attempt)
		c.equal(c.runtime+": "+attempt, strings.TrimSpace(got.stdout+got.stderr), want)
	})
}

// The connection stays idle for longer than conntrack's timeouts for a half-closed connection.
func TestLongHalfClosedConnectionsAreKept(t *testing.T) {
	underBothAtOnce(t, func(c quietContainer) {
		for _, url := range everyWay {
			c.startProbe("halfclose "+url+"/after-half-close/150 150", "200 first last")
		}
		var inbound net.Conn
		c.within(time.Minute, "the container listens", func() bool {
			var err error
			inbound, err = net.Dial("tcp", c.address+":7000")
			return err == nil
		})
		c.all.Go(func() {
			defer func() { _ = inbound.Close() }()
			_ = inbound.SetDeadline(time.Now().Add(150*time.Second + limit(10*time.Second)))
			_, _ = io.WriteString(inbound, "first ")
			_ = inbound.(*net.TCPConn).CloseWrite()
			got, _ := io.ReadAll(inbound)
			c.equal(c.runtime+": the answer to a client that has half-closed", string(got), "first last\n")
		})
	})
}

func TestLongIdleConnectionsAreKept(t *testing.T) {
	underBothAtOnce(t, func(c quietContainer) {
		for _, url := range everyWay {
			c.startProbe("idle "+url+"/ 0 610", "200 hello")
			c.startProbe("idle "+url+"/ 610 0", "200 hello")
		}
	})
}
