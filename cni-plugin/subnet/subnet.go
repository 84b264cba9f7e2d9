// Package subnet gives a network to sandboxes that no container engine has set up: those of the API and of the Go package.
// Each gets an address in a private subnet, a point-to-point link to the node, and NAT to the outside.
package subnet

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
)

// Hostname is the host name of every sandbox.
const Hostname = "sandbox"

// Subnet is the network that sandboxes join.
type Subnet struct {
	Prefix netip.Prefix
	// Resolvers are the DNS servers. If it is empty, sandboxes use the node's.
	Resolvers []netip.Addr
}

// Parse checks an operator's choices. An empty prefix means the default.
func Parse(prefix string, resolvers []string) (s Subnet, err error) {
	s.Prefix, err = netip.ParsePrefix(cmp.Or(prefix, "10.87.0.0/16"))
	if err != nil || !s.Prefix.Addr().Is4() || s.Prefix != s.Prefix.Masked() || s.Prefix.Bits() > 30 {
		return s, fmt.Errorf("the subnet %q is not an IPv4 network, such as 10.87.0.0/16", prefix)
	}
	for _, text := range resolvers {
		addr, err := netip.ParseAddr(text)
		if err != nil || addr.IsLoopback() {
			return s, fmt.Errorf("the resolver %q is not an address that a sandbox can reach", text)
		}
		s.Resolvers = append(s.Resolvers, addr)
	}
	return s, nil
}

// Neighbours returns the policy rules that match the other sandboxes and the node's addresses.
func (s Subnet) Neighbours(node []netip.Addr) []string {
	rules := []string{s.Prefix.String()}
	for _, addr := range node {
		if addr.IsGlobalUnicast() && !s.Prefix.Contains(addr) {
			rules = append(rules, addr.String())
		}
	}
	return rules
}

// WriteFiles writes a sandbox's hosts and resolv.conf files into dir.
func (s Subnet) WriteFiles(dir string) error {
	write := func(name, content string) error {
		path := filepath.Join(dir, name)
		return errors.Join(os.WriteFile(path, []byte(content), 0o644), os.Chmod(path, 0o644)) // Chmod overrides the umask.
	}
	return errors.Join(write("hosts", "127.0.0.1 localhost\n::1 localhost\n127.0.1.1 "+Hostname+"\n"), write("resolv.conf", s.resolvConf()))
}

// Mount binds one of the files that WriteFiles wrote into the sandbox's /etc.
func Mount(dir, name string) specs.Mount {
	return specs.Mount{Type: "bind", Source: filepath.Join(dir, name), Destination: "/etc/" + name, Options: []string{"bind", "ro"}}
}

func (s Subnet) resolvConf() string {
	resolvers := s.Resolvers
	// Under systemd-resolved, /etc/resolv.conf lists only a loopback address, which a sandbox cannot reach.
	for _, path := range []string{"/etc/resolv.conf", "/run/systemd/resolve/resolv.conf"} {
		if len(resolvers) > 0 {
			break
		}
		content, _ := os.ReadFile(path) // It need not exist.
		for line := range strings.Lines(string(content)) {
			if words := strings.Fields(line); len(words) >= 2 && words[0] == "nameserver" {
				if addr, err := netip.ParseAddr(words[1]); err == nil && addr.Is4() && !addr.IsLoopback() {
					resolvers = append(resolvers, addr)
				}
			}
		}
	}
	var text strings.Builder
	for _, addr := range resolvers {
		fmt.Fprintln(&text, "nameserver", addr)
	}
	return text.String()
}
