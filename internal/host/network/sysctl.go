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

// sysctlRoot shows the namespace of the thread that looks.
const sysctlRoot = "/proc/sys/net/"

// halfClosedTimeout is how many seconds a half-closed connection may be silent. The kernel's one or two minutes would
// make the rest of a slow answer look like a new connection. It is not endless, because a peer that vanishes leaves
// its entry behind, and a full table drops every new connection.
const halfClosedTimeout = "10800"

type sysctl struct{ key, value string }

var conntrackSysctls = []sysctl{
	{"netfilter/nf_conntrack_acct", "1"}, // The audit log reports these counts of bytes.
	{"netfilter/nf_conntrack_tcp_timeout_fin_wait", halfClosedTimeout},
	{"netfilter/nf_conntrack_tcp_timeout_close_wait", halfClosedTimeout},
}

// namespaceSysctls returns the settings that routing needs outside the tap, and
// every key that they can change, in an order in which they can be restored.
func namespaceSysctls(s *survey) (wanted []sysctl, affected []string) {
	wanted = []sysctl{
		// The guest's source address is a local one, which no reverse path leads to.
		{"ipv4/conf/all/rp_filter", "0"},
		// Sockets here share their address with the guest's, whose ports start
		// at 32768. The same port to the same server would be one connection.
		{"ipv4/ip_local_port_range", "10240\t32767"},
	}
	wanted = append(wanted, conntrackSysctls...)
	for _, link := range s.uplinks {
		wanted = append(wanted, sysctl{"ipv4/conf/" + link.Name + "/forwarding", "1"})
	}
	ipv6 := slices.Contains(s.families(), unix.AF_INET6)
	if ipv6 {
		for _, link := range s.uplinks {
			// At 1, forwarding discards the routes learnt from advertisements.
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
	// IPv6 forwards only by the switch for all links, which overwrites each one's.
	if value, _ := getSysctl("ipv6/conf/all/forwarding"); ipv6 && value == "0" {
		affected = append(affected, "ipv6/conf/default/forwarding")
		for _, link := range s.all {
			affected = append(affected, "ipv6/conf/"+link.Attrs().Name+"/forwarding")
		}
	}
	return wanted, affected
}

// isConntrackKey is true only of the keys that namespaceSysctls sets. Some others apply to the whole host.
func isConntrackKey(key string) bool {
	return slices.ContainsFunc(conntrackSysctls, func(s sysctl) bool { return s.key == key })
}

// tapSysctls go with the tap, and need no undoing.
func tapSysctls(s *survey) []sysctl {
	const v4, v6 = "ipv4/conf/" + TapName + "/", "ipv6/conf/" + TapName + "/"
	disableIPv6 := "1"
	if slices.Contains(s.families(), unix.AF_INET6) {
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

// saveSysctls adds the present value of each key that saved does not have yet.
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
