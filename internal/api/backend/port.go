package backend

import (
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/agentvm/agentvm/internal/api/toolbox"
)

// DialPort goes through an exec, and not the network, so it reaches the guest's loopback, and a sandbox that has no network.
func (s *service) DialPort(ctx context.Context, ref Ref, port int) (net.Conn, error) {
	if port < 1 || port > 65535 {
		return nil, fmt.Errorf("%w: a port is from 1 to 65535", ErrInvalid)
	}
	e, err := s.startSteward(context.WithoutCancel(ctx), ref, false)
	if err != nil {
		return nil, err
	}
	ctx, cancel := s.bounded(ctx, 0)
	defer cancel()
	inTime := context.AfterFunc(ctx, e.end)
	_, err = e.call(toolbox.Request{Op: toolbox.OpDial, Port: port}, nil)
	if !inTime() {
		err = context.Cause(ctx)
	}
	if err != nil {
		e.end()
		return nil, err
	}
	return &portConn{e, port}, nil
}

type portConn struct {
	e    *execution
	port int
}

func (c *portConn) Read(p []byte) (int, error)  { return c.e.stdout.Read(p) }
func (c *portConn) Write(p []byte) (int, error) { return c.e.stdin.Write(p) }

// CloseWrite is as for TCP.
func (c *portConn) CloseWrite() error { return c.e.closeStdin() }

func (c *portConn) Close() error {
	c.e.end()
	return nil
}

func (c *portConn) LocalAddr() net.Addr { return &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)} }
func (c *portConn) RemoteAddr() net.Addr {
	return &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: c.port}
}

func (c *portConn) SetDeadline(t time.Time) error {
	return errors.Join(c.SetReadDeadline(t), c.SetWriteDeadline(t))
}

func (c *portConn) SetReadDeadline(t time.Time) error  { return c.e.stdout.SetReadDeadline(t) }
func (c *portConn) SetWriteDeadline(t time.Time) error { return c.e.stdin.SetWriteDeadline(t) }
