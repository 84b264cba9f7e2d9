//go:build e2e

package e2e

import (
	"fmt"
	"net"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/agentvm/agentvm/internal/host/network"
	"github.com/agentvm/agentvm/test/e2e/world"
)

// addedHostsAreReached starts a container with nerdctl or Docker, whose flags are the same.
func (r *rig) addedHostsAreReached(client string, detach func(args ...string) string) {
	w := r.startWorld()
	for _, name := range []string{"wiki.test", "api.test", "own.test"} {
		w.Point(name, "")
	}
	policy := r.policy(fmt.Sprintf(`allow: [wiki.test, "wiki.test:9999", inner.test, own.test, "own.test:9999"]
		trust: [%s]
		credentials: [{env: TOKEN, file: %s, hosts: [api.test]}]
		`, r.write(r.TempDir()+"/ca.pem", string(w.CA)), r.setSecret("token", secret)))
	name := detach(withDockerProbe(annotation("policy", policy), "--dns", resolver, "--add-host", "wiki.test:"+bad, "--add-host", "api.test:"+bad,
		"--add-host", "inner.test:"+world.Private, busybox, "sleep", "100000")...)
	probe := func(attempts ...string) string {
		return r.must(append([]string{client, "exec", name, "/probe"}, attempts...)...)
	}
	r.equal("the results", probe("fetch GET http://wiki.test/", "tls wiki.test:443 wiki.test wiki.test", "tcp wiki.test:9999"), "200 hello\n200 hello\nechoed")
	if r.runtime == runc {
		return
	}
	r.contains("the results", probe("fetch GET https://api.test/ bearer $TOKEN", "fetch GET http://inner.test/"), "200 hello\n403", "is a private address")
	r.contains("the requests", requests(w), "GET https://api.test/ "+secret)

	// The guest's edits to /etc/hosts grant it no access, now or after a restart.
	r.must(client, "exec", name, "sh", "-c", "echo "+good+" own.test wiki.test >>/etc/hosts")
	for _, restart := range []bool{false, true} {
		if restart {
			r.must(client, "restart", "-t", "0", name)
		}
		probe("http "+good+":80 own.test", "http "+good+":80 wiki.test", "tcp "+good+":9999")
		if got := w.Arrivals(); strings.Contains(got, good) {
			r.Errorf("the guest's own entry was followed:\n%s", got)
		}
	}
	r.equal("the result after a restart", probe("http "+bad+":80 wiki.test"), "200 hello")
}

func TestEgressReachesAnAddedHost(t *testing.T) {
	likeRunc(t, func(r *rig) { r.addedHostsAreReached("nerdctl", r.detach) })
}

func TestDockerReachesAnAddedHost(t *testing.T) {
	likeRunc(needsDocker(t), func(r *rig) {
		r.addedHostsAreReached("docker", func(args ...string) string { return r.dockerDetach(args...).name })
	})
}

// useResolver sets the node's resolver until the test ends.
func (r *rig) useResolver(address string) {
	before := read("/etc/resolv.conf")
	r.write("/etc/resolv.conf", "nameserver "+address+"\n")
	r.Cleanup(func() { r.write("/etc/resolv.conf", before) })
}

// probing starts a container that has the probe, and returns the function that runs it.
func (p *criPod) probing(mounts ...object) (c *criContainer, probe func(attempts ...string) string) {
	c = p.idle(object{"mounts": append(mounts, mountOf(beside("probe"), "/probe", true))})
	return c, func(attempts ...string) string {
		return c.sh(fmt.Sprintf("FACTOR=%d /probe '%s' 2>/dev/null", factor, strings.Join(attempts, "' '")))
	}
}

func TestCRIHostAliasesAreReachedAndLiftNoCeiling(t *testing.T) {
	needsCRI(t)
	r := onAgentvm(t)
	w := r.startWorld()
	r.useResolver(resolver)
	w.Point("wiki.test", "")
	const allow = `allow: [wiki.test, "wiki.test:9999"]`
	p := r.runPod(object{"annotations": object{"io.agentvm.policy": r.policy(allow + "\nnamespaces: [default]")}, "dns_config": object{"servers": []string{resolver}}})
	// The kubelet writes hostAliases into a file of this name.
	hosts := mountOf(r.write(r.TempDir()+"/etc-hosts", bad+"\twiki.test\n"), "/etc/hosts", false)
	first, probe := p.probing(hosts)
	r.equal("the results", probe("fetch GET http://wiki.test/", "tcp wiki.test:9999"), "200 hello\nechoed")

	first.sh("echo " + good + " wiki.test >>/etc/hosts")
	_, probe = p.probing(hosts)
	r.contains("the results for the guest's own entry", probe("tcp "+good+":9999", "http "+good+":80 wiki.test"), "failed\n502")

	// The pod's author cannot remove the operator's policy, and so must not choose the addresses of the policy's names.
	r.must("agentvm", "policy", "set", p.id, r.policy(allow))
	r.contains("the results under the operator's policy", probe("tcp "+bad+":9999", "http "+bad+":80 wiki.test"), "failed\n403", "hostAliases")
}

