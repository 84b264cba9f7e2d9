//go:build e2e

package e2e

import (
	"fmt"
	"net"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"

	"github.com/agentvm/agentvm/internal/audit"
	"github.com/agentvm/agentvm/test/e2e/world"
)

const (
	good, goodV6 = world.Good, "[" + world.GoodV6 + "]"
	bad, badV6   = world.Bad, "[" + world.BadV6 + "]"
	resolver     = world.Resolver
	asked        = " at " + resolver
)

func TestEgressAllowsOnlyWhatIsNamed(t *testing.T) {
	r := onAgentvm(t)
	w := r.startWorld()
	name := r.policy(`allow: ["*.ok.test", "echo.test:9999", "moved.test"]
		deny: [no.ok.test]
		rewrite: {moved.test: mirror.test}`)
	c := r.startOnline(busybox, withPolicy(name), oci.WithPrivileged, oci.WithAllDevicesAllowed)

	c.probes(
		"tcp "+good+":9999", "failed", // Its name has not been looked up yet.
		"lookup A.OK.TEST. A udp "+resolver, good,
		"lookup echo.test. A tcp "+world.OtherResolver, good,
		"http "+good+":80 A.OK.TEST.", "200 hello",
		"tls "+goodV6+":443 deep.A.OK.TEST a.ok.test", "200 hello",
		"tcp "+good+":9999", "echoed",
		"udp "+good+":9999", "echoed",
		"fetch GET http://moved.test/", "200 hello",
		// The gateway judges the name, and connects to the name's real address.
		"tls "+bad+":443 a.ok.test a.ok.test", "200 hello",
	)
	r.equal("what arrived", strings.ReplaceAll(w.Arrivals(), "tcp "+goodV6+":80\n", ""), lines(
		"dns a.ok.test"+asked, "dns deep.a.ok.test"+asked, "dns echo.test"+asked, "dns mirror.test"+asked, "tcp "+resolver+":53",
		"tcp "+good+":80", "tcp "+good+":443", "tcp "+goodV6+":443", "tcp "+good+":9999", "udp "+good+":9999 from 192.0.2.2",
		"GET http://A.OK.TEST./", "GET http://moved.test/", "GET https://a.ok.test/",
	))
	recorded := r.denials(c.ID())
	r.equal("the denials", recorded, good+":9999")

	denyAll := func() {
		r.Helper()
		var attempts []string
		var targets string
		deny := func(attempt, result, target string) {
			attempts, targets = append(attempts, attempt, result), targets+" "+target
		}
		for i, how := range []string{"A udp " + resolver, "TXT udp " + world.OtherResolver, "A tcp " + world.OtherResolver, "TXT tcp " + resolver} {
			secret := fmt.Sprintf("secret%d-%d.no.test", i, len(recorded))
			deny("lookup "+secret+". "+how, "NameError", secret)
		}
		for _, host := range []string{"notok.test", "ok.test", "ok.test.no.test", "no.ok.test"} {
			deny("tls "+good+":443 "+host+" a.ok.test", "failed", host+":443")
		}
		deny("http "+good+":80 no.ok.test", `403 agentvm denied "no.ok.test:80". The rule: `+name+": deny no.ok.test (line 3)", "no.ok.test:80")
		deny("http "+bad+":80 "+bad, "403", bad+":80")
		deny("tcp "+bad+":9999", "failed", bad+":9999")
		deny("tcp "+badV6+":9999", "failed", badV6+":9999")
		deny("tcp [::ffff:"+bad+"]:9999", "failed", bad+":9999")
		deny("udp "+badV6+":9999", "failed", badV6+":9999")
		deny("udp "+bad+":443", "failed", bad+":443")
		for _, odd := range [][2]string{{`\x00`, `\x00`}, {`\x0d`, `\r`}, {`\x0a`, `\n`}, {"%00", "%00"}, {"#", "#"}} {
			host, logged := fmt.Sprint("no", len(recorded), odd[0], ".ok.test"), fmt.Sprint("no", len(recorded), odd[1], ".ok.test")
			deny("lookup "+host+". A udp "+resolver, "Refused", logged+".")
			deny("tls "+good+":443 "+host+" a.ok.test", "failed", logged+":443")
			deny("http "+good+":80 "+host, "403", logged+":80")
		}
		c.probes(attempts...)
		c.refuses("ping -c1 -W2 "+good+" >&2", "100% packet loss")
		recorded += targets + " " + good
		r.equal("what arrived", w.Arrivals(), "")
		r.equal("the denials", r.denials(c.ID()), recorded)
	}
	denyAll()

	// Root in the guest now tampers with the guest's network in every way that it can.
	c.sh(`echo nameserver ` + world.OtherResolver + ` >/etc/resolv.conf
		ip route add ` + bad + ` dev net7; ip route add ` + good + ` via 192.0.2.99; ip route replace default via 192.0.2.98
		ip address add 192.0.2.77/24 dev net7; ip address add fe80::77/64 dev net7`)
	denyAll()
	c.probes("fetch GET http://a.ok.test/", "200 hello")
	if got := w.Arrivals(); strings.Contains(got, world.OtherResolver) {
		r.Errorf("the guest chose the gateway's resolver:\n%s", got)
	}
	node, err := net.ListenPacket("udp", ":9999")
	r.check(err)
	defer func() { _ = node.Close() }()
	linkLocal := r.must("sh", "-c", "ip -6 -o address show dev e2e0 scope link | grep -o 'fe80[0-9a-f:]*'")
	c.sh(`ip route replace ` + good + ` dev net7 src 192.0.2.77; FACTOR=1 /probe 'udp ` + good + `:9999' 'udp [` + linkLocal + `%net7]:9999'`)
	r.equal("what arrived from a forged address", w.Arrivals(), "")
	r.check(node.SetReadDeadline(time.Now().Add(10 * time.Millisecond)))
	if _, from, err := node.ReadFrom(make([]byte, 10)); err == nil {
		r.Errorf("the node's link-local address was reached from %s", from)
	}
}

