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
	// guarded is where clouds serve an instance's credentials, beside link-local addresses, and what is no unicast
	// destination. No rule opens it.
	guarded = prefixes(
		"100.100.100.200/32", "168.63.129.16/32", "192.0.0.192/32", "fd00:ec2::/32", "fd20:ce::254/128", "fd00:c1::a9fe:a9fe/128",
		"0.0.0.0/8",
	)
	// private is what is not the internet, although it may be reached. The documentation ranges are left out.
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
	if addr = addr.WithZone("").Unmap(); nat64.Contains(addr) {
		bytes := addr.As16()
		return netip.AddrFrom4([4]byte(bytes[12:]))
	}
	return addr
}

func within(ranges []netip.Prefix, addr netip.Addr) bool {
	return slices.ContainsFunc(ranges, func(p netip.Prefix) bool { return p.Contains(addr) })
}

func isGuarded(addr netip.Addr) bool { return !addr.IsGlobalUnicast() || within(guarded, addr) }

// IsPrivate reports whether an address is not on the internet.
func IsPrivate(addr netip.Addr) bool {
	addr = Canonical(addr)
	return isGuarded(addr) || within(private, addr) || addr.Is6() && !internetV6.Contains(addr)
}

// Place is where a sandbox is, which the scope public depends on.
type Place struct {
	// Node is the host's own addresses.
	Node []netip.Addr
	// Links is the prefixes that the host reaches without a router.
	Links []netip.Prefix
	// Near is the container's subnets and the cluster's.
	Near      []netip.Prefix
	Resolvers []netip.Addr
	Hosts     Hosts
}

// offInternet says what an address is if it is not on the internet, and is empty if it is.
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
