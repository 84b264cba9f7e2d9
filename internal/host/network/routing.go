package network

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/host/nft"
	"github.com/agentvm/agentvm/internal/wire"
)

// guestTable is the routing table that leads to the tap.
const guestTable = 0xa6e

// Connect routes the namespace's addresses to the tap, brings the tap up, and
// returns what the guest must hold: nil if there is only loopback. Call it
// again when links come or go. guard runs in the namespace, with its addresses,
// before a packet can pass.
func (n *Namespace) Connect(guard func([]netip.Prefix) error) (*wire.Network, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	var guest *wire.Network
	err := n.configure(func(h *netlink.Handle) error {
		s, err := takeSurvey(h)
		switch {
		case err != nil:
			return err
		case len(s.uplinks) == 0 && n.saved == nil:
			return nil
		case len(s.uplinks) == 0:
			n.routed = ""
			return installFilter(nil, n.saved, n.catcher)
		case s.tap == nil || !n.claimed:
			return errors.New("this sandbox has no tap in the namespace")
		}
		if n.name == "" {
			n.name, n.mac = s.uplinks[0].Name, s.uplinks[0].HardwareAddr
			if len(n.mac) != 6 {
				n.mac = s.tap.Attrs().HardwareAddr
			}
		}
		guest = &wire.Network{Name: n.name, Mac: slices.Clone(n.mac), Mtu: uint32(s.mtu()), Routes: s.routes}
		for _, address := range s.addresses {
			guest.Addresses = append(guest.Addresses, address.String())
		}
		if s.summary() == n.routed {
			return nil
		}
		if err = guard(s.addresses); err == nil {
			err = n.install(h, s)
		}
		if err == nil {
			n.routed = s.summary()
		}
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("connect the VM's network: %w", err)
	}
	return guest, nil
}

// install starts with the filter. That guards the tap and records the old
// sysctls, so a process that dies at any later step can be cleaned up after.
func (n *Namespace) install(h *netlink.Handle, s *survey) error {
	wanted, affected := namespaceSysctls(s)
	saved, err := saveSysctls(n.saved, affected)
	if err != nil {
		return err
	}
	if err := installFilter(s.addresses, saved, n.catcher); err != nil {
		return err
	}
	n.saved = saved
	if err := setSysctls(append(wanted, tapSysctls(s)...)); err != nil {
		return err
	}
	for _, family := range s.families() {
		if err := divert(h, family); err != nil {
			return fmt.Errorf("add routing rules: %w", err)
		}
	}
	if err := raiseTap(h, s.tap, n.mac, s.mtu()); err != nil {
		return fmt.Errorf("bring up %s: %w", TapName, err)
	}
	// The kernel takes routes only through a link that is up.
	for _, family := range s.families() {
		everything := &net.IPNet{IP: net.IPv6zero, Mask: net.CIDRMask(0, 128)}
		if family == unix.AF_INET {
			everything = &net.IPNet{IP: net.IPv4zero, Mask: net.CIDRMask(0, 32)}
		}
		if err := h.RouteReplace(&netlink.Route{Dst: everything, LinkIndex: s.tap.Attrs().Index, Table: guestTable}); err != nil {
			return fmt.Errorf("route to %s: %w", TapName, err)
		}
	}
	return nil
}

// rules returns the kernel's own first rule, and the two that replace it so that
// a marked packet reaches the tap although its address is local.
func rules(family int) (stock, marked, local *netlink.Rule) {
	rule := func(priority, table int) *netlink.Rule {
		r := netlink.NewRule()
		r.Family, r.Priority, r.Table = family, priority, table
		return r
	}
	stock, marked, local = rule(0, unix.RT_TABLE_LOCAL), rule(1, guestTable), rule(2, unix.RT_TABLE_LOCAL)
	stock.Protocol = unix.RTPROT_KERNEL
	marked.Mark, marked.Mask = nft.GuestMark, new(uint32(nft.GuestMark))
	return stock, marked, local
}

// divert and undivert keep a rule for the local table in place at every step.
// The marked rule comes first and goes last, as the sign that the rest is ours.
func divert(h *netlink.Handle, family int) error {
	stock, marked, local := rules(family)
	for _, rule := range []*netlink.Rule{marked, local} {
		if err := ignore(h.RuleAdd(rule), unix.EEXIST); err != nil {
			return err
		}
	}
	return ignore(h.RuleDel(stock), unix.ENOENT)
}

func undivert(h *netlink.Handle, family int) error {
	stock, marked, local := rules(family)
	present, err := h.RuleList(family)
	if err != nil {
		return ignore(err, unix.EAFNOSUPPORT)
	}
	if !slices.ContainsFunc(present, func(r netlink.Rule) bool { return r.Family == family && r.Table == guestTable }) {
		return nil
	}
	if err := ignore(h.RuleAdd(stock), unix.EEXIST); err != nil {
		return err
	}
	if err := ignore(h.RuleDel(local), unix.ENOENT); err != nil {
		return err
	}
	return h.RuleDel(marked)
}

// undo puts the namespace back, from nothing but what the namespace records.
// The tap is the sign that there is work to do, so it goes last.
func (n *Namespace) undo(h *netlink.Handle) error {
	tap, err := h.LinkByName(TapName)
	if errors.As(err, &netlink.LinkNotFoundError{}) {
		return nil
	}
	if err != nil {
		return fmt.Errorf("look for %s: %w", TapName, err)
	}
	if tap.Type() != "tuntap" {
		return nil
	}
	// A VMM that is still running must not outlast the filter.
	if err = h.LinkSetDown(tap); err == nil {
		err = errors.Join(undivert(h, unix.AF_INET), undivert(h, unix.AF_INET6), removeFilter(setSysctls), n.unguard())
	}
	if err == nil {
		err = h.LinkDel(tap)
	}
	if err != nil {
		return fmt.Errorf("restore network namespace: %w", err)
	}
	return nil
}

func ignore(err, harmless error) error {
	if errors.Is(err, harmless) {
		return nil
	}
	return err
}
