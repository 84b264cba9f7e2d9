package network

import (
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/host/nft"
	"github.com/agentvm/agentvm/internal/wire"
)

var (
	localhost = netip.AddrFrom4([4]byte{127, 0, 0, 1})
	// DockerResolver is where Docker answers DNS queries in the namespace, on a user-defined network.
	DockerResolver = netip.AddrFrom4([4]byte{127, 0, 0, 11})
)

// CatchLoopback returns a listener that receives every TCP connection to the namespace's 127.0.0.1, which is where containerd
// connects to forward a pod's ports. Call it before Connect.
func (n *Namespace) CatchLoopback() (listener *net.TCPListener, err error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if err := n.Do(func() error {
		listener, err = net.ListenTCP("tcp4", &net.TCPAddr{IP: localhost.AsSlice()})
		return err
	}); err != nil {
		return nil, fmt.Errorf("listen on the pod's loopback: %w", err)
	}
	n.loopbackPort = listener.Addr().(*net.TCPAddr).AddrPort().Port()
	return listener, nil
}

func addLoopbackRedirect(t nft.Table, port uint16) {
	rule := t.Hook("loopback", nftables.ChainTypeNAT, nftables.ChainHookOutput, nftables.ChainPriorityNATDest)
	rule(nft.Is(expr.MetaKeyL4PROTO, unix.IPPROTO_TCP), nft.Address(localhost, nft.Destination), nft.Part{
		&expr.Immediate{Register: 2, Data: binary.BigEndian.AppendUint16(nil, port)},
		&expr.NAT{Type: expr.NATTypeDestNAT, Family: unix.NFPROTO_IPV4, RegAddrMin: 1, RegProtoMin: 2, Specified: true},
	})
}

// RouteToDockerResolver adds a route that sends the guest's queries for DockerResolver through the tap. The egress policy then
// applies to them, and the gateway forwards them to Docker.
func RouteToDockerResolver(guest *wire.Network) {
	for _, address := range guest.GetAddresses() {
		if source := netip.MustParsePrefix(address).Addr(); source.Is4() {
			guest.Routes = append(guest.Routes, &wire.Route{Destination: DockerResolver.String() + "/32", Source: source.String()})
			return
		}
	}
}