func TestCRIPodsOwnResolverOpensNothing(t *testing.T) {
	needsCRI(t)
	r := onAgentvm(t)
	w := r.startWorld()
	r.useResolver(resolver)
	strict := r.policy(`allow: [ok.test, "ok.test:9999"]` + "\nnamespaces: [default]")
	dns := object{"servers": []string{world.Liar}}
	attempts := []string{"tcp " + bad + ":9999", "lookup ok.test. A udp " + world.Liar, "fetch GET http://ok.test/", "tcp ok.test:9999", "tcp " + bad + ":9999"}
	holds := func(probe func(...string) string) {
		r.Helper()
		w.Arrivals()
		r.equal("the results", probe(attempts...), "failed\n"+good+"\n200 hello\nechoed\nfailed")
		if got := w.Arrivals(); strings.Contains(got, bad) || strings.Contains(got, world.Liar) {
			r.Errorf("the pod's resolver was asked or followed:\n%s", got)
		}
	}
	p := r.runPod(object{"annotations": object{"io.agentvm.policy": strict}, "dns_config": dns})
	_, probe := p.probing()
	holds(probe)
	r.contains("the audit log", r.must("agentvm", "audit", p.id), "not the pod's resolvers ["+world.Liar+"]")

	// Under the public policy, the pod's resolver cannot open anything more, so it is used. Its answers are forgotten when the
	// policy changes.
	r.must("agentvm", "policy", "set", p.id, "public")
	r.equal("the answer under public", probe(attempts[1]), bad)
	r.must("agentvm", "policy", "set", p.id, strict)
	holds(probe)
}

func TestCRIPortForwardBeyondTheLimitIsRefused(t *testing.T) {
	needsCRI(t)
	r := onAgentvm(t)
	p := r.runPod(nil)
	c := p.idle(object{"mounts": []object{mountOf(beside("probe"), "/probe", true)}})
	c.sh("/probe 'listen 127.0.0.1:80' >/tmp/state 2>&1 & until [ -s /tmp/state ]; do sleep 0.1; done")
	netns, err := network.Open(proc(r.sandbox(p.id).TaskPID, "ns/net"), nil)
	r.check(err)
	defer func() { _ = netns.Close() }()
	// This is how containerd forwards a port.
	var last net.Conn
	var refusal error
	r.check(netns.Do(func() error {
		for range 128 + 1 {
			conn, err := net.Dial("tcp4", "127.0.0.1:80")
			if last, refusal = conn, err; err == nil {
				r.Cleanup(func() { _ = conn.Close() })
			}
		}
		return nil
	}))
	if refusal == nil {
		r.check(last.SetDeadline(time.Now().Add(limit(5 * time.Second))))
		_, refusal = last.Read(make([]byte, 1))
	}
	r.contains("the error of the last connection", fmt.Sprint(refusal), syscall.ECONNRESET.Error())
	r.contains("the audit log", r.must("agentvm", "audit", p.id), "127.0.0.1:80", "too many forwarded connections")
}

func TestKubeHostAliasesAndAPodsOwnResolver(t *testing.T) {
	needsCluster(t)
	r := onAgentvm(t)
	w := r.startWorld()
	w.Point("wiki.test", "")
	p := r.pod(fmt.Sprintf("hostAliases: [{ip: %s, hostnames: [wiki.test]}]\ndnsPolicy: None\ndnsConfig: {nameservers: [%s]}\n%s", world.OtherResolver, world.Liar, idlePod),
		"io.agentvm.policy="+r.policy("allow: [wiki.test, ok.test]\nnamespaces: [default]")).ready()
	r.equal("the pages", p.sh("main", "wget -qO- http://wiki.test/ http://ok.test/"), "hello\nhello")
	if got := w.Arrivals(); strings.Contains(got, bad) || strings.Contains(got, world.Liar) || !strings.Contains(got, "tcp "+world.OtherResolver+":80") {
		r.Errorf("what arrived:\n%s", got)
	}
}