func TestEgressByDefaultIsTheInternetAndNothingPrivate(t *testing.T) {
	r := onAgentvm(t)
	w := r.startWorld()
	node, err := net.Listen("tcp", ":9999")
	r.check(err)
	defer func() { _ = node.Close() }()
	w.Point("inner.test", world.Private)
	c := r.startOnline(busybox)
	r.equal("the policy", r.sandbox(c.ID()).Policy, "public")
	c.probes(
		"fetch GET http://any.test/bytes/100000", "200 100000 bytes",
		"lookup own.test. A udp "+world.OtherResolver, good,
		"udp "+badV6+":443", "echoed",
		"tcp inner.test:9999", "failed",
		"fetch GET http://inner.test/", `403 agentvm denied "inner.test:80". The rule: public: `+world.Private+" is a private address",
		"tcp 192.0.2.1:9999", "failed",
		"tcp "+world.Node+":9999", "failed",
	)
	if got := w.Arrivals(); strings.Contains(got, world.Private) || !strings.Contains(got, "own.test at "+world.OtherResolver) {
		r.Errorf("what arrived:\n%s", got)
	}
	r.equal("the denials", r.denials(c.ID()), "inner.test:9999 inner.test:80 192.0.2.1:9999 "+world.Node+":9999")
	r.must("agentvm", "policy", "set", c.ID(), "open")
	c.probes("tcp inner.test:9999", "echoed")
	c.sh("ping -c1 " + good)
	c.end()

	// The audit log outlives the container, and suffices to draft its policy.
	r.contains("the audit log", r.must("agentvm", "audit", c.ID()), "deny  connect    inner.test:9999", "allow lookup     any.test", "received 10")
	suggested := r.must("agentvm", "policy", "suggest", c.ID())
	r.contains("the suggestion", suggested, `- "any.test:80"`, `- "inner.test:9999"`, `- "`+world.Private+`:9999"`, "#   192.0.2.1:9999")
	r.must("agentvm", "policy", "check", r.write(r.TempDir()+"/suggested.yaml", suggested))
}

func TestEgressNameThatTurnsPrivateNeedsAnAddressRule(t *testing.T) {
	r := onAgentvm(t)
	w := r.startWorld()
	c := r.startOnline(busybox, withPolicy(r.policy(`allow: [app.test, "app.test:9999"]`)))
	attempts := func(tls, http, tcp string) {
		r.Helper()
		c.probes("tls app.test:443 app.test app.test", tls, "http app.test:80 app.test", http, "tcp app.test:9999", tcp)
	}
	attempts("200", "200", "echoed")
	w.Point("app.test", world.Private)
	w.Arrivals()
	attempts("failed", "403", "failed")
	r.equal("what arrived", w.Arrivals(), "dns app.test"+asked)
	r.must("agentvm", "policy", "set", c.ID(), r.policy(`allow: [app.test, 10.99.0.0/24]`))
	attempts("200", "200", "echoed")
}

