// Package redirect finds the original destination of a connection that netfilter has redirected to a local listener.
package redirect

import (
	"encoding/binary"
	"net"
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Destination asks conntrack where a connection was going before it was redirected.
func Destination(conn *net.TCPConn) (destination netip.AddrPort, err error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return destination, err
	}
	level, first, size := unix.SOL_IPV6, 8, 16
	if conn.LocalAddr().(*net.TCPAddr).IP.To4() != nil {
		level, first, size = unix.SOL_IP, 4, 4
	}
	var sockaddr [unix.SizeofSockaddrInet6]byte
	length := uint32(len(sockaddr))
	var errno unix.Errno
	err = raw.Control(func(fd uintptr) {
		_, _, errno = unix.Syscall6(unix.SYS_GETSOCKOPT, fd, uintptr(level), unix.SO_ORIGINAL_DST,
			uintptr(unsafe.Pointer(&sockaddr)), uintptr(unsafe.Pointer(&length)), 0)
	})
	if errno != 0 {
		return destination, errno
	}
	addr, _ := netip.AddrFromSlice(sockaddr[first : first+size])
	return netip.AddrPortFrom(addr, binary.BigEndian.Uint16(sockaddr[2:])), err
}
