package network

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// sysctlRoot shows the sysctls of the calling thread's network namespace.
const sysctlRoot = "/proc/sys/net/"

// halfClosedTimeout is how many seconds conntrack remembers a silent half-closed connection. With the kernel's default of one or
// two minutes, the rest of a slow response would look like a new connection. It is finite because a vanished peer leaves its
// entry behind, and a full table drops every new connection.
const halfClosedTimeout = "10800"

type sysctl struct{ key, value string }

var conntrackSysctls = []sysctl{
	{"netfilter/nf_conntrack_acct", "1"}, // The audit log reports these counts of bytes.
	{"netfilter/nf_conntrack_tcp_timeout_fin_wait", halfClosedTimeout},
	{"netfilter/nf_conntrack_tcp_timeout_close_wait", halfClosedTimeout},
}

// namespaceSysctls returns the settings that routing needs outside the tap, and
// every key that they can change, in an order in which they can be restored.
func namespaceSysctls(t *topology) (wanted []sysctl, affected []string) {
	wanted = []sysctl{
		// The guest's source address is local to the namespace, so it would fail the reverse path check.
		{"ipv4/conf/all/rp_filter", "0"},
		// Sockets in the namespace share the guest's address, so keep their ports below the guest's range, which starts at 32768.
		// Otherwise conntrack could take two connections for one.
		{"ipv4/ip_local_port_range", "10240\t32767"},
	}
	wanted = append(wanted, conntrackSysctls...)
	for _, link := range t.uplinks {
		wanted = append(wanted, sysctl{"ipv4/conf/" + link.Name + "/forwarding", "1"})
	}
	ipv6 := slices.Contains(t.families(), unix.AF_INET6)
	if ipv6 {
		for _, link := range t.uplinks {
			// With accept_ra=1, enabling forwarding discards the routes learnt from router advertisements.
			key := "ipv6/conf/" + link.Name + "/accept_ra"
			if value, _ := getSysctl(key); value == "1" {
				wanted = append(wanted, sysctl{key, "2"})
			}
		}
		wanted = append(wanted, sysctl{"ipv6/conf/all/forwarding", "1"})
	}
	for _, w := range wanted {
		affected = append(affected, w.key)
	}
	// IPv6 forwarding needs the "all" setting, and writing it overwrites every link's setting.
	if value, _ := getSysctl("ipv6/conf/all/forwarding"); ipv6 && value == "0" {
		affected = append(affected, "ipv6/conf/default/forwarding")
		for _, link := range t.all {
			affected = append(affected, "ipv6/conf/"+link.Attrs().Name+"/forwarding")
		}
	}
	return wanted, affected
}

// isConntrackKey accepts only the keys in conntrackSysctls, because some other conntrack keys affect the whole host.
func isConntrackKey(key string) bool {
	return slices.ContainsFunc(conntrackSysctls, func(s sysctl) bool { return s.key == key })
}

// tapSysctls returns the tap's settings. They disappear with the tap, so they are not saved.
func tapSysctls(t *topology) []sysctl {
	const v4, v6 = "ipv4/conf/" + TapName + "/", "ipv6/conf/" + TapName + "/"
	disableIPv6 := "1"
	if slices.Contains(t.families(), unix.AF_INET6) {
		disableIPv6 = "0"
	}
	return []sysctl{
		{v4 + "forwarding", "1"},
		{v4 + "accept_local", "1"},
		{v4 + "rp_filter", "0"},
		{v6 + "addr_gen_mode", "1"}, // no link-local address
		{v6 + "disable_ipv6", disableIPv6},
	}
}

// saveSysctls appends the current value of each key that is not yet in saved.
func saveSysctls(saved []sysctl, keys []string) ([]sysctl, error) {
	for _, key := range keys {
		if slices.ContainsFunc(saved, func(s sysctl) bool { return s.key == key }) {
			continue
		}
		value, err := getSysctl(key)
		if errors.Is(err, fs.ErrNotExist) {
			continue
		}
		if err != nil {
			return nil, err
		}
		saved = append(saved, sysctl{key, value})
	}
	return saved, nil
}

func getSysctl(key string) (string, error) {
	value, err := os.ReadFile(sysctlRoot + key)
	return strings.TrimSpace(string(value)), err
}

// setSysctls writes only what differs, since a write takes the host's routing
// lock. It skips a key whose link is gone or has no IPv6.
func setSysctls(settings []sysctl) error {
	for _, s := range settings {
		value, err := getSysctl(s.key)
		if err == nil && value != s.value {
			err = os.WriteFile(sysctlRoot+s.key, []byte(s.value), 0)
		}
		if ignore(err, fs.ErrNotExist) != nil {
			return fmt.Errorf("set sysctl: %w", err)
		}
	}
	return nil
}
