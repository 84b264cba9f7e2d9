package firecracker

import (
	"bufio"
	"context"
	"fmt"
	"net"
	"strings"
	"time"

	"github.com/agentvm/agentvm/internal/wire"
)

// retryInterval paces the connection attempts while a guest boots. A restored guest is already listening.
const retryInterval = 25 * time.Millisecond

// connect dials one of the VMM's sockets and runs handshake, if any, until both succeed. Firecracker logs a line when its API is
// up, which triggers the next attempt at once.
func (v *vm) connect(ctx context.Context, socket string, handshake func(*net.UnixConn) error) (*net.UnixConn, error) {
	ctx, cancel := v.process.Watch(ctx)
	defer cancel()
	for {
		conn, err := v.jail.dial(socket)
		if err == nil {
			if handshake == nil || closeOnCancel(ctx, conn, func() error { return handshake(conn) }) == nil {
				return conn, nil
			}
			_ = conn.Close()
		}
		select {
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		case <-v.process.Wrote():
		case <-time.After(retryInterval):
		}
	}
}

// closeOnCancel runs exchange, and interrupts it by closing conn if ctx ends.
func closeOnCancel(ctx context.Context, conn net.Conn, exchange func() error) error {
	stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
	err := exchange()
	if !stop() {
		return context.Cause(ctx)
	}
	return err
}

func (v *vm) Dial(ctx context.Context) (*net.UnixConn, error) {
	return v.connect(ctx, vsockSocket, func(conn *net.UnixConn) error {
		if _, err := fmt.Fprintf(conn, "CONNECT %d\n", wire.VsockPort); err != nil {
			return err
		}
		// The agent sends nothing until it has read a channel number, so the buffer cannot swallow its bytes.
		reply, err := bufio.NewReaderSize(conn, 32).ReadSlice('\n')
		if err == nil && !strings.HasPrefix(string(reply), "OK ") {
			return fmt.Errorf("vsock answered %q", reply)
		}
		return err
	})
}
