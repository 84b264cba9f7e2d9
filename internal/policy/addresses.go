package policy

import (
	"net/netip"
	"slices"
)

func prefixes(texts ...string) (all []netip.Prefix) {
	for _, text := range texts {
		all = append(all, netip.MustParsePrefix(text))
	}
	return all
}

var (
	// forbidden is the clouds' metadata addresses that are not link-local, and 0.0.0.0/8. No rule opens them.
	forbidden = prefixes(
		"100.100.100.200/32", "168.63.129.16/32", "192.0.0.192/32", "fd00:ec2::/32", "fd20:ce::254/128", "fd00:c1::a9fe:a9fe/128",
		"0.0.0.0/8",
	)
	// private is the ranges that are reachable but not on the internet. The documentation ranges are left out.
	private = prefixes(
		"10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "192.0.0.0/24", "192.88.99.0/24", "198.18.0.0/15",
		"240.0.0.0/4", "2001::/32", "2002::/16",
	)
	// documentation is on no real network, so mocks of the internet use it on a link of the node. IPv6's range is not
	// here, because real networks have copied it from Docker's manual.
	documentation = prefixes("192.0.2.0/24", "198.51.100.0/24", "203.0.113.0/24")
	internetV6    = netip.MustParsePrefix("2000::/3")
	nat64         = netip.MustParsePrefix("64:ff9b::/96")
)

// Canonical returns the IPv4 address that an IPv6 address stands for, so that no rule can be dodged that way.
func Canonical(addr netip.Addr) netip.Addr {
	addr = addr.WithZone("").Unmap()
	if nat64.Contains(addr) {
		bytes := addr.As16()
		return netip.AddrFrom4([4]byte(bytes[12:]))
	}
	return addr
}

func within(ranges []netip.Prefix, addr netip.Addr) bool {
	return slices.ContainsFunc(ranges, func(p netip.Prefix) bool { return p.Contains(addr) })
}

func isForbidden(addr netip.Addr) bool { return !addr.IsGlobalUnicast() || within(forbidden, addr) }

// IsPrivate reports whether an address is not on the internet.
func IsPrivate(addr netip.Addr) bool {
	addr = Canonical(addr)
	return isForbidden(addr) || within(private, addr) || addr.Is6() && !internetV6.Contains(addr)
}

// Place describes a sandbox's surrounding networks, which decide what the scope public covers.
type Place struct {
	// Node is the host's addresses.
	Node []netip.Addr
	// Links is the prefixes that the host reaches without a router.
	Links []netip.Prefix
	// Near is the container's subnets and the cluster's.
	Near      []netip.Prefix
	Resolvers []netip.Addr
	Hosts     Hosts
}

// offInternet describes an address that is not on the internet, for a message. It is empty for an internet address.
func (p *Place) offInternet(addr netip.Addr) string {
	switch {
	case slices.Contains(p.Node, addr):
		return "the node itself"
	case addr.IsValid() && IsPrivate(addr):
		return "a private address"
	case within(p.Near, addr):
		return "on the container's or the cluster's network"
	case within(p.Links, addr) && !within(documentation, addr):
		return "on one of the node's networks"
	}
	return ""
}

// OnInternet reports whether a name can open an address without an address rule.
func (p *Place) OnInternet(addr netip.Addr) bool { return p.offInternet(Canonical(addr)) == "" }

func (p *Place) isNear(t Target) bool {
	return t.Port == DNSPort && slices.Contains(p.Resolvers, t.Addr) || within(p.Near, t.Addr) && !slices.Contains(p.Node, t.Addr)
}
