// Package rules is the nftables table that holds back a guest's traffic until the shim has judged it.
//
// The rules know no policy. The first packet of each connection from the tap waits in a queue, and comes back with a
// mark that sends it on, or to the gateway. Without a mark it is refused, and without a listener it is dropped. Every
// rule matches the tap, so the table does nothing to a container that has none.
//
// Every function works on the network namespace of the calling thread.
package rules

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/google/nftables/xt"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/host/nft"
)

const (
	tableName = "agentvm_egress"

	// Queue is the netfilter queue in which first packets wait for a verdict.
	Queue = 2670
	// HoldQueue is where packets for a suspended guest wait. While nothing listens there, they pass.
	HoldQueue = 2671
	// ProxyPort is where the gateway's proxy listens, outside any range of ephemeral ports.
	ProxyPort = 961
	// DNSPort is where the gateway's DNS server listens.
	DNSPort = 963

	// maxQueued is how many connections a second may ask the shim for a verdict, whatever the policy.
	maxQueued = 5000
)

// The packet marks with which a verdict routes a first packet.
const (
	Refuse = 0
	Direct = nft.GuestMark << iota
	ToProxy
	ToDNS
	// Cut is the conntrack mark of a connection that is no longer allowed.
	Cut
)

var (
	accept, drop = nft.Verdict(expr.VerdictAccept), nft.Verdict(expr.VerdictDrop)
	isTCP        = nft.Is(expr.MetaKeyL4PROTO, unix.IPPROTO_TCP)
)

// Install adds or renews the rules. bytesPerSecond limits each direction, unless it is zero.
func Install(bytesPerSecond uint64) error {
	return install(func(t nft.Table) { addLimits(t, bytesPerSecond) })
}

// install adds the rules, and whatever more adds, in one transaction.
func install(more func(nft.Table)) (err error) {
	// Some kernels lack nftables' queue expression, and have only the NFQUEUE target of iptables.
	for _, queue := range []queuer{nativeQueue, iptablesQueue} {
		err = nft.With(tableName, func(t nft.Table) error {
			t.Conn.AddTable(t.Table)
			addChains(t, queue)
			more(t)
			return t.Conn.Flush()
		})
		if !errors.Is(err, unix.ENOENT) {
			break
		}
	}
	if err != nil {
		return fmt.Errorf("install the egress rules (the host needs nf_tables with nat, reject, limit and queue): %w", err)
	}
	return nil
}

// queuer returns an expression that sends a packet to a queue. With bypass, packets pass while the queue has no listener.
type queuer func(number uint16, bypass bool) expr.Any

func nativeQueue(number uint16, bypass bool) expr.Any {
	if bypass {
		return &expr.Queue{Num: number, Flag: expr.QueueFlagBypass}
	}
	return &expr.Queue{Num: number}
}

func iptablesQueue(number uint16, bypass bool) expr.Any {
	info := binary.NativeEndian.AppendUint16(nil, number)
	if !bypass {
		return &expr.Target{Name: "NFQUEUE", Info: new(xt.Unknown(info))}
	}
	// Revision 2 adds the count of queues, and the flag.
	info = binary.NativeEndian.AppendUint16(binary.NativeEndian.AppendUint16(info, 1), 1)
	return &expr.Target{Name: "NFQUEUE", Rev: 2, Info: new(xt.Unknown(info))}
}

func addChains(t nft.Table, queue queuer) {
	// This priority comes after the namespace's routing rules have marked the connection, and before any NAT.
	rule := t.Hook("ask", nftables.ChainTypeFilter, nftables.ChainHookPrerouting, nftables.ChainPriorityRef(-140))
	rule(nft.NotFromTap, accept)
	rule(nft.LaterPacket, accept)
	rule(nft.Part{&expr.Limit{Type: expr.LimitTypePkts, Rate: maxQueued, Burst: maxQueued, Unit: expr.LimitTimeSecond}, queue(Queue, false)})
	rule(drop)

	// A redirect needs an address on the tap, which has none. DNAT to the guest's address works, since the namespace shares it.
	rule = t.Hook("to-gateway", nftables.ChainTypeNAT, nftables.ChainHookPrerouting, nftables.ChainPriorityRef(-130))
	for _, family := range []byte{unix.NFPROTO_IPV4, unix.NFPROTO_IPV6} {
		for _, to := range [][2]uint32{{ToProxy, ProxyPort}, {ToDNS, DNSPort}} {
			rule(nft.FromTap, nft.Marked(to[0]), nft.LoadAddress(family, nft.Source), nft.Part{
				&expr.Immediate{Register: 2, Data: binary.BigEndian.AppendUint16(nil, uint16(to[1]))},
				&expr.NAT{Type: expr.NATTypeDestNAT, Family: uint32(family), RegAddrMin: 1, RegProtoMin: 2, Specified: true},
			})
		}
	}

	rule = t.Hook("refuse", nftables.ChainTypeFilter, nftables.ChainHookForward, nftables.ChainPriorityFilter)
	rule(nft.NotFromTap, nft.NotToTap, accept)
	rule(nft.NotFromTap, nft.FirstPacket, accept)
	rule(nft.FirstPacket, nft.Marked(Direct), accept)
	rule(nft.LaterPacket, nft.Connection(expr.CtKeyMARK, Cut, false), accept)
	rule(isTCP, nft.Part{&expr.Reject{Type: unix.NFT_REJECT_TCP_RST}})
	rule(nft.Part{&expr.Reject{Type: unix.NFT_REJECT_ICMPX_UNREACH, Code: unix.NFT_REJECT_ICMPX_ADMIN_PROHIBITED}})

	rule = t.Hook("hold", nftables.ChainTypeFilter, nftables.ChainHookPostrouting, nftables.ChainPriorityRef(10))
	rule(nft.ToTap, nft.Marked(nft.GuestMark), nft.Part{queue(HoldQueue, true)})
}

// addLimits limits bandwidth at the tap, which direct and proxied connections both cross.
func addLimits(t nft.Table, bytesPerSecond uint64) {
	upload := t.Hook("upload", nftables.ChainTypeFilter, nftables.ChainHookPrerouting, nftables.ChainPriorityRef(-250))
	download := t.Hook("download", nftables.ChainTypeFilter, nftables.ChainHookPostrouting, nftables.ChainPriorityFilter)
	if bytesPerSecond == 0 {
		return
	}
	const largestPacket = 64 << 10
	over := nft.Part{&expr.Limit{Type: expr.LimitTypePktBytes, Rate: bytesPerSecond, Burst: largestPacket, Unit: expr.LimitTimeSecond, Over: true}}
	upload(nft.FromTap, over, drop)
	download(nft.ToTap, over, drop)
}
