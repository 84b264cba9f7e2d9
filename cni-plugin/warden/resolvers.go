package warden

import (
	"bytes"
	"net/netip"
	"os"
	"slices"
	"strings"
)

const resolvConfCopy = "resolv.conf"

// findResolvers reads the sandbox's file, and renews the guest's copy if that has changed. The image's own resolvers
// are not believed.
func (w *Warden) findResolvers() error {
	if w.resolvConf == "" {
		w.stack.Place.Resolvers = hostResolvers()
		return nil
	}
	content, err := os.ReadFile(w.resolvConf)
	if err != nil || w.resolvText != nil && bytes.Equal(content, w.resolvText) {
		return err
	}
	if _, err := w.write(resolvConfCopy, content); err != nil {
		return err
	}
	w.resolvText, w.stack.Place.Resolvers = content, w.believed(nameservers(content))
	return nil
}

// believed returns the resolvers to ask, of those that a sandbox names. A pod's author can name any, and one of their own
// could give an allowed name any address.
func (w *Warden) believed(named []netip.Addr) []netip.Addr {
	if w.choice.Namespace == "" || len(w.node.ClusterDNS) == 0 {
		return named
	}
	known := slices.Concat(w.node.ClusterDNS, hostResolvers())
	if named = slices.DeleteFunc(named, func(addr netip.Addr) bool { return !slices.Contains(known, addr) }); len(named) > 0 {
		return named
	}
	return w.node.ClusterDNS
}

func hostResolvers() (addrs []netip.Addr) {
	// Under systemd-resolved the first names only loopback.
	for _, path := range []string{"/etc/resolv.conf", "/run/systemd/resolve/resolv.conf"} {
		if len(addrs) == 0 {
			content, _ := os.ReadFile(path) // It need not exist.
			addrs = slices.DeleteFunc(nameservers(content), netip.Addr.IsLoopback)
		}
	}
	return addrs
}

// RereadResolvers follows a change to the file that Prepare was given. The next Guard puts that in force.
func (w *Warden) RereadResolvers() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.findResolvers()
}

// Resolvers returns those that the gateway asks.
func (w *Warden) Resolvers() []netip.Addr {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.stack.Place.Resolvers
}

func nameservers(resolvConf []byte) (addrs []netip.Addr) {
	for line := range strings.Lines(string(resolvConf)) {
		if words := strings.Fields(line); len(words) >= 2 && words[0] == "nameserver" {
			if addr, err := netip.ParseAddr(words[1]); err == nil {
				addrs = append(addrs, addr.Unmap())
			}
		}
	}
	return addrs
}
