package netconf

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire"
)

// Apply makes the workloads' link match network, and leaves alone whatever already matches. A nil network removes the link. An
// invalid network changes nothing.
func (n *Netns) Apply(network *wire.Network) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	if err := n.apply(network); err != nil {
		return fmt.Errorf("configure the guest's network: %w", err)
	}
	return nil
}

func (n *Netns) apply(network *wire.Network) error {
	if network == nil {
		_, err := n.keepLink("")
		return err
	}
	want, err := parse(network)
	if err != nil {
		return err
	}
	link, err := n.keepLink(want.name)
	if err != nil {
		return err
	}
	// The link inherits a new MAC from the NIC, but its neighbour entries would keep the old MAC unless the link goes down.
	if link != nil && !bytes.Equal(link.Attrs().HardwareAddr, want.mac) {
		if err := n.inner.LinkSetDown(link); err != nil {
			return err
		}
	}
	if err := n.matchNIC(want); err != nil {
		return fmt.Errorf("set the NIC's MAC and MTU: %w", err)
	}
	if link == nil {
		link, err = n.createLink(want)
	} else {
		err = n.pruneLink(link, want)
	}
	if err == nil {
		err = n.inner.LinkSetUp(link)
	}
	if err != nil {
		return fmt.Errorf("link %s: %w", want.name, err)
	}
	for _, address := range want.addresses {
		if err := n.inner.AddrReplace(link, &address); err != nil {
			return fmt.Errorf("address %s: %w", address.IPNet, err)
		}
	}
	for _, route := range want.routes {
		route.LinkIndex = n.index
		err := n.inner.RouteReplace(&route)
		if route.Gw != nil && (errors.Is(err, unix.ENETUNREACH) || errors.Is(err, unix.EHOSTUNREACH)) {
			// No route leads to the gateway, so the original was "onlink".
			route.SetFlag(netlink.FLAG_ONLINK)
			err = n.inner.RouteReplace(&route)
		}
		if err != nil {
			return fmt.Errorf("route to %s: %w", route.Dst, err)
		}
	}
	return nil
}

// keepLink returns the workloads' link if it has this name, and otherwise deletes it.
func (n *Netns) keepLink(name string) (netlink.Link, error) {
	if n.index == 0 {
		return nil, nil
	}
	link, err := n.inner.LinkByIndex(n.index)
	switch {
	case errors.As(err, &netlink.LinkNotFoundError{}): // A privileged workload has deleted the link.
	case err != nil:
		return nil, err
	case link.Attrs().Name == name:
		return link, nil
	default:
		if err := n.inner.LinkDel(link); err != nil {
			return nil, err
		}
	}
	n.index = 0
	return nil, nil
}

// matchNIC sets the NIC's MAC and MTU first, because a passthru macvlan takes its parent's MAC and cannot exceed its MTU.
func (n *Netns) matchNIC(want *linkConfig) error {
	nic := n.nic.Attrs()
	if nic.MTU < want.mtu {
		if err := n.outer.LinkSetMTU(n.nic, want.mtu); err != nil {
			return err
		}
		nic.MTU = want.mtu
	}
	return n.outer.LinkSetHardwareAddr(n.nic, want.mac)
}

// createLink creates a macvlan inside the namespace. Moving the NIC there instead would wait for an RCU grace period.
func (n *Netns) createLink(want *linkConfig) (netlink.Link, error) {
	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.MTU = want.name, want.mtu
	attrs.ParentIndex, attrs.Namespace = n.nic.Attrs().Index, netlink.NsFd(n.file.Fd())
	if err := n.outer.LinkAdd(&netlink.Macvlan{LinkAttrs: attrs, Mode: netlink.MACVLAN_MODE_PASSTHRU}); err != nil {
		return nil, err
	}
	link, err := n.inner.LinkByName(want.name)
	if err != nil {
		return nil, err
	}
	n.index = link.Attrs().Index
	// Without ARP every frame goes to the link's own MAC, which the tap shares.
	if err := n.inner.LinkSetARPOff(link); err != nil {
		return nil, err
	}
	return link, onThread(func() error { return setns(n.file) }, func() error {
		return errors.Join(
			// The host's ICMP errors come from the container's address, which this link has too.
			setSysctl("ipv4", want.name, "accept_local", "1"),
			// Docker's resolver answers from 127.0.0.11. The host sends nothing to such an address.
			setSysctl("ipv4", want.name, "route_localnet", "1"),
			// No link-local address: the host could not route it.
			setSysctl("ipv6", want.name, "addr_gen_mode", "1"),
		)
	})
}

// pruneLink sets an existing link's MTU, and removes its unwanted routes and addresses.
func (n *Netns) pruneLink(link netlink.Link, want *linkConfig) error {
	if link.Attrs().MTU != want.mtu {
		if err := n.inner.LinkSetMTU(link, want.mtu); err != nil {
			return err
		}
	}
	routes, err := n.inner.RouteList(link, netlink.FAMILY_ALL)
	if err != nil {
		return err
	}
	for _, route := range routes {
		if slices.ContainsFunc(want.routes, func(w netlink.Route) bool {
			return sameNet(w.Dst, route.Dst) && w.Priority == route.Priority && w.Gw.Equal(route.Gw)
		}) {
			continue
		}
		route.Flags = 0 // The kernel reports flags that it does not accept.
		if err := n.inner.RouteDel(&route); err != nil && !errors.Is(err, unix.ESRCH) {
			return fmt.Errorf("delete the route to %s: %w", route.Dst, err)
		}
	}
	addresses, err := n.inner.AddrList(link, netlink.FAMILY_ALL)
	if err != nil {
		return err
	}
	for _, address := range addresses {
		if slices.ContainsFunc(want.addresses, func(w netlink.Addr) bool { return sameNet(w.IPNet, address.IPNet) }) {
			continue
		}
		// Deleting a primary address also deletes its secondary addresses.
		if err := n.inner.AddrDel(link, &address); err != nil && !errors.Is(err, unix.EADDRNOTAVAIL) {
			return fmt.Errorf("delete address %s: %w", address.IPNet, err)
		}
	}
	return nil
}

func sameNet(a, b *net.IPNet) bool {
	return a != nil && b != nil && a.IP.Equal(b.IP) && bytes.Equal(a.Mask, b.Mask)
}
