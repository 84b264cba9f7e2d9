//go:build e2e

package e2e

import (
	"fmt"
	"runtime"
	"strings"
	"testing"

	"github.com/containerd/containerd/v2/pkg/oci"
)

// startWithNetworkTools starts a container in a private network namespace, with the machine's iptables, nft, ip and tc mounted
// in.
func (r *rig) startWithNetworkTools(options ...oci.SpecOpts) *task {
	r.Helper()
	c := r.start(append(options, withProbe(), bind("/usr", "/usr", "ro"), oci.WithEnv([]string{"PATH=/bin", fmt.Sprint("FACTOR=", factor)}),
		oci.WithAddedCapabilities([]string{"CAP_NET_ADMIN"}))...)
	c.sh("ln -s usr/lib /lib; ln -s usr/lib64 /lib64")
	return c
}

// feed runs a program with the given input. The full path keeps busybox's shell from running its applet of the same name.
func (t *task) feed(command, input string) string {
	t.r.Helper()
	return t.sh(fmt.Sprintf("$(PATH=/usr/bin:/usr/sbin which %s) %s <<'END'\n%s\nEND", strings.Fields(command)[0],
		strings.Join(strings.Fields(command)[1:], " "), input))
}

// These are rules of the kinds that kube-proxy, Docker and a service mesh's init container add.
const commonRules = `*filter
-A OUTPUT -p tcp --dport 82 -m owner --uid-owner 0 -j LOG --log-prefix refused
-A OUTPUT -p tcp --dport 82 -m owner --uid-owner 0 -j REJECT --reject-with tcp-reset
-A FORWARD -m physdev --physdev-is-bridged -j ACCEPT
COMMIT
*nat
-A OUTPUT -p tcp --dport 80 -m owner --uid-owner 1337 -j REDIRECT --to-ports 9
-A OUTPUT -p tcp --dport 80 -m statistic --mode random --probability 1 -j REDIRECT --to-ports 81
COMMIT
*mangle
-A OUTPUT -j CONNMARK --save-mark
COMMIT`

const echoServers = "for port in 81 82; do nc -ll -p $port -e cat >/dev/null 2>&1 & done; until nc 127.0.0.1 81 </dev/null && nc 127.0.0.1 82 </dev/null; do sleep 0.1; done"

func TestKernelFiltersPacketsAndMakesOverlayLinks(t *testing.T) {
	likeRunc(t, func(r *rig) {
		c := r.startWithNetworkTools()
		if r.runtime == agentvm { // A host may have any tunnel driver.
			r.equal("the links", c.sh("ls /sys/class/net"), "lo")
		}
		c.sh(echoServers)
		c.feed("iptables-nft-restore", commonRules)
		c.probes("tcp 127.0.0.1:80", "echoed")
		c.refuses("nc 127.0.0.1 82 </dev/null", "refused")
		r.contains("the link", c.feed("ip -d -batch -", "link add overlay up type vxlan id 7 dstport 4789\nlink show overlay"), "vxlan id 7")
	})
}

// Host kernels differ in these features, so this test does not run under runc.
func TestKernelHasWhatProxiesAndRuntimesUse(t *testing.T) {
	r := onAgentvm(t)
	c := r.startWithNetworkTools(withCgroupfs)
	c.probes("ipset members 127.0.0.1", "ok", "ipvs 192.0.2.1", "ok", "userfaultfd", "ok", "hugepages", "false true")
	r.contains("the kernel's files", c.sh("cat /proc/net/ip_vs /sys/fs/cgroup/memory.pressure"), "C0000201:0050 rr", "some avg10=")
	c.sh(echoServers)
	c.feed("iptables-legacy-restore", commonRules+`
*raw
-A OUTPUT -p udp --dport 53 -j CT --zone 1
COMMIT
*mangle
-A PREROUTING -p tcp --dport 90 -m socket -j TPROXY --on-port 15001 --tproxy-mark 1
-A OUTPUT -m recent --name affinity --set
-A OUTPUT -m ipvs --ipvs -m connmark --mark 1
COMMIT
*nat
-A OUTPUT -p tcp --dport 83 -m set --match-set members dst -j REDIRECT --to-ports 81
COMMIT`)
	c.feed("nft -f -", `table ip proxy { chain out { type nat hook output priority -110
		tcp dport 84 ct mark set 1 log dnat ip addr . port to numgen random mod 1 map { 0 : 127.0.0.1 . 81 }
	}; }`)
	c.probes("tcp 127.0.0.1:83", "echoed", "tcp 127.0.0.1:84", "echoed")
	c.feed("ip -batch -", "link add vpn up type wireguard\nlink add bridged type bridge vlan_filtering 1\nlink add link bridged type ipvlan")
	c.feed("tc -batch -", "qdisc add dev vpn root tbf rate 1mbit burst 10k latency 1s\nqdisc add dev vpn clsact\nqdisc add dev lo root netem loss 100%")
	c.refuses("ping -c 1 -W 1 127.0.0.1 >&2", "100% packet loss")
}

func TestKernelIsHardened(t *testing.T) {
	r := onAgentvm(t)
	c := r.start()
	config := c.sh("zcat /proc/config.gz | grep =y")
	for option := range strings.FieldsSeq(`CPU_MITIGATIONS STACKPROTECTOR_STRONG STRICT_KERNEL_RWX VMAP_STACK FORTIFY_SOURCE HARDENED_USERCOPY
		SLAB_FREELIST_RANDOM SLAB_FREELIST_HARDENED BUG_ON_DATA_CORRUPTION RANDOMIZE_KSTACK_OFFSET_DEFAULT PTP_1588_CLOCK_KVM`) {
		r.equal("whether the kernel has "+option, strings.Contains(config, "CONFIG_"+option+"=y"), true)
	}
	r.equal("the state of Spectre v1", strings.HasPrefix(c.sh("cat /sys/devices/system/cpu/vulnerabilities/spectre_v1"), "Vulnerable"), false)
	r.equal("the limits on BPF and on low addresses", c.sh("cd /proc/sys; cat kernel/unprivileged_bpf_disabled vm/mmap_min_addr"), "2\n65536")
}

func TestKernelIsAtARandomAddressInEachBoot(t *testing.T) {
	if runtime.GOARCH == "arm64" && vmm == "firecracker" {
		t.Skip("Firecracker gives an arm64 kernel no seed for that")
	}
	r := onAgentvm(t)
	// The first line has an address in the vmalloc region, a size, and the address of the code that asked for it.
	layout := func(settings ...string) []string {
		return strings.Fields(r.must(r.ctrRun([]string{"--privileged", "--runtime-config-path", r.settings(settings...)},
			"sh", "-c", "echo 1 >/proc/sys/kernel/kptr_restrict; head -n 1 /proc/vmallocinfo")...))
	}
	first, second := layout(), layout("templates = false")
	if second[2] == first[2] { // The kernel's code has about 490 possible load addresses.
		second = layout("templates = false")
	}
	if second[0] == first[0] || second[2] == first[2] {
		r.Errorf("two boots have the layouts %s and %s", first, second)
	}
}
