package containerd

import (
	"context"
	"errors"
	"net"
	"time"

	"github.com/containerd/containerd/api/services/tasks/v1"

	"github.com/agentvm/agentvm/internal/api/backend"
	"github.com/agentvm/agentvm/internal/api/toolbox"
)

// DialPort tunnels through an exec and not the network, so it reaches the guest's loopback, and works without a network.
func (s *service) DialPort(ctx context.Context, ref backend.Ref, port int) (net.Conn, error) {
	e, err := s.startToolbox(context.WithoutCancel(ctx), ref, false)
	if err != nil {
		return nil, err
	}
	ctx, cancel := s.withCallTimeout(ctx, 0)
	defer cancel()
	stopTimer := context.AfterFunc(ctx, e.end)
	_, err = e.call(toolbox.Request{Op: toolbox.OpDial, Port: port}, nil)
	if !stopTimer() {
		err = context.Cause(ctx)
	}
	if err != nil {
		e.end()
		return nil, err
	}
	return &portConn{e, port}, nil
}

type portConn struct {
	*execution
	port int
}

// CloseWrite half-closes the connection, as on a TCP socket.
func (c *portConn) CloseWrite() error {
	ctx, cancel := c.s.withCallTimeout(c.ctx, 0)
	defer cancel()
	_, err := c.s.client.TaskService().CloseIO(ctx, &tasks.CloseIORequest{ContainerID: c.box.ID, ExecID: c.id, Stdin: true})
	return errors.Join(err, c.stdin.Close())
}

func (c *portConn) LocalAddr() net.Addr { return &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)} }
func (c *portConn) RemoteAddr() net.Addr {
	return &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: c.port}
}

func (c *portConn) SetDeadline(t time.Time) error {
	return errors.Join(c.SetReadDeadline(t), c.SetWriteDeadline(t))
}

func (c *portConn) SetReadDeadline(t time.Time) error  { return c.stdout.SetReadDeadline(t) }
func (c *portConn) SetWriteDeadline(t time.Time) error { return c.stdin.SetWriteDeadline(t) }
