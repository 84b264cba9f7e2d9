package network

import (
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/google/nftables/userdata"

	"github.com/agentvm/agentvm/internal/host/nft"
)

const (
	tableName = "agentvm"
	// savedChain is attached to no hook. Its rules' comments store the old sysctls, which then outlive the shim and disappear
	// with the namespace.
	savedChain = "saved-sysctls"
)

// installFilter replaces the agentvm table in one transaction.
func installFilter(addresses []netip.Prefix, saved []sysctl, loopbackPort uint16) error {
	return nft.With(tableName, func(t nft.Table) error {
		conn, table := t.Conn, t.Table
		conn.AddTable(table) // DelTable fails if the table is missing.
		conn.DelTable(table)
		conn.AddTable(table)
		addChains(t, addresses)
		if loopbackPort != 0 {
			addLoopbackRedirect(t, loopbackPort)
		}
		chain := conn.AddChain(&nftables.Chain{Table: table, Name: savedChain})
		for _, s := range saved {
			comment := userdata.AppendString(nil, userdata.TypeComment, s.key+" "+s.value)
			conn.AddRule(&nftables.Rule{Table: table, Chain: chain, Exprs: nft.Verdict(expr.VerdictContinue), UserData: comment})
		}
		if err := conn.Flush(); err != nil {
			return fmt.Errorf("install nftables rules (the host needs nf_tables with the inet family and conntrack marks): %w", err)
		}
		return nil
	})
}

// removeFilter passes the saved sysctls to restore, and then deletes the agentvm table.
func removeFilter(restore func([]sysctl) error) error {
	return nft.With(tableName, func(t nft.Table) error {
		conn, table := t.Conn, t.Table
		tables, err := conn.ListTablesOfFamily(table.Family)
		if err != nil || !slices.ContainsFunc(tables, func(t *nftables.Table) bool { return t.Name == tableName }) {
			return err
		}
		rules, err := conn.GetRules(table, &nftables.Chain{Name: savedChain})
		if err != nil {
			return err
		}
		var saved []sysctl
		for _, rule := range rules {
			comment, _ := userdata.GetString(rule.UserData, userdata.TypeComment)
			// Check the key: the namespace's administrator can write these comments, and may not be root on the host.
			key, value, ok := strings.Cut(comment, " ")
			if ok && filepath.IsLocal(key) && (strings.HasPrefix(filepath.Clean(key), "ipv") || isConntrackKey(key)) {
				saved = append(saved, sysctl{key, value})
			}
		}
		if err := restore(saved); err != nil {
			return err
		}
		conn.DelTable(table)
		return conn.Flush()
	})
}

func addChains(t nft.Table, addresses []netip.Prefix) {
	var (
		accept, drop    = nft.Verdict(expr.VerdictAccept), nft.Verdict(expr.VerdictDrop)
		guestConnection = nft.Connection(expr.CtKeyMARK, nft.GuestMark, true)
		claim           = setMark(&expr.Ct{Key: expr.CtKeyMARK, Register: 1}, &expr.Ct{Key: expr.CtKeyMARK, Register: 1, SourceRegister: true})
		sendToTap       = setMark(&expr.Meta{Key: expr.MetaKeyMARK, Register: 1}, &expr.Meta{Key: expr.MetaKeyMARK, Register: 1, SourceRegister: true})
	)

	// Drop forged source addresses before conntrack, so that they cannot change a connection's state.
	rule := t.Hook("source", nftables.ChainTypeFilter, nftables.ChainHookPrerouting, nftables.ChainPriorityRaw)
	rule(nft.NotFromTap, accept)
	for _, a := range addresses {
		rule(nft.Address(a.Addr(), nft.Source), accept)
	}
	rule(drop)

	rule = t.Hook("prerouting", nftables.ChainTypeFilter, nftables.ChainHookPrerouting, nftables.ChainPriorityMangle)
	rule(nft.FromTap, nft.FirstPacket, claim)
	rule(nft.FromTap, guestConnection, accept)
	rule(nft.FromTap, drop)
	// Neighbour discovery is untracked, so it matches none of these rules and stays in the namespace.
	for _, a := range addresses {
		rule(nft.FirstPacket, nft.Address(a.Addr(), nft.Destination), claim)
		rule(guestConnection, nft.Address(a.Addr(), nft.Destination), sendToTap, accept)
		// The namespace would answer a stray segment with a reset of the guest's connection.
		rule(nft.Connection(expr.CtKeySTATE, expr.CtStateBitINVALID, true), nft.Address(a.Addr(), nft.Destination), drop)
	}

	// The guest reaches a socket in the namespace only where a rule redirects it there.
	rule = t.Hook("input", nftables.ChainTypeFilter, nftables.ChainHookInput, nftables.ChainPriorityFilter)
	rule(nft.FromTap, nft.Connection(expr.CtKeySTATUS, nft.StatusDNAT, false), drop)

	// Forwarding must not make the namespace a router between its networks.
	rule = t.Hook("forward", nftables.ChainTypeFilter, nftables.ChainHookForward, nftables.ChainPriorityFilter)
	rule(nft.NotFromTap, nft.NotToTap, drop)

	// Route the namespace's ICMP errors, and its replies on redirected connections, to the guest.
	rule = t.Hook("output", nftables.ChainTypeRoute, nftables.ChainHookOutput, nftables.ChainPriorityMangle)
	for _, a := range addresses {
		rule(guestConnection, nft.Address(a.Addr(), nft.Destination), sendToTap)
	}
}

// setMark sets GuestMark and keeps the mark's other bits.
func setMark(load, store expr.Any) nft.Part {
	return nft.Part{load, nft.Bitwise(^uint32(nft.GuestMark), nft.GuestMark), store}
}
