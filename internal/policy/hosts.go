package policy

import (
	"net/netip"
	"slices"
	"strings"
)

// Hosts is the /etc/hosts entries that a container's creator added, with --add-host or a pod's hostAliases.
type Hosts struct {
	ByAddress map[netip.Addr][]string
	// ByPod is set if the entries come from a pod's author, who is not trusted as the node's operator is.
	ByPod bool
}

// ParseHosts reads the format of /etc/hosts. It leaves out invalid entries, and addresses that no policy opens.
func ParseHosts(text string) Hosts {
	h := Hosts{ByAddress: map[netip.Addr][]string{}}
	for line := range strings.Lines(text) {
		line, _, _ = strings.Cut(line, "#")
		words := strings.Fields(line)
		if len(words) < 2 {
			continue
		}
		addr, err := netip.ParseAddr(words[0])
		addr = Canonical(addr)
		if err != nil || isForbidden(addr) {
			continue
		}
		for _, word := range words[1:] {
			if name, ok := CleanName(word); ok {
				h.ByAddress[addr] = append(h.ByAddress[addr], name)
			}
		}
	}
	return h
}

// Names lists the names that map to an address.
func (h Hosts) Names(addr netip.Addr) []string { return h.ByAddress[Canonical(addr)] }

// Has reports whether a name maps to an address.
func (h Hosts) Has(name string, addr netip.Addr) bool { return slices.Contains(h.Names(addr), name) }