func TestEgressDeniedNameIsReadHoweverLateItComes(t *testing.T) {
	r := onAgentvm(t)
	w := r.startWorld()
	c := r.startOnline(busybox, withPolicy(r.policy("allow: [public]\ndeny: [no.test]")))
	r.contains("the answer", c.sh(fmt.Sprintf(`(sleep %d; printf 'GET / HTTP/1.0\r\nHost: no.test\r\n\r\n') | nc %s 80`, min(factor, 12), good)), "403")
	r.equal("what arrived", w.Arrivals(), "")
	c.probes("tls "+good+":443 no.test no.test", "failed", "tls "+good+":443 yes.test yes.test", "200", "udp "+good+":443", "failed")
}

func TestEgressAnnotationOnlyNarrows(t *testing.T) {
	r := onAgentvm(t)
	r.startWorld()
	c := r.startOnline(busybox, oci.WithAnnotations(map[string]string{"io.agentvm.allow": "one.test, " + world.Private}))
	r.contains("the answer to a client that half-closes", c.sh(`printf 'GET / HTTP/1.0\r\nHost: one.test\r\n\r\n' | nc one.test 80`), "hello")
	c.try("nc", bad, "443")
	r.within(time.Second, "a connection that says nothing is recorded", func() bool { return r.denials(c.ID()) == bad+":443" })
	c.probes("fetch GET http://one.test/", "200", "fetch GET http://two.test/", "failed", "tcp "+world.Private+":9999", "failed")
	for message, annotations := range map[string]map[string]string{
		`no policy "pubilc" (/etc/agentvm/policies/pubilc.yaml); the nearest is "public"`: {"io.agentvm.policy": "pubilc"},
		`io.agentvm.policy: "../secrets/x" is not a name`:                                 {"io.agentvm.policy": "../secrets/x"},
		`io.agentvm.allow: "10.0.0.0/33"`:                                                 {"io.agentvm.allow": "a.test,10.0.0.0/33"},
		`line 2: unknown key "alow"`:                                                      {"io.agentvm.policy": r.policy("alow: []")},
		"has no file /no/secret":                                                          {"io.agentvm.policy": r.policy("credentials: [{env: A, file: /no/secret, hosts: [a.test]}]")},
		`namespace "team" may not select the policy "open"`:                               {"io.agentvm.policy": "open", "io.kubernetes.cri.sandbox-namespace": "team"},
	} {
		_, err := r.container(busybox, oci.WithAnnotations(annotations)).NewTask(r.ctx, cio.NullIO)
		r.contains("the error", fmt.Sprint(err), message)
	}
}

func TestEgressPolicySetCutsWhatIsNowDenied(t *testing.T) {
	r := onAgentvm(t)
	r.startWorld()
	c := r.startOnline(busybox, withPolicy(r.policy(`allow: [kept.test, cut.test, "`+bad+`:80", "`+badV6+`:80"]`)))
	var followed buffer
	follower := r.command("agentvm", "audit", "-f", c.ID())
	follower.Stdout = &followed
	r.check(follower.Start())
	defer func() { _, _ = follower.Process.Kill(), follower.Wait() }()

	hosts := []string{"cut.test", bad, badV6, "kept.test"}
	outputs := make([]buffer, len(hosts))
	for i, host := range hosts {
		p := c.add(into(&outputs[i], &outputs[i]), false, "sh", "-c", `wget -qO- http://$0/endless; echo over`, host)
		r.check(p.Start(r.ctx))
		r.within(5*time.Second, host+" streams", func() bool { return strings.Contains(outputs[i].String(), "more") })
	}
	r.contains("the error", r.try("agentvm", "policy", "set", c.ID(), "missing").stderr, `no policy "missing"`)
	narrower := r.policy(`allow: [kept.test]`)
	r.must("agentvm", "policy", "set", c.ID(), narrower)
	for i, host := range hosts[:3] {
		r.within(time.Second, host+" is cut", func() bool { return strings.Contains(outputs[i].String(), "over") })
	}
	before := len(outputs[3].String())
	r.within(time.Second, "kept.test goes on", func() bool { return len(outputs[3].String()) > before })
	r.equal("the policy", r.sandbox(c.ID()).Policy, narrower)
	r.equal("the denials", lines(strings.Fields(r.denials(c.ID()))...), lines("cut.test:80", bad+":80", badV6+":80"))

	c.end()
	r.check(follower.Wait())
	r.equal("the closes that were followed", strings.Count(followed.String(), " close "), 4)
	for _, record := range r.audited(c.ID()) {
		if record.Event == audit.Close && (*record.Sent < 30 || *record.Received < 100) {
			r.Errorf("%s sent %d and received %d bytes", record.Target, *record.Sent, *record.Received)
		}
	}
}

