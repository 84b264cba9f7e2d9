package toolbox

import (
	"io"
	"net"
	"net/netip"
	"os"
)

// dial connects to a port on each of the sandbox's addresses in turn, starting with loopback.
func (c *call) dial() (Reply, error) {
	addresses, err := net.InterfaceAddrs()
	if err != nil {
		return Reply{}, err
	}
	for _, address := range addresses {
		prefix, err := netip.ParsePrefix(address.String())
		if err != nil {
			continue
		}
		conn, err := net.DialTCP("tcp", nil, net.TCPAddrFromAddrPort(netip.AddrPortFrom(prefix.Addr(), uint16(c.Port))))
		if err != nil {
			continue
		}
		c.afterReply = func() error {
			go func() {
				_, _ = io.Copy(conn, os.Stdin) // The other direction reports a failure.
				_ = conn.CloseWrite()
			}()
			_, err := io.Copy(os.Stdout, conn)
			return err
		}
		return Reply{}, nil
	}
	return Reply{}, fail(Unreachable, "nothing listens on port %d", c.Port)
}
