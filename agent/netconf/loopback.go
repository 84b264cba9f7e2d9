package netconf

import (
	"net"
	"net/netip"
)

// DialLoopback connects to a port in the namespace, by IPv4 or else by IPv6.
func (n *Netns) DialLoopback(port uint16) (conn *net.TCPConn, err error) {
	err = onThread(func() error { return setns(n.file) }, func() (err error) {
		for _, addr := range []netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1}), netip.IPv6Loopback()} {
			if conn, err = net.DialTCP("tcp", nil, net.TCPAddrFromAddrPort(netip.AddrPortFrom(addr, port))); err == nil {
				break
			}
		}
		return err
	})
	return conn, err
}
