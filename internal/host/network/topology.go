package network

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire"
)

const loopbackIndex = 1

// topology is the links, addresses and routes that the container's network provider put in the namespace.
type topology struct {
	tap       netlink.Link
	all       []netlink.Link
	uplinks   []*netlink.LinkAttrs // up and with an address, oldest first
	addresses []netip.Prefix
	routes    []*wire.Route
}

// readTopology reads the namespace, and retries if a change interrupts the dump.
func readTopology(h *netlink.Handle) (*topology, error) {
	for attempt := 1; ; attempt++ {
		t := &topology{}
		err := t.readLinks(h)
		if err == nil && len(t.uplinks) > 0 {
			err = t.readRoutes(h)
		}
		if !errors.Is(err, netlink.ErrDumpInterrupted) || attempt == 10 {
			return t, err
		}
	}
}

func (t *topology) readLinks(h *netlink.Handle) (err error) {
	if t.all, err = h.LinkList(); err != nil {
		return fmt.Errorf("list links: %w", err)
	}
	addresses, err := h.AddrList(nil, netlink.FAMILY_ALL)
	if err != nil {
		return fmt.Errorf("list addresses: %w", err)
	}
	slices.SortFunc(t.all, func(a, b netlink.Link) int { return cmp.Compare(a.Attrs().Index, b.Attrs().Index) })
	for _, link := range t.all {
		attrs := link.Attrs()
		if attrs.Name == TapName {
			t.tap = link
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
			if !t.hasAddress(prefix.Addr()) {
				t.addresses = append(t.addresses, prefix)
			}
			if !slices.Contains(t.uplinks, attrs) {
				t.uplinks = append(t.uplinks, attrs)
			}
		}
	}
	return nil
}

// readRoutes mirrors the main table. The guest's copy only has to choose the
// right source address: the namespace routes each packet again.
func (t *topology) readRoutes(h *netlink.Handle) error {
	for _, family := range t.families() {
		routes, err := h.RouteList(nil, family)
		if err != nil {
			return fmt.Errorf("list routes: %w", err)
		}
		for _, r := range routes {
			if len(r.MultiPath) > 0 {
				r.LinkIndex, r.Gw = r.MultiPath[0].LinkIndex, r.MultiPath[0].Gw
			}
			destination := toPrefix(r.Dst)
			viaUplink := slices.ContainsFunc(t.uplinks, func(l *netlink.LinkAttrs) bool { return l.Index == r.LinkIndex })
			if r.Type != unix.RTN_UNICAST || !viaUplink || !routable(destination) {
				continue
			}
			route := &wire.Route{Destination: destination.String(), Metric: uint32(r.Priority)}
			if r.Gw != nil {
				route.Gateway = r.Gw.String()
			}
			if t.hasAddress(toAddr(r.Src)) {
				route.Source = r.Src.String()
			}
			// Of equal routes on several links the kernel uses the first.
			if !slices.ContainsFunc(t.routes, func(o *wire.Route) bool {
				return o.Destination == route.Destination && o.Metric == route.Metric
			}) {
				t.routes = append(t.routes, route)
			}
		}
	}
	return nil
}

// summary encodes everything that the namespace's routing depends on, so that Connect can detect a change.
func (t *topology) summary() string {
	text := fmt.Sprint(t.addresses, t.mtu())
	for _, link := range t.uplinks {
		text += fmt.Sprint(" ", link.Index, link.Name)
	}
	return text
}

func (t *topology) hasAddress(addr netip.Addr) bool {
	return slices.ContainsFunc(t.addresses, func(p netip.Prefix) bool { return p.Addr() == addr })
}

// families lists the address families that the container has an address in.
func (t *topology) families() (families []int) {
	for _, p := range t.addresses {
		families = append(families, nl.GetIPFamily(p.Addr().AsSlice()))
	}
	slices.Sort(families)
	return slices.Compact(families)
}

// mtu is the smallest MTU of the uplinks, so that the guest's packets fit them all.
func (t *topology) mtu() int {
	const tapMaximum = 65535 - 14
	mtu := tapMaximum
	for _, link := range t.uplinks {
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
