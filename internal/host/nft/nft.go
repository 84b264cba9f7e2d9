// Package nft provides the building blocks of the nftables rules in a sandbox's network namespace.
package nft

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/binaryutil"
	"github.com/google/nftables/expr"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// TapName is the name of the VM's tap. It is the same for every sandbox, so that snapshots and the CNI plugin can refer to it.
// The "lo" prefix makes nerdctl and cAdvisor leave it out of their statistics, which would otherwise count each packet twice.
const TapName = "lo-agentvm"

// GuestMark is a mark bit. On a connection it means that the guest is an endpoint. On a packet it means "route to the tap".
const GuestMark = 0x10000

// Bits of a connection's status.
const (
	statusConfirmed = 1 << 3
	StatusDNAT      = 1 << 5
)

// Part is one match or action of a rule.
type Part = []expr.Any

// Matches that every table needs.
var (
	FromTap    = link(expr.MetaKeyIIFNAME, expr.CmpOpEq)
	NotFromTap = link(expr.MetaKeyIIFNAME, expr.CmpOpNeq)
	ToTap      = link(expr.MetaKeyOIFNAME, expr.CmpOpEq)
	NotToTap   = link(expr.MetaKeyOIFNAME, expr.CmpOpNeq)
	// These test the confirmed bit because "ct state new" lasts until the first reply, which would let the guest claim a
	// connection that a socket in the namespace had opened.
	FirstPacket = Connection(expr.CtKeySTATUS, statusConfirmed, false)
	LaterPacket = Connection(expr.CtKeySTATUS, statusConfirmed, true)
)

// Table is an inet table, and the connection whose transaction changes it.
type Table struct {
	Conn  *nftables.Conn
	Table *nftables.Table
}

// With runs fn with a connection to the calling thread's namespace.
func With(table string, fn func(Table) error) error {
	conn, err := nftables.New(nftables.AsLasting(), nftables.WithSockOptions(func(c *netlink.Conn) error {
		// The buffers must fit a whole transaction and its acknowledgements.
		_, _ = c.SetWriteBuffer(1<<20), c.SetReadBuffer(1<<20)
		return nil
	}))
	if err != nil {
		return fmt.Errorf("open nftables: %w", err)
	}
	// Close in the background: after a transaction, closing waits for an RCU grace period.
	defer func() { go func() { _ = conn.CloseLasting() }() }()
	return fn(Table{conn, &nftables.Table{Family: nftables.TableFamilyINet, Name: table}})
}

// Hook adds a base chain, or flushes an existing chain of that name, and returns a function that appends a rule to it.
func (t Table) Hook(name string, kind nftables.ChainType, hook *nftables.ChainHook, priority *nftables.ChainPriority) func(...Part) {
	c := t.Conn.AddChain(&nftables.Chain{Table: t.Table, Name: name, Type: kind, Hooknum: hook, Priority: priority})
	t.Conn.FlushChain(c)
	return func(parts ...Part) {
		t.Conn.AddRule(&nftables.Rule{Table: t.Table, Chain: c, Exprs: slices.Concat(parts...)})
	}
}

// Verdict ends a rule.
func Verdict(kind expr.VerdictKind) Part { return Part{&expr.Verdict{Kind: kind}} }

func link(key expr.MetaKey, op expr.CmpOp) Part {
	name := make([]byte, unix.IFNAMSIZ)
	copy(name, TapName)
	return Part{&expr.Meta{Key: key, Register: 1}, &expr.Cmp{Op: op, Register: 1, Data: name}}
}

// Is matches a one-byte meta field, such as the family or the protocol.
func Is(key expr.MetaKey, value byte) Part {
	return Part{&expr.Meta{Key: key, Register: 1}, &expr.Cmp{Op: expr.CmpOpEq, Register: 1, Data: []byte{value}}}
}

// Connection matches if a bit of a conntrack field is set or clear, as set says. Only the state field can match an untracked
// packet.
func Connection(key expr.CtKey, bit uint32, set bool) Part {
	return hasBit(&expr.Ct{Key: key, Register: 1}, bit, set)
}

// Marked matches if a bit of the packet's mark is set.
func Marked(bit uint32) Part {
	return hasBit(&expr.Meta{Key: expr.MetaKeyMARK, Register: 1}, bit, true)
}

func hasBit(load expr.Any, bit uint32, set bool) Part {
	op := expr.CmpOpEq
	if set {
		op = expr.CmpOpNeq
	}
	return Part{load, Bitwise(bit, 0), &expr.Cmp{Op: op, Register: 1, Data: make([]byte, 4)}}
}

// Bitwise masks the first register, and then flips bits in it.
func Bitwise(mask, xor uint32) expr.Any {
	native := binaryutil.NativeEndian
	return &expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 4, Mask: native.PutUint32(mask), Xor: native.PutUint32(xor)}
}

// AddressField selects the source or the destination address of an IP header.
type AddressField uint32

// The fields are in header order, which LoadAddress relies on.
const (
	Source AddressField = iota
	Destination
)

// LoadAddress matches a family, and puts one of the packet's addresses in the first register.
func LoadAddress(family byte, field AddressField) Part {
	first, size := uint32(8), uint32(16)
	if family == unix.NFPROTO_IPV4 {
		first, size = 12, 4
	}
	return append(Is(expr.MetaKeyNFPROTO, family),
		&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseNetworkHeader, Offset: first + uint32(field)*size, Len: size})
}

// Address matches one of the packet's addresses.
func Address(addr netip.Addr, field AddressField) Part {
	family := byte(unix.NFPROTO_IPV6)
	if addr.Is4() {
		family = unix.NFPROTO_IPV4
	}
	return append(LoadAddress(family, field), &expr.Cmp{Op: expr.CmpOpEq, Register: 1, Data: addr.AsSlice()})
}
