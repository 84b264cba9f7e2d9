package network

import (
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"

	"github.com/google/nftables"
	"github.com/google/nftables/binaryutil"
	"github.com/google/nftables/expr"
	"github.com/google/nftables/userdata"
	mdnetlink "github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

const (
	tableName = "agentvm"
	// savedChain is on no hook. Its comments hold the old sysctls, where they
	// outlive the shim and end with the namespace.
	savedChain = "saved-sysctls"

	// Bits of a connection's status.
	statusConfirmed = 1 << 3
	statusDNAT      = 1 << 5
)

// withNftables runs fn with a connection to the calling thread's namespace.
func withNftables(fn func(*nftables.Conn, *nftables.Table) error) error {
	conn, err := nftables.New(nftables.AsLasting(), nftables.WithSockOptions(func(c *mdnetlink.Conn) error {
		// A whole transaction, and then its echo, must fit.
		_, _ = c.SetWriteBuffer(1<<20), c.SetReadBuffer(1<<20)
		return nil
	}))
	if err != nil {
		return fmt.Errorf("open nftables: %w", err)
	}
	// After a transaction, closing waits for an RCU grace period.
	defer func() { go func() { _ = conn.CloseLasting() }() }()
	return fn(conn, &nftables.Table{Family: nftables.TableFamilyINet, Name: tableName})
}

// installFilter replaces our table in one transaction.
func installFilter(addresses []netip.Prefix, saved []sysctl) error {
	return withNftables(func(conn *nftables.Conn, table *nftables.Table) error {
		conn.AddTable(table) // so that there is one to delete
		conn.DelTable(table)
		conn.AddTable(table)
		addChains(conn, table, addresses)
		chain := conn.AddChain(&nftables.Chain{Table: table, Name: savedChain})
		for _, s := range saved {
			comment := userdata.AppendString(nil, userdata.TypeComment, s.key+" "+s.value)
			conn.AddRule(&nftables.Rule{Table: table, Chain: chain, Exprs: verdict(expr.VerdictContinue), UserData: comment})
		}
		if err := conn.Flush(); err != nil {
			return fmt.Errorf("install nftables rules (the host needs nf_tables with the inet family and conntrack marks): %w", err)
		}
		return nil
	})
}

// removeFilter hands the saved sysctls to restore, then deletes our table.
func removeFilter(restore func([]sysctl) error) error {
	return withNftables(func(conn *nftables.Conn, table *nftables.Table) error {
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
			// Whoever administers the namespace can write here, and is not host root.
			if key, value, ok := strings.Cut(comment, " "); ok && filepath.IsLocal(key) && strings.HasPrefix(filepath.Clean(key), "ipv") {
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

func addChains(conn *nftables.Conn, table *nftables.Table, addresses []netip.Prefix) {
	chain := func(name string, kind nftables.ChainType, hook *nftables.ChainHook, priority *nftables.ChainPriority) func(...[]expr.Any) {
		c := conn.AddChain(&nftables.Chain{Table: table, Name: name, Type: kind, Hooknum: hook, Priority: priority})
		return func(parts ...[]expr.Any) {
			conn.AddRule(&nftables.Rule{Table: table, Chain: c, Exprs: slices.Concat(parts...)})
		}
	}
	var (
		accept, drop = verdict(expr.VerdictAccept), verdict(expr.VerdictDrop)
		fromTap      = link(expr.MetaKeyIIFNAME, expr.CmpOpEq)
		notFromTap   = link(expr.MetaKeyIIFNAME, expr.CmpOpNeq)
		notToTap     = link(expr.MetaKeyOIFNAME, expr.CmpOpNeq)
		guests       = connection(expr.CtKeyMARK, guestMark, true)
		// "ct state new" lasts until a reply, and would let the guest claim a
		// connection that a socket in the namespace had begun.
		firstPacket = connection(expr.CtKeySTATUS, statusConfirmed, false)
		claim       = setMark(&expr.Ct{Key: expr.CtKeyMARK, Register: 1}, &expr.Ct{Key: expr.CtKeyMARK, Register: 1, SourceRegister: true})
		sendToTap   = setMark(&expr.Meta{Key: expr.MetaKeyMARK, Register: 1}, &expr.Meta{Key: expr.MetaKeyMARK, Register: 1, SourceRegister: true})
	)

	// Ahead of conntrack, so that a forged packet changes no connection's state.
	rule := chain("source", nftables.ChainTypeFilter, nftables.ChainHookPrerouting, nftables.ChainPriorityRaw)
	rule(notFromTap, accept)
	for _, a := range addresses {
		rule(address(a.Addr(), source), accept)
	}
	rule(drop)

	rule = chain("prerouting", nftables.ChainTypeFilter, nftables.ChainHookPrerouting, nftables.ChainPriorityMangle)
	rule(fromTap, firstPacket, claim)
	rule(fromTap, guests, accept)
	rule(fromTap, drop)
	// Neighbour discovery is untracked, so it matches nothing below and stays here.
	for _, a := range addresses {
		rule(firstPacket, address(a.Addr(), destination), claim)
		rule(guests, address(a.Addr(), destination), sendToTap, accept)
		// The namespace would answer a stray segment with a reset of the guest's connection.
		rule(connection(expr.CtKeySTATE, expr.CtStateBitINVALID, true), address(a.Addr(), destination), drop)
	}

	// The guest reaches a socket in the namespace only where a rule redirects it there.
	rule = chain("input", nftables.ChainTypeFilter, nftables.ChainHookInput, nftables.ChainPriorityFilter)
	rule(fromTap, connection(expr.CtKeySTATUS, statusDNAT, false), drop)

	// Forwarding must not make the namespace a router between its networks.
	rule = chain("forward", nftables.ChainTypeFilter, nftables.ChainHookForward, nftables.ChainPriorityFilter)
	rule(notFromTap, notToTap, drop)

	// The namespace's ICMP errors, and replies on redirected connections.
	rule = chain("output", nftables.ChainTypeRoute, nftables.ChainHookOutput, nftables.ChainPriorityMangle)
	for _, a := range addresses {
		rule(guests, address(a.Addr(), destination), sendToTap)
	}
}

func verdict(kind expr.VerdictKind) []expr.Any {
	return []expr.Any{&expr.Verdict{Kind: kind}}
}

// link compares a packet's input or output link with the tap.
func link(key expr.MetaKey, op expr.CmpOp) []expr.Any {
	name := make([]byte, unix.IFNAMSIZ)
	copy(name, TapName)
	return []expr.Any{&expr.Meta{Key: key, Register: 1}, &expr.Cmp{Op: op, Register: 1, Data: name}}
}

// connection matches if a bit of a conntrack field is set, or is clear. Only the
// state can match a packet that has no connection.
func connection(key expr.CtKey, bit uint32, set bool) []expr.Any {
	op := expr.CmpOpEq
	if set {
		op = expr.CmpOpNeq
	}
	return []expr.Any{&expr.Ct{Key: key, Register: 1}, bitwise(bit, 0), &expr.Cmp{Op: op, Register: 1, Data: make([]byte, 4)}}
}

// setMark sets our bit and keeps the others.
func setMark(load, store expr.Any) []expr.Any {
	return []expr.Any{load, bitwise(^uint32(guestMark), guestMark), store}
}

func bitwise(mask, xor uint32) expr.Any {
	native := binaryutil.NativeEndian
	return &expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 4, Mask: native.PutUint32(mask), Xor: native.PutUint32(xor)}
}

// addressField is a position in an IP header, in which the source comes first.
type addressField uint32

const (
	source addressField = iota
	destination
)

func address(addr netip.Addr, field addressField) []expr.Any {
	family, first := byte(unix.NFPROTO_IPV6), uint32(8)
	if addr.Is4() {
		family, first = unix.NFPROTO_IPV4, 12
	}
	size := uint32(addr.BitLen() / 8)
	return []expr.Any{
		&expr.Meta{Key: expr.MetaKeyNFPROTO, Register: 1},
		&expr.Cmp{Op: expr.CmpOpEq, Register: 1, Data: []byte{family}},
		&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseNetworkHeader, Offset: first + uint32(field)*size, Len: size},
		&expr.Cmp{Op: expr.CmpOpEq, Register: 1, Data: addr.AsSlice()},
	}
}
