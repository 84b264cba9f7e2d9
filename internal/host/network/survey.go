package network

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire"
)

const loopbackIndex = 1

// survey is what the container's network provider put in the namespace.
type survey struct {
	tap       netlink.Link
	all       []netlink.Link
	uplinks   []*netlink.LinkAttrs // up and with an address, oldest first
	addresses []netip.Prefix
	routes    []*wire.Route
}

// takeSurvey reads the namespace, again if it changed during the reading.
func takeSurvey(h *netlink.Handle) (*survey, error) {
	for attempt := 1; ; attempt++ {
		s := &survey{}
		err := s.readLinks(h)
		if err == nil && len(s.uplinks) > 0 {
			err = s.readRoutes(h)
		}
		if !errors.Is(err, netlink.ErrDumpInterrupted) || attempt == 10 {
			return s, err
		}
	}
}

func (s *survey) readLinks(h *netlink.Handle) (err error) {
	if s.all, err = h.LinkList(); err != nil {
		return fmt.Errorf("list links: %w", err)
	}
	addresses, err := h.AddrList(nil, netlink.FAMILY_ALL)
	if err != nil {
		return fmt.Errorf("list addresses: %w", err)
	}
	slices.SortFunc(s.all, func(a, b netlink.Link) int { return cmp.Compare(a.Attrs().Index, b.Attrs().Index) })
	for _, link := range s.all {
		attrs := link.Attrs()
		if attrs.Name == TapName {
			s.tap = link
			continue
		}
		if attrs.Index == loopbackIndex || attrs.Flags&net.FlagUp == 0 {
			continue
		}
		for _, a := range addresses {
			prefix := toPrefix(a.IPNet)
			if a.LinkIndex != attrs.Index || a.Flags&unix.IFA_F_DADFAILED != 0 || !routable(prefix) {
				continue
			}
			if !s.holds(prefix.Addr()) {
				s.addresses = append(s.addresses, prefix)
			}
			if !slices.Contains(s.uplinks, attrs) {
				s.uplinks = append(s.uplinks, attrs)
			}
		}
	}
	return nil
}

// readRoutes mirrors the main table. The guest's copy only has to choose the
// right source address: the namespace routes each packet again.
func (s *survey) readRoutes(h *netlink.Handle) error {
	for _, family := range s.families() {
		routes, err := h.RouteList(nil, family)
		if err != nil {
			return fmt.Errorf("list routes: %w", err)
		}
		for _, r := range routes {
			if len(r.MultiPath) > 0 {
				r.LinkIndex, r.Gw = r.MultiPath[0].LinkIndex, r.MultiPath[0].Gw
			}
			destination := toPrefix(r.Dst)
			viaUplink := slices.ContainsFunc(s.uplinks, func(l *netlink.LinkAttrs) bool { return l.Index == r.LinkIndex })
			if r.Type != unix.RTN_UNICAST || !viaUplink || !routable(destination) {
				continue
			}
			route := &wire.Route{Destination: destination.String(), Metric: uint32(r.Priority)}
			if r.Gw != nil {
				route.Gateway = r.Gw.String()
			}
			if s.holds(toAddr(r.Src)) {
				route.Source = r.Src.String()
			}
			// Of equal routes on several links the kernel uses the first.
			if !slices.ContainsFunc(s.routes, func(o *wire.Route) bool {
				return o.Destination == route.Destination && o.Metric == route.Metric
			}) {
				s.routes = append(s.routes, route)
			}
		}
	}
	return nil
}

// summary has all that the namespace's own routing depends on.
func (s *survey) summary() string {
	text := fmt.Sprint(s.addresses, s.mtu())
	for _, link := range s.uplinks {
		text += fmt.Sprint(" ", link.Index, link.Name)
	}
	return text
}

func (s *survey) holds(addr netip.Addr) bool {
	return slices.ContainsFunc(s.addresses, func(p netip.Prefix) bool { return p.Addr() == addr })
}

// families lists the address families that the container has an address in.
func (s *survey) families() []int {
	var families []int
	for _, p := range s.addresses {
		family := unix.AF_INET6
		if p.Addr().Is4() {
			family = unix.AF_INET
		}
		if !slices.Contains(families, family) {
			families = append(families, family)
		}
	}
	slices.Sort(families)
	return families
}

// mtu is the smallest of the uplinks', so that the guest's packets fit them all.
func (s *survey) mtu() int {
	const tapMaximum = 65535 - 14
	mtu := tapMaximum
	for _, link := range s.uplinks {
		mtu = min(mtu, link.MTU)
	}
	return mtu
}

// routable excludes IPv6 link-local prefixes, which the kernel never forwards.
func routable(p netip.Prefix) bool {
	return p.IsValid() && (p.Addr().Is4() || !p.Addr().IsLinkLocalUnicast())
}

func toAddr(ip net.IP) netip.Addr {
	addr, _ := netip.AddrFromSlice(ip)
	return addr.Unmap()
}

func toPrefix(n *net.IPNet) netip.Prefix {
	if n == nil {
		return netip.Prefix{}
	}
	bits, _ := n.Mask.Size()
	return netip.PrefixFrom(toAddr(n.IP), bits)
}
