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

// Connect routes the namespace's addresses to the tap, brings the tap up, and returns the guest's network configuration, or nil
// if there is only loopback. Call it again when links come or go. guard runs in the namespace with its addresses, before any
// packet can pass.
func (n *Namespace) Connect(guard func([]netip.Prefix) error) (*wire.Network, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	var guest *wire.Network
	err := n.configure(func(h *netlink.Handle) error {
		t, err := readTopology(h)
		switch {
		case err != nil:
			return err
		case len(t.uplinks) == 0 && n.saved == nil:
			return nil
		case len(t.uplinks) == 0:
			n.installedFor = ""
			return installFilter(nil, n.saved, n.loopbackPort)
		case t.tap == nil || !n.claimed:
			return errors.New("this sandbox has no tap in the namespace")
		}
		if n.name == "" {
			n.name, n.mac = t.uplinks[0].Name, t.uplinks[0].HardwareAddr
			if len(n.mac) != 6 {
				n.mac = t.tap.Attrs().HardwareAddr
			}
		}
		guest = &wire.Network{Name: n.name, Mac: slices.Clone(n.mac), Mtu: uint32(t.mtu()), Routes: t.routes}
		for _, address := range t.addresses {
			guest.Addresses = append(guest.Addresses, address.String())
		}
		if t.summary() == n.installedFor {
			return nil
		}
		if err = guard(t.addresses); err == nil {
			err = n.install(h, t)
		}
		if err == nil {
			n.installedFor = t.summary()
		}
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("connect the VM's network: %w", err)
	}
	return guest, nil
}

// install adds the filter first. The filter protects the tap and records the old sysctls, so Release can clean up after a crash
// at any later step.
func (n *Namespace) install(h *netlink.Handle, t *topology) error {
	wanted, affected := namespaceSysctls(t)
	saved, err := saveSysctls(n.saved, affected)
	if err != nil {
		return err
	}
	if err := installFilter(t.addresses, saved, n.loopbackPort); err != nil {
		return err
	}
	n.saved = saved
	if err := setSysctls(append(wanted, tapSysctls(t)...)); err != nil {
		return err
	}
	for _, family := range t.families() {
		if err := divert(h, family); err != nil {
			return fmt.Errorf("add routing rules: %w", err)
		}
	}
	if err := bringUpTap(h, t.tap, n.mac, t.mtu()); err != nil {
		return fmt.Errorf("bring up %s: %w", TapName, err)
	}
	// The kernel takes routes only through a link that is up.
	for _, family := range t.families() {
		everything := &net.IPNet{IP: net.IPv6zero, Mask: net.CIDRMask(0, 128)}
		if family == unix.AF_INET {
			everything = &net.IPNet{IP: net.IPv4zero, Mask: net.CIDRMask(0, 32)}
		}
		if err := h.RouteReplace(&netlink.Route{Dst: everything, LinkIndex: t.tap.Attrs().Index, Table: guestTable}); err != nil {
			return fmt.Errorf("route to %s: %w", TapName, err)
		}
	}
	return nil
}

// rules returns the kernel's default rule for the local table, and the two rules that replace it so that a marked packet reaches
// the tap although its destination is local.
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

// divert and undivert keep a rule for the local table in place at every step. The marked rule is added first and removed last,
// because it tells undivert that there is something to undo.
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

// undo restores the namespace using only the state recorded in it, so it also works after a crash. The tap is deleted last,
// because it shows that there is something to undo.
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
	// Take the tap down first, so that a VMM that is still running is never unfiltered.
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
