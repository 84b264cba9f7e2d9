//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/agentvm/agentvm/test/e2e/world"
)

const embeddedDNS = "127.0.0.11"

// lookups returns the probe's attempts to resolve a name through Docker's resolver.
func lookups(name string) []string {
	return []string{"lookup " + name + ". A udp " + embeddedDNS, "lookup " + name + ". A tcp " + embeddedDNS}
}

// page fetches a host's web page, and returns "" if the host cannot be reached.
func (c dockerContainer) page(host string) string {
	c.r.Helper()
	return c.sh(fmt.Sprintf("timeout %d wget -qO- http://%s/ || true", factor, host))
}

// reaches polls for a page, because a guest learns of a new network a moment after the client has returned.
func (c dockerContainer) reaches(host, page string) {
	c.r.Helper()
	c.r.within(2*time.Second, c.name+" reaches "+host, func() bool { return c.page(host) == page })
}

// Docker 26 creates the link in a hook. Later releases create it between Create and Start.
func TestDockerBridgeConnectsOutAtOnceAndPublishes(t *testing.T) {
	likeRunc(needsDocker(t), func(r *rig) {
		r.startWorld()
		for _, page := range []string{"first", "second"} {
			c := r.dockerDetach(namedHost, "--publish", "8080:80", "--dns", world.Resolver, busybox, "sh", "-ec",
				"wget -qO- http://"+world.Good+"/whoami; wget -qO- http://web.test/; hostname -i; cat /sys/class/net/eth0/address; "+servePage, page)
			r.serves("http://127.0.0.1:8080/", page)
			r.serves("http://"+world.Node+":8080/", page)
			r.equal("the output", r.docker("logs", c.name),
				world.Node+"\nhello\n"+c.inspect("{{with .NetworkSettings.Networks.bridge}}{{println .IPAddress}}{{.MacAddress}}{{end}}"))
			r.docker("rm", "--force", c.name)
		}
	})
}

func TestDockerUserNetworkResolvesPeers(t *testing.T) {
	likeRunc(needsDocker(t), func(r *rig) {
		r.startWorld()
		network := r.dockerNetwork("172.30.1.0/24")
		peer := r.dockerPeer(network, "peer", "172.30.1.10")
		c := r.dockerDetach(withDockerProbe("--network", network, "--dns", world.Resolver, "--publish", "8080:80",
			busybox, "sh", "-ec", "wget -qO- http://peer/; echo; "+servePage, "inside")...)
		r.serves("http://127.0.0.1:8080/", "inside")
		r.equal("its first request", r.docker("logs", c.name), "peer")
		r.equal("the peer's address", c.probe(lookups("peer")...), "172.30.1.10\n172.30.1.10")
		r.equal("an outside address", c.probe(lookups("web.test")...), good+"\n"+good)
		r.equal("an outside page", c.sh("wget -qO- http://web.test/"), "hello")
		r.equal("what the peer gets by name", peer.sh("wget -qO- http://"+c.name+"/"), "inside")
	})
}

func TestDockerNetworkConnectWhileRunning(t *testing.T) {
	likeRunc(needsDocker(t), func(r *rig) {
		r.startWorld()
		front, back := r.dockerNetwork("172.30.1.0/24"), r.dockerNetwork("172.30.2.0/24", "--internal")
		r.dockerPeer(front, "web", "172.30.1.10")
		db := r.dockerPeer(back, "db", "172.30.2.10")
		c := r.dockerDetach(withDockerProbe("--network", front, "--dns", world.Resolver, busybox, "sh", "-c", servePage, "inside")...)
		keepsTheFirst := func() {
			r.Helper()
			r.equal("the pages through the first network", c.sh("wget -qO- http://web/ http://"+good+"/"), "webhello")
		}
		connect := func(address string) {
			r.Helper()
			r.docker("network", "connect", "--ip", address, back, c.name)
			c.reaches("db", "db")
			r.equal("the new peer's address", c.probe(lookups("db")...), "172.30.2.10\n172.30.2.10")
			r.contains("its addresses", c.sh("ip -o address"), address+"/")
			db.reaches(c.name, "inside")
			keepsTheFirst()
		}

		connect("172.30.2.20")
		r.docker("network", "disconnect", back, c.name)
		r.within(2*time.Second, "the address is gone", func() bool { return !strings.Contains(c.sh("ip -o address"), "172.30.2.20/") })
		r.equal("the page of the network that it has left", c.page("172.30.2.10"), "")
		keepsTheFirst()
		connect("172.30.2.21")
	})
}

// Here Docker also starts its resolver, and rewrites resolv.conf.
func TestDockerNetworkConnectReplacesTheDefaultBridge(t *testing.T) {
	likeRunc(needsDocker(t), func(r *rig) {
		r.startWorld()
		network := r.dockerNetwork("172.30.1.0/24")
		r.dockerPeer(network, "peer", "172.30.1.10")
		c := r.dockerDetach("--dns", world.Resolver, busybox, "sleep", "100000")
		r.docker("network", "connect", network, c.name)
		c.reaches("172.30.1.10", "peer")
		c.reaches("peer", "peer")
		r.docker("network", "disconnect", "bridge", c.name)
		c.reaches("web.test", "hello")
	})
}