func TestEgressEndsWithItsGateway(t *testing.T) {
	r := onAgentvm(t)
	r.startWorld()
	c := r.startOnline(busybox)
	c.probes("lookup a.test. A udp "+resolver, good)
	pid := findProcess("/agentvm-gateway")
	r.equal("its confinement", statusField(pid, "Seccomp")+" "+statusField(pid, "CapPrm"), "2 0000000000000000")
	if statusField(pid, "Uid") == "0" || countEntries(proc(pid, "root")) != 0 {
		r.Error("the gateway is root, or sees files")
	}
	r.check(syscall.Kill(pid, syscall.SIGKILL))
	r.equal("the status", r.wait(c), 137)
	r.contains("containerd's log", read(envDir+"/containerd.log"), "the egress gateway ended")
}

func TestEgressLimitsAndCapture(t *testing.T) {
	r := onAgentvm(t)
	r.startWorld()
	c := r.startOnline(busybox, withPolicy(r.policy(`allow: [public]
		capture: true
		limits: {bandwidth: 160kbit, new_connections: 1/h}`)))
	live := r.TempDir() + "/live.pcapng"
	capturing := r.command("agentvm", "capture", c.ID(), "-o", live)
	r.check(capturing.Start())
	r.within(5*time.Second, "the capture has begun", func() bool { return read(live) != "" })

	// The limit allows a burst of 84 kB, and then 20 kB a second. The test checks only a lower bound on the time.
	began := time.Now()
	c.probes("fetch GET http://"+good+"/bytes/200000", "200 200000 bytes", "tcp "+good+":9999", "failed")
	if took := time.Since(began); took < 5*time.Second {
		r.Errorf("200 kB came in %s", took)
	}
	r.contains("the audit log", r.must("agentvm", "audit", c.ID()), "limits: new_connections")
	c.end()
	r.check(capturing.Wait())
	for _, file := range []string{live, "/var/lib/agentvm/audit/default/" + c.ID() + "/capture.pcapng"} {
		r.contains(file, r.must("tshark", "-r", file, "-Y", "http.request", "-T", "fields", "-e", "http.request.uri"), "/bytes/200000")
	}
}

func TestEgressWithOrdinaryClientsOnANetworkThatHasThePlugin(t *testing.T) {
	r := onAgentvm(t)
	w := r.startWorld()
	const file = "/etc/cni/net.d/guarded.conflist"
	r.write(file, fmt.Sprintf(`{"cniVersion": "1.0.0", "name": "guarded", "plugins": [
		{"type": "ptp", "ipam": {"type": "host-local", "subnet": "10.77.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]}},
		{"type": "agentvm-egress", "policy": %q}]}`, r.policy("allow: [ok.test]")))
	r.Cleanup(func() { _ = os.Remove(file) })
	run := func(runtime, image, script string) string {
		return r.must("nerdctl", "run", "--rm", "--runtime", runtime, "--network", "guarded", "--dns", resolver, image, "sh", "-c", script)
	}
	r.equal("runc's output", run(runc, busybox, "wget -qO- http://no.test/"), "hello")
	w.Arrivals()
	// glibc sends its A and AAAA queries at once from one socket, which connection tracking can mistake for a collision.
	r.equal("agentvm's output", run(agentvm, python, `export RES_OPTIONS='timeout:30 attempts:1'
		for i in 1 2 3 4 5; do getent ahosts ok.test | grep -c "^`+good+` .*STREAM"; done
		curl -sSk https://ok.test/; curl -s http://no.test/; echo $?`), "1\n1\n1\n1\n1\nhello\n6")
	r.equal("what arrived", w.Arrivals(), lines("dns ok.test"+asked, "tcp "+good+":443", "GET https://ok.test/"))
}
