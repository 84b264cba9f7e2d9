//go:build e2e

package e2e

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/net/dns/dnsmessage"
)

// The mocks listen in the environment's own namespace, on documentation addresses.
const (
	mockV4 = "198.51.100.1"
	mockV6 = "2001:db8:ffff::1"
)

// startMocks serves HTTP that answers with the caller's address, and DNS that gives mockV4 for every name.
func (r *rig) startMocks() {
	for _, address := range []string{mockV4, mockV6} {
		r.must("ip", "address", "add", address, "dev", "lo", "nodad")
		r.undo("ip", "address", "del", address, "dev", "lo")
		listener, err := net.Listen("tcp", net.JoinHostPort(address, "80"))
		r.check(err)
		server := &http.Server{ReadHeaderTimeout: time.Minute, Handler: http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
			host, _, _ := net.SplitHostPort(request.RemoteAddr)
			if request.URL.Path == "/large" {
				_, _ = w.Write(make([]byte, 1<<20))
			} else {
				_, _ = fmt.Fprintln(w, host)
			}
		})}
		go func() { _ = server.Serve(listener) }()
		r.Cleanup(func() { _ = server.Close() })
	}
	resolver, err := net.ListenPacket("udp", mockV4+":53")
	r.check(err)
	r.Cleanup(func() { _ = resolver.Close() })
	go answerLookups(resolver)
}

func answerLookups(conn net.PacketConn) {
	for buf := make([]byte, 1500); ; {
		n, peer, err := conn.ReadFrom(buf)
		if err != nil {
			return
		}
		var m dnsmessage.Message
		if m.Unpack(buf[:n]) != nil || len(m.Questions) != 1 {
			continue
		}
		m.Response, m.RecursionAvailable, m.Additionals = true, true, nil
		if q := m.Questions[0]; q.Type == dnsmessage.TypeA {
			m.Answers = []dnsmessage.Resource{{
				Header: dnsmessage.ResourceHeader{Name: q.Name, Class: q.Class},
				Body:   &dnsmessage.AResource{A: [4]byte(net.ParseIP(mockV4).To4())},
			}}
		}
		if reply, err := m.Pack(); err == nil {
			_, _ = conn.WriteTo(reply, peer)
		}
	}
}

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

func TestContainerConnectsOutFromItsOwnAddress(t *testing.T) {
	likeRunc(t, func(r *rig) {
		r.startMocks()
		r.detach("--ip", "10.4.0.201", "--hostname", "peer", busybox, "sh", "-c", "echo neighbour >/tmp/index.html; exec httpd -f -h /tmp")
		r.serves("http://10.4.0.201/", "neighbour\n")
		got := r.must(r.nerdctlRun("--ip", "10.4.0.200", "--mac-address", "02:00:00:00:00:42", "--dns", mockV4, busybox, "sh", "-ec", `
			wget -qO- http://web.test/
			wget -qO- http://web.test/large | wc -c
			wget -qO- http://peer/
			ping -c1 `+mockV4+` >/dev/null
			hostname -i
			cat /sys/class/net/eth0/address
			ip route | grep -o 'default via [0-9.]*'
			nc `+mockV4+` 9 2>&1 | grep -o 'Connection refused'`)...)
		r.equal("the output", got, "10.4.0.200\n1048576\nneighbour\n10.4.0.200\n02:00:00:00:00:42\ndefault via 10.4.0.1\nConnection refused")
	})
}

func TestNetworkNoneHasOnlyLoopback(t *testing.T) {
	likeRunc(t, func(r *rig) {
		got := r.must(r.nerdctlRun("--network", "none", busybox, "sh", "-c", "ip -o address | cut -d' ' -f2 | uniq; ping -c1 127.0.0.1 >/dev/null && nc "+mockV4+" 80 2>&1; true")...)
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
	t.r.equal("the addresses that the mock saw", t.sh("wget -qO- http://"+mockV4+"/; wget -qO- 'http://["+mockV6+"]/'; wget -qO- 'http://["+mockV6+"]/large' | wc -c"),
		"192.0.2.2\n2001:db8:1::2\n1048576")
	t.r.serves("http://192.0.2.2/", "inside\n")
	t.r.serves("http://[2001:db8:1::2]/", "inside\n")
}

const serveInside = "echo inside >/tmp/index.html; exec httpd -f -h /tmp"

// This is what `ctr --cni` and current Docker do.
func TestLinkAddedBetweenCreateAndStart(t *testing.T) {
	likeRunc(t, func(r *rig) {
		r.startMocks()
		c := r.create(r.container(busybox, script(serveInside)), cio.NullIO)
		netns := proc(int(c.Pid()), "ns/net")
		r.wire(netns)
		r.check(c.Start(r.ctx))
		r.equal("the MTU", c.sh("cat /sys/class/net/net7/mtu"), "1400")
		c.talksBothWays()
		// Both sides must be able to find each other again when their caches expire.
		r.must("ip", "neighbour", "flush", "dev", "e2e0")
		r.must("nsenter", "--net="+netns, "ip", "neighbour", "flush", "dev", "net7")
		c.talksBothWays()
	})
}

func TestBorrowedNamespaceIsPutBack(t *testing.T) {
	r := onAgentvm(t)
	r.startMocks()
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
	c.kill(9)
	r.wait(c)
	c.remove()
	r.equal("the namespace after a delete", describe(), before)

	c = r.start(join)
	killShim(r, c.ID())
	r.within(10*time.Second, "the namespace is as it was", func() bool { return describe() == before })
	r.within(10*time.Second, "the clean-up has ended", func() bool { return findProcess("/containerd-shim-agentvm-v2") == 0 })
}
