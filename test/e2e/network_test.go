//go:build e2e

package e2e

import (
	"fmt"
	"io"
	"net/http"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/agentvm/agentvm/test/e2e/world"
)

func (r *rig) serves(url, want string) {
	r.Helper()
	browser := http.Client{Timeout: limit(2 * time.Second), Transport: &http.Transport{DisableKeepAlives: true}}
	r.within(20*time.Second, url+" serves "+want, func() bool {
		response, err := browser.Get(url)
		if err != nil {
			return false
		}
		defer func() { _ = response.Body.Close() }()
		body, _ := io.ReadAll(response.Body)
		return string(body) == want
	})
}

func leases() []string {
	paths, _ := filepath.Glob("/var/lib/cni/networks/*/[0-9]*")
	return paths
}

func TestPythonServesABindMountOnAPublishedPort(t *testing.T) {
	likeRunc(t, func(r *rig) {
		dir := r.TempDir()
		r.write(dir+"/index.html", "hello")
		name := r.detach("-v", dir+":/w", "-p", "8080:80", python, "python3", "-m", "http.server", "-d", "/w", "80")
		r.serves("http://127.0.0.1:8080/", "hello")
		if r.runtime == agentvm {
			r.equal("the boot", r.sandbox(name).Boot, "warm")
		}
	})
}

func TestPublishedPortCanBeUsedAgain(t *testing.T) {
	likeRunc(t, func(r *rig) {
		for _, page := range []string{"first", "second"} {
			name := r.detach("-p", "8080:80", busybox, "sh", "-c", "printf $0 >/tmp/index.html; exec httpd -f -h /tmp", page)
			r.serves("http://127.0.0.1:8080/", page)
			r.must("nerdctl", "rm", "-f", name)
			r.equal("the leases", len(leases()), 0)
			r.equal("whether a rule names the port", strings.Contains(r.must("iptables-save"), "8080"), false)
		}
	})
}

func TestContainerHasItsOwnAddressAndConnectsOut(t *testing.T) {
	likeRunc(t, func(r *rig) {
		r.startWorld()
		r.detach("--ip", "10.4.0.201", "--hostname", "peer", busybox, "sh", "-c", "echo neighbour >/tmp/index.html; exec httpd -f -h /tmp")
		r.serves("http://10.4.0.201/", "neighbour\n")
		got := r.must(r.nerdctlRun("--ip", "10.4.0.200", "--hostname", "own", "--mac-address", "02:00:00:00:00:42", "--dns", world.Resolver, busybox, "sh", "-ec", `
			wget -qO- http://web.test/whoami
			wget -qO- http://web.test/bytes/1048576 | wc -c
			wget -qO- http://peer/
			ping -c1 `+world.Good+` >/dev/null
			hostname -i
			cat /sys/class/net/eth0/address
			ip route | grep -o 'default via [0-9.]*'
			nc `+world.Good+` 9 2>&1 | grep -o 'Connection refused'`)...)
		r.equal("the output", got, world.Node+"\n1048576\nneighbour\n10.4.0.200\n02:00:00:00:00:42\ndefault via 10.4.0.1\nConnection refused")
	})
}

func TestNetworkNoneHasOnlyLoopback(t *testing.T) {
	likeRunc(t, func(r *rig) {
		got := r.must(r.nerdctlRun("--network", "none", busybox, "sh", "-c", "ip -o address | cut -d' ' -f2 | uniq; ping -c1 127.0.0.1 >/dev/null && nc "+world.Good+" 80 2>&1; true")...)
		r.contains("the output", got, "lo\nnc: ", "Network is unreachable")
	})
}

// wire gives a namespace both address families and a small MTU, as a network provider might.
func (r *rig) wire(netns string) {
	r.undo("ip", "link", "del", "e2e0")
	r.must("sh", "-ec", `
		ip link add e2e0 mtu 1400 type veth peer name net7 mtu 1400 netns $0
		printf '%s\n' 'address add 192.0.2.1/24 dev e2e0' 'address add 2001:db8:1::1/64 dev e2e0 nodad' 'link set e2e0 up' | ip -batch -
		printf '%s\n' 'address add 192.0.2.2/24 dev net7' 'address add 2001:db8:1::2/64 dev net7 nodad' 'link set net7 up' \
			'route add default via 192.0.2.1' 'route add default via 2001:db8:1::1' | nsenter --net=$0 ip -batch -`, netns)
}

func (t *task) talksBothWays() {
	t.r.Helper()
	t.r.equal("the addresses that the mock saw", t.sh("wget -qO- http://"+world.Good+"/whoami; wget -qO- 'http://["+world.GoodV6+"]/whoami'; wget -qO- 'http://["+world.GoodV6+"]/bytes/1048576' | wc -c"),
		"192.0.2.2\n2001:db8:1::2\n1048576")
	t.r.serves("http://192.0.2.2/", "inside\n")
	t.r.serves("http://[2001:db8:1::2]/", "inside\n")
}

const serveInside = "echo inside >/tmp/index.html; exec httpd -f -h /tmp"

// This is what `ctr --cni` and current Docker do.
func TestLinkAddedBetweenCreateAndStart(t *testing.T) {
	likeRunc(t, func(r *rig) {
		r.startWorld()
		c := r.create(r.container(busybox, script(serveInside)), cio.NullIO)
		netns := proc(int(c.Pid()), "ns/net")
		r.wire(netns)
		r.check(c.Start(r.ctx))
		r.equal("the MTU", c.sh("cat /sys/class/net/net7/mtu"), "1400")
		c.talksBothWays()
		// Both sides must resolve each other again after their neighbour caches expire.
		r.must("ip", "neighbour", "flush", "dev", "e2e0")
		r.must("nsenter", "--net="+netns, "ip", "neighbour", "flush", "dev", "net7")
		c.talksBothWays()
	})
}

func TestBorrowedNamespaceIsPutBack(t *testing.T) {
	r := onAgentvm(t)
	r.startWorld()
	const netns = "/run/netns/e2e"
	r.must("ip", "netns", "add", "e2e")
	r.undo("umount", "/run/netns")
	r.undo("ip", "netns", "del", "e2e")
	r.wire(netns)
	describe := func() string {
		return r.must("nsenter", "--net="+netns, "sh", "-c",
			"ls /proc/sys/net/ipv4/conf; ip rule; ip -6 rule; nft list ruleset; cd /proc/sys/net; grep . ipv?/conf/*/forwarding ipv4/ip_local_port_range; true")
	}
	before := describe()
	join := oci.WithLinuxNamespace(specs.LinuxNamespace{Type: specs.NetworkNamespace, Path: netns})

	c := r.start(join, script(serveInside))
	c.talksBothWays()
	_, err := r.container(busybox, join).NewTask(r.ctx, cio.NullIO)
	r.contains("the error of a second VM", fmt.Sprint(err), "already belongs to another sandbox")
	c.talksBothWays()
	c.end()
	r.equal("the namespace after a delete", describe(), before)

	c = r.start(join)
	killShim(r, c.ID())
	r.within(10*time.Second, "the namespace is as it was", func() bool { return describe() == before })
	r.within(10*time.Second, "the clean-up has ended", func() bool { return findProcess("/containerd-shim-agentvm-v2") == 0 })
}