func TestDockerEmbeddedDNSObeysThePolicy(t *testing.T) {
	r := onAgentvm(needsDocker(t))
	w := r.startWorld()
	network := r.dockerNetwork("172.30.1.0/24")
	r.dockerPeer(network, "peer", "172.30.1.10")
	narrow := r.policy("allow: [ok.test]")
	c := r.dockerDetach(withDockerProbe("--network", network, "--dns", world.Resolver, "--annotation", "io.agentvm.policy="+narrow, busybox, "sleep", "100000")...)
	r.equal("the policy", r.sandbox(c.name).Policy, narrow)

	r.equal("an allowed name", c.probe(append(lookups("ok.test"), "fetch GET http://ok.test/")...), good+"\n"+good+"\n200 hello")
	r.contains("what arrived", w.Arrivals(), "dns ok.test"+asked)
	r.equal("denied names", c.probe("lookup udp.no.test. A udp "+embeddedDNS, "lookup tcp.no.test. TXT tcp "+embeddedDNS, "lookup peer. A udp "+embeddedDNS),
		"NameError\nNameError\nNameError")
	r.equal("what arrived", w.Arrivals(), "")
	r.equal("the denials", r.denials(c.name), "udp.no.test tcp.no.test peer")

	r.must("agentvm", "policy", "set", c.name, r.policy("allow: [peer, 172.30.1.10]"))
	r.equal("the results under the new policy", c.probe("fetch GET http://peer/", "lookup ok.test. A udp "+embeddedDNS), "200 peer\nNameError")
}

func TestDockerNamesServeTheAgentvmCommand(t *testing.T) {
	r := onAgentvm(needsDocker(t))
	r.startWorld()
	c := r.dockerDetach(withDockerProbe("--annotation", "io.agentvm.allow="+good, busybox, "sleep", "100000")...)
	record := r.sandbox(c.name)
	r.equal("the container that ls names", record.Namespace+"/"+record.ID, "moby/"+c.inspect("{{.Id}}"))
	r.equal("the results", c.probe("tcp "+good+":9999", "tcp "+bad+":9999"), "echoed\nfailed")

	renamed := dockerContainer{r, newID()}
	r.undo("docker", "rm", "--force", renamed.name)
	r.docker("rename", c.name, renamed.name)
	r.contains("the table", r.must("agentvm", "ls"), " "+renamed.name+" ")
	r.must("agentvm", "policy", "set", renamed.name, "none")
	r.equal("the result under none", renamed.probe("tcp "+good+":9999"), "failed")
	r.docker("kill", renamed.name)
	r.equal("the denials of a stopped container", r.denials(renamed.name), bad+":9999 "+good+":9999")
	r.docker("rm", renamed.name)
	r.equal("those of a removed one, by the name that it started with", r.denials(c.name), bad+":9999 "+good+":9999")
}

const composeFile = `services:
  db:
    image: %[1]s
    runtime: %[2]s
    command: [sh, -c, "printf stored >/data/index.html; exec httpd -f -h /data"]
    init: true
    volumes: ["data:/data"]
    networks: [back]
    healthcheck: {test: "wget -qO- http://127.0.0.1/", interval: %[3]s, retries: 100}
  web:
    image: %[1]s
    runtime: %[2]s
    command: [sh, -ec, "wget -qO- http://db/ >/tmp/index.html; cat /data/index.html >>/tmp/index.html; exec httpd -f -h /tmp"]
    init: true
    annotations: {io.agentvm.policy: open}
    depends_on: {db: {condition: service_healthy}}
    volumes: ["data:/data:ro"]
    networks: [front, back]
    ports: ["8080:80"]
networks: {front: {}, back: {internal: true}}
volumes: {data: {}}
`

func TestDockerCompose(t *testing.T) {
	likeRunc(needsDocker(t), func(r *rig) {
		project := newID()
		file := r.write(r.TempDir()+"/compose.yaml", fmt.Sprintf(composeFile, busybox, r.dockerRuntime(), limit(200*time.Millisecond)))
		compose := func(args ...string) []string {
			return append([]string{"docker", "compose", "--project-name", project, "--file", file}, args...)
		}
		r.undo(compose("down", "--volumes")...)
		r.must(compose("up", "--detach")...)
		r.serves("http://127.0.0.1:8080/", "storedstored")
		r.equal("what db gets from web", r.must(compose("exec", "-T", "db", "wget", "-qO-", "http://web/")...), "storedstored")
		if r.runtime == agentvm {
			r.equal("the policies", r.sandbox(project+"-web-1").Policy+" "+r.sandbox(project+"-db-1").Policy, "open public")
		}
	})
}
