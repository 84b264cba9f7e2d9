package network

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Node describes the host's networks. Both lists are sorted, and omit link-local and multicast entries.
type Node struct {
	Addresses []netip.Addr
	// Links is the prefixes that the host reaches without a router.
	Links []netip.Prefix
}

// ReadNode reads the calling thread's network namespace, and retries if a change interrupts the dump.
func ReadNode() (n Node, err error) {
	h, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return n, fmt.Errorf("read the node's networks: %w", err)
	}
	defer h.Close()
	for range 10 {
		n, err = readNode(h)
		if !errors.Is(err, netlink.ErrDumpInterrupted) {
			break
		}
	}
	if err != nil {
		return n, fmt.Errorf("read the node's networks: %w", err)
	}
	n.Addresses = slices.DeleteFunc(n.Addresses, func(a netip.Addr) bool { return !a.IsGlobalUnicast() })
	n.Links = slices.DeleteFunc(n.Links, func(p netip.Prefix) bool { return !p.Addr().IsGlobalUnicast() || isCatchAll(p) })
	slices.SortFunc(n.Addresses, netip.Addr.Compare)
	slices.SortFunc(n.Links, netip.Prefix.Compare)
	return Node{slices.Compact(n.Addresses), slices.Compact(n.Links)}, nil
}

func readNode(h *netlink.Handle) (n Node, err error) {
	links, err := h.LinkList()
	if err != nil {
		return n, err
	}
	// A route into a tunnel has no gateway, although it may lead anywhere.
	tunnels := map[int]bool{}
	for _, link := range links {
		attrs := link.Attrs()
		tunnels[attrs.Index] = attrs.Flags&net.FlagPointToPoint != 0
	}
	addresses, err := h.AddrList(nil, netlink.FAMILY_ALL)
	if err != nil {
		return n, err
	}
	for _, a := range addresses {
		prefix := toPrefix(a.IPNet)
		n.Addresses, n.Links = append(n.Addresses, prefix.Addr()), append(n.Links, prefix.Masked())
	}
	// The routes add what no address shows: prefixes that a router advertises, each pod's route, and anycast addresses.
	everyTable := &netlink.Route{Table: unix.RT_TABLE_UNSPEC}
	err = h.RouteListFilteredIter(netlink.FAMILY_ALL, everyTable, netlink.RT_FILTER_TABLE, func(r netlink.Route) bool {
		prefix, isLocal := toPrefix(r.Dst), r.Type == unix.RTN_LOCAL || r.Type == unix.RTN_ANYCAST
		switch {
		case isLocal && prefix.IsSingleIP():
			n.Addresses = append(n.Addresses, prefix.Addr())
		case isLocal, r.Type == unix.RTN_UNICAST && r.LinkIndex != 0 && r.Gw == nil && r.Via == nil && !tunnels[r.LinkIndex]:
			n.Links = append(n.Links, prefix)
		}
		return true
	})
	return n, err
}

// isCatchAll recognises the prefixes that stand in for a default route, such as 128.0.0.0/1 and 2000::/3.
func isCatchAll(p netip.Prefix) bool { return p.Bits() < 8 || p.Addr().Is6() && p.Bits() < 16 }
