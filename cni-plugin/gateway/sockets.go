package gateway

import (
	"net"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// tcpConn is a *net.TCPConn, except in the tests that run on a fake clock.
type tcpConn interface {
	net.Conn
	syscall.Conn
	CloseWrite() error
	SetLinger(seconds int) error
	SetKeepAliveConfig(net.KeepAliveConfig) error
}

// serverDialer sends keep-alive probes, because the guest's probes end at the gateway. A server that stops answering gets 15
// minutes, which is what Linux allows for unacknowledged data.
var serverDialer = net.Dialer{KeepAliveConfig: net.KeepAliveConfig{Enable: true, Idle: 15 * time.Second, Interval: 15 * time.Second, Count: 60}}

// Keep-alive probes to the guest. A paused or suspended VM answers none, so they allow the most misses that Linux does.
var (
	// idleProbes only keep the connection in the namespace's connection tracking.
	idleProbes = net.KeepAliveConfig{Enable: true, Idle: time.Hour, Interval: time.Hour, Count: 127}
	// halfClosedProbes provoke a reset from a guest that has closed its socket.
	halfClosedProbes = net.KeepAliveConfig{Enable: true, Idle: 15 * time.Second, Interval: 15 * time.Second, Count: 127}
)

// awaitGone is for a connection whose peer has finished sending. Such a peer may still be reading, or may have left,
// and only a reset tells which. awaitGone returns true after the reset, and false once done is closed.
func awaitGone(conn tcpConn, done <-chan struct{}) bool {
	for !isGone(conn) {
		select {
		case <-done:
			return false
		case <-time.After(time.Second):
		}
	}
	return true
}

func isGone(conn tcpConn) (gone bool) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return false
	}
	closed := raw.Control(func(fd uintptr) {
		info, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO)
		gone = err == nil && info.State == unix.BPF_TCP_CLOSE
	})
	return gone || closed != nil
}

// reset closes a connection so that its peer sees an error, and not an orderly end.
func reset(conn tcpConn) {
	_, _ = conn.SetLinger(0), conn.Close() // It may be closed already.
}
