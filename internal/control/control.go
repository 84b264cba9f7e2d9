// Package control is how the agentvm command reaches a sandbox's shim, over a socket that only root can use.
package control

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"time"

	"github.com/agentvm/agentvm/internal/calls"
	"github.com/agentvm/agentvm/internal/stored"
)

// Nothing is the argument or answer of a call that has none.
type Nothing struct{}

// What a shim can be asked, beside a change of policy.
const (
	// Suspend takes the time to wake at, or zero for none.
	Suspend calls.Method[time.Time, Nothing] = "Suspend"
	// Detain is a suspend that the guest cannot refuse, and that neither it, a packet nor a set time ends.
	Detain       calls.Method[Nothing, Nothing]  = "Detain"
	Resume       calls.Method[Nothing, Nothing]  = "Resume"
	SaveTemplate calls.Method[Template, Nothing] = "SaveTemplate"
	// RoundTrips counts the exchanges with the guest that have had to wait for one another.
	RoundTrips calls.Method[Nothing, int] = "RoundTrips"
)

// Template is where a container is to be saved.
type Template struct {
	stored.Ref
	Replace bool
}

// shortPath calls use with a name for path that fits a socket's address.
func shortPath(path string, use func(*net.UnixAddr) error) error {
	dir, err := os.Open(filepath.Dir(path))
	if err != nil {
		return err
	}
	return errors.Join(use(&net.UnixAddr{Name: fmt.Sprintf("/proc/self/fd/%d/%s", dir.Fd(), filepath.Base(path))}), dir.Close())
}

// Listen serves until the listener is closed, which leaves the socket's file.
func Listen(socket string, handlers calls.Handlers) (net.Listener, error) {
	if err := errors.Join(os.MkdirAll(filepath.Dir(socket), 0o700), os.RemoveAll(socket)); err != nil {
		return nil, err
	}
	var listener *net.UnixListener
	if err := shortPath(socket, func(address *net.UnixAddr) (err error) {
		listener, err = net.ListenUnix("unix", address)
		return err
	}); err != nil {
		return nil, err
	}
	listener.SetUnlinkOnClose(false)
	go serve(listener, handlers)
	return listener, os.Chmod(socket, 0o600)
}

func serve(listener net.Listener, handlers calls.Handlers) {
	for {
		switch conn, err := listener.Accept(); {
		case err == nil:
			go calls.NewPeer(conn).Serve(handlers)
		case errors.Is(err, net.ErrClosed):
			return
		default:
			time.Sleep(100 * time.Millisecond) // The process is short of descriptors or memory, which may pass.
		}
	}
}

// Call makes one call. The shim sees it through, even if the caller gives up.
func Call[In, Out any](ctx context.Context, socket string, method calls.Method[In, Out], in In) (out Out, err error) {
	err = shortPath(socket, func(address *net.UnixAddr) error {
		conn, err := net.DialUnix("unix", nil, address)
		if err != nil {
			return errors.New("its shim does not answer")
		}
		defer conn.Close() //nolint:errcheck // The answer has been read.
		peer := calls.NewPeer(conn)
		go peer.Serve(nil)
		if out, err = method.Call(ctx, peer, in); errors.Is(err, calls.ErrClosed) {
			return errors.New("its shim ended before it had answered")
		}
		return err
	})
	return out, err
}
