// Package control is the socket on which a sandbox's owner takes commands from other processes. Only root can connect.
package control

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"time"

	"github.com/containerd/errdefs"
	"github.com/containerd/ttrpc"

	"github.com/agentvm/agentvm/internal/sandbox/inventory"
	"github.com/agentvm/agentvm/internal/sys/rpc"
	"github.com/agentvm/agentvm/internal/sys/stored"
)

// The commands. The methods of sandbox.Sandbox describe them.
const (
	// Suspend takes the time to wake at, or zero for none.
	Suspend      rpc.Method[time.Time, rpc.Nothing]   = "Suspend"
	Detain       rpc.Method[rpc.Nothing, rpc.Nothing] = "Detain"
	Resume       rpc.Method[rpc.Nothing, rpc.Nothing] = "Resume"
	SaveTemplate rpc.Method[Template, rpc.Nothing]    = "SaveTemplate"
	// SetPolicy takes a policy's name, and returns notes for the operator.
	SetPolicy  rpc.Method[string, []string] = "SetPolicy"
	RoundTrips rpc.Method[rpc.Nothing, int] = "RoundTrips"
)

// The classes of the errors that callers act on. They pass through this socket and through containerd.
var (
	// ErrInUse refuses a suspend while a caller of the API waits for the sandbox.
	ErrInUse = errdefs.ErrUnavailable
	// ErrGuestRefused means that the guest would not be saved, for example because a process has a shared file open.
	ErrGuestRefused = errdefs.ErrAborted
	// ErrTooSmall refuses a clone whose limits do not fit the saved VM.
	ErrTooSmall = errdefs.ErrInvalidArgument
)

// Template names the template that a sandbox is saved as.
type Template struct {
	stored.Ref
	Replace bool
}

// withShortPath calls use with a name for path that fits in a socket address.
func withShortPath(path string, use func(*net.UnixAddr) error) error {
	dir, err := os.Open(filepath.Dir(path))
	if err != nil {
		return err
	}
	return errors.Join(use(&net.UnixAddr{Name: fmt.Sprintf("/proc/self/fd/%d/%s", dir.Fd(), filepath.Base(path))}), dir.Close())
}

// Listen serves until the listener is closed. Closing it leaves the socket's file in place.
func Listen(socket string, handlers rpc.Handlers) (net.Listener, error) {
	if err := errors.Join(os.MkdirAll(filepath.Dir(socket), 0o700), os.RemoveAll(socket)); err != nil {
		return nil, err
	}
	var listener *net.UnixListener
	if err := withShortPath(socket, func(address *net.UnixAddr) (err error) {
		listener, err = net.ListenUnix("unix", address)
		return err
	}); err != nil {
		return nil, err
	}
	listener.SetUnlinkOnClose(false)
	go rpc.Serve(listener, handlers)
	return listener, os.Chmod(socket, 0o600)
}

// Call sends one command. The sandbox completes it even if the caller gives up.
func Call[In, Out any](ctx context.Context, to inventory.Record, method rpc.Method[In, Out], in In) (out Out, err error) {
	if to.Users == 0 && to.Alive() { // Such a record is from a release whose socket does not speak ttrpc.
		shim, _ := os.Readlink(fmt.Sprintf("/proc/%d/exe", to.ShimPID))
		return out, fmt.Errorf("an older release started it: restart it, or use that release's command, %s", filepath.Join(filepath.Dir(shim), "agentvm"))
	}
	err = withShortPath(inventory.ControlSocket(to.Path), func(address *net.UnixAddr) error {
		conn, err := net.DialUnix("unix", nil, address)
		if err != nil {
			return errors.New("its shim does not answer")
		}
		client := ttrpc.NewClient(conn)
		defer client.Close() //nolint:errcheck // The answer has been read.
		if out, err = method.Call(ctx, client, in); errors.Is(err, rpc.ErrClosed) {
			return errors.New("its shim ended before it had answered")
		}
		return err
	})
	return out, err
}
