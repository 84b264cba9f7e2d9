package netconf

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire"
)

// linkConfig is a validated wire.Network, in netlink's types.
type linkConfig struct {
	name      string
	mac       net.HardwareAddr
	mtu       int
	addresses []netlink.Addr
	routes    []netlink.Route // routes without a gateway come first, because they make the gateways reachable
}

func parse(network *wire.Network) (*linkConfig, error) {
	s := &linkConfig{name: network.Name, mac: network.Mac, mtu: int(network.Mtu)}
	switch {
	case s.name == "" || s.name == "lo" || len(s.name) >= unix.IFNAMSIZ || strings.ContainsAny(s.name, "/:% \x00"):
		return nil, fmt.Errorf("bad link name %q", s.name)
	case len(s.mac) != 6 || s.mac[0]&1 != 0:
		return nil, fmt.Errorf("bad MAC %q", s.mac)
	case s.mtu < 68 || s.mtu > 65535:
		return nil, fmt.Errorf("bad MTU %d", s.mtu)
	}
	for _, text := range network.Addresses {
		prefix, err := netip.ParsePrefix(text)
		if err != nil {
			return nil, fmt.Errorf("bad address: %w", err)
		}
		// The host lists every route, and some network providers delete the subnet's route.
		address := netlink.Addr{IPNet: toNet(prefix), Flags: unix.IFA_F_NOPREFIXROUTE}
		if prefix.Addr().Is6() {
			address.Flags |= unix.IFA_F_NODAD
		}
		s.addresses = append(s.addresses, address)
	}
	for _, r := range network.Routes {
		route, err := parseRoute(r)
		if err != nil {
			return nil, fmt.Errorf("bad route to %q: %w", r.GetDestination(), err)
		}
		s.routes = append(s.routes, route)
	}
	slices.SortStableFunc(s.routes, func(a, b netlink.Route) int { return cmp.Compare(len(a.Gw), len(b.Gw)) })
	return s, nil
}

func parseRoute(r *wire.Route) (route netlink.Route, err error) {
	destination, err := netip.ParsePrefix(r.GetDestination())
	if err != nil {
		return route, err
	}
	route.Dst, route.Priority = toNet(destination.Masked()), int(r.Metric)
	ipv4 := destination.Addr().Is4()
	if route.Gw, err = parseIP(r.Gateway, ipv4); err != nil {
		return route, err
	}
	if route.Src, err = parseIP(r.Source, ipv4); err != nil {
		return route, err
	}
	if ipv4 && route.Gw == nil {
		route.Scope = netlink.SCOPE_LINK
	}
	if destination.Addr().IsLoopback() {
		route.Table = unix.RT_TABLE_LOCAL // Any other table would lose to the route for all of 127.0.0.0/8.
	}
	if !ipv4 && route.Priority == 0 {
		route.Priority = 1024 // This is the metric that the kernel would assign.
	}
	return route, nil
}

// parseIP returns nil for an empty string.
func parseIP(text string, ipv4 bool) (net.IP, error) {
	if text == "" {
		return nil, nil
	}
	addr, err := netip.ParseAddr(text)
	if err == nil && addr.Is4() != ipv4 {
		err = fmt.Errorf("%s is of the other address family", addr)
	}
	return addr.AsSlice(), err
}

func toNet(p netip.Prefix) *net.IPNet {
	return &net.IPNet{IP: p.Addr().AsSlice(), Mask: net.CIDRMask(p.Bits(), p.Addr().BitLen())}
}
