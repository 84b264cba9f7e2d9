// Package network routes between a container's network namespace and its VM's tap, so that the guest uses the container's
// addresses while netfilter in the namespace sees every packet.
package network

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"runtime"
	"sync"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/sys/filelock"
	"github.com/agentvm/agentvm/internal/sys/thread"
)

const threadNamespace = "/proc/thread-self/ns/net"

var (
	errHostNetwork = errors.New("host networking is not supported: a VM cannot share the host's network stack")
	// ErrNotNamespace is returned by Open for a file that is not a network namespace.
	ErrNotNamespace = errors.New("not a network namespace")
)

// Namespace is a sandbox's network namespace on the host. Call CreateTap before
// the VMM starts, Connect once the links are there, and Close after the VMM ends.
type Namespace struct {
	file *os.File
	// unguard removes the rules that Connect's guard added. It is set only for a namespace that outlives the sandbox.
	unguard func() error

	// The fields below are guarded by mu.
	mu      sync.Mutex
	claimed bool // this sandbox owns the tap, and holds the flock on file
	closed  bool
	// name and mac identify the guest's link. They come from the first uplink and never change.
	name string
	mac  []byte
	// saved holds the original sysctls. It is nil until the routing is installed.
	saved []sysctl
	// installedFor is the summary of the topology that the routing was last installed for.
	installedFor string
	// loopbackPort is the port that connections to loopback are redirected to, or 0.
	loopbackPort uint16
}

// New makes a namespace with loopback up. It lasts while it is open or a process is in it.
func New() (*Namespace, error) {
	n := &Namespace{}
	err := onThread(func() error { return unix.Unshare(unix.CLONE_NEWNET) }, func() (err error) {
		if err := netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: loopbackIndex}}); err != nil {
			return err
		}
		n.file, err = os.Open(threadNamespace)
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("create network namespace: %w", err)
	}
	return n, nil
}

// Open opens an existing namespace without changing it. At cleanup, unguard runs in the namespace once the tap is down, to undo
// what Connect's guard did.
func Open(path string, unguard func() error) (*Namespace, error) {
	// O_NONBLOCK, in case the path is a FIFO.
	file, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, fmt.Errorf("network namespace: %w", err)
	}
	if err := checkJoinable(file); err != nil {
		_ = file.Close()
		return nil, fmt.Errorf("network namespace %s: %w", path, err)
	}
	return &Namespace{file: file, unguard: unguard}, nil
}

func checkJoinable(file *os.File) error {
	var st unix.Statfs_t
	if err := unix.Fstatfs(int(file.Fd()), &st); err != nil || st.Type != unix.NSFS_MAGIC {
		return ErrNotNamespace
	}
	if kind, err := unix.IoctlRetInt(int(file.Fd()), unix.NS_GET_NSTYPE); err != nil || kind != unix.CLONE_NEWNET {
		return ErrNotNamespace
	}
	theirs, err := file.Stat()
	if err != nil {
		return err
	}
	ours, err := os.Stat("/proc/self/ns/net")
	if err != nil {
		return err
	}
	if os.SameFile(theirs, ours) {
		return errHostNetwork
	}
	return nil
}

// Path returns a path by which other processes can open the namespace, until Close or this process's exit.
func (n *Namespace) Path() string {
	return fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), n.file.Fd())
}

// Do runs fn on a thread inside the namespace. Sockets and processes that fn
// creates belong to the namespace; goroutines that it starts do not.
func (n *Namespace) Do(fn func() error) error {
	return onThread(func() error { return setns(n.file) }, fn)
}

func setns(file *os.File) error {
	conn, err := file.SyscallConn()
	if err != nil {
		return err
	}
	closed := conn.Control(func(fd uintptr) { err = unix.Setns(int(fd), unix.CLONE_NEWNET) })
	return errors.Join(closed, err)
}

// onThread calls enter and then fn on a locked thread. It returns the thread to its original namespace for reuse, because the
// thread's exit would send the parent-death signal to fn's children.
func onThread(enter, fn func() error) error {
	return thread.Disposable(func() error {
		original, err := os.Open(threadNamespace)
		if err != nil {
			return err
		}
		defer original.Close() //nolint:errcheck // It is only a handle.
		if err = enter(); err != nil {
			err = fmt.Errorf("enter network namespace: %w", err)
		} else {
			err = fn()
		}
		if setns(original) == nil {
			runtime.UnlockOSThread()
		}
		return err
	})
}

// configure runs fn inside the namespace, with one routing socket for all its requests.
func (n *Namespace) configure(fn func(*netlink.Handle) error) error {
	return n.Do(func() error {
		h, err := netlink.NewHandle(unix.NETLINK_ROUTE)
		if err != nil {
			return err
		}
		defer h.Close()
		return fn(h)
	})
}

// Close releases the namespace. If it came from Open and CreateTap succeeded, Close first undoes all changes. Close can be
// repeated.
func (n *Namespace) Close() error {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.closed {
		return nil
	}
	n.closed = true
	var err error
	if n.unguard != nil && n.claimed {
		err = n.configure(n.undo)
	}
	// A child between fork and exec shares the descriptor, and so the lock.
	_ = unix.Flock(int(n.file.Fd()), unix.LOCK_UN)
	return errors.Join(err, n.file.Close())
}

// Release undoes the changes that a dead process made to the namespace at path. It does nothing if the namespace is gone,
// contains no agentvm tap, or belongs to a live sandbox.
func Release(path string, unguard func() error) error {
	n, err := Open(path, unguard)
	for _, harmless := range []error{fs.ErrNotExist, unix.ESRCH, ErrNotNamespace, errHostNetwork} {
		if errors.Is(err, harmless) {
			return nil
		}
	}
	if err != nil {
		return err
	}
	// A dying shim may still hold the lock for a moment after its connection has closed.
	err = filelock.Within(n.file, 200*time.Millisecond)
	n.claimed = err == nil
	return errors.Join(ignore(err, unix.EWOULDBLOCK), n.Close())
}

// Probe checks, in a temporary namespace, that the host's kernel supports everything a sandbox's network needs.
func Probe(guard func() error) error {
	n, err := New()
	if err != nil {
		return err
	}
	if err = n.CreateTap(os.Geteuid()); err == nil {
		err = n.Do(func() error { return errors.Join(installFilter(nil, nil, 0), guard()) })
	}
	return errors.Join(err, n.Close())
}
