// Package network routes between a container's network namespace and its VM's
// tap, so that the guest holds the container's own addresses while netfilter in
// the namespace sees every packet.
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
)

const threadNamespace = "/proc/thread-self/ns/net"

var (
	errHostNetwork = errors.New("host networking is not supported: a VM cannot share the host's network stack")
	// ErrNotNamespace is what Open makes of any other file.
	ErrNotNamespace = errors.New("not a network namespace")
)

// Namespace is a sandbox's network namespace on the host. Call CreateTap before
// the VMM starts, Connect once the links are there, and Close after the VMM ends.
type Namespace struct {
	file *os.File
	// unguard is set if the namespace outlives the sandbox, so that changes must be undone.
	unguard func() error

	mu      sync.Mutex
	claimed bool // the tap is ours, and we hold the lock on file that says so
	closed  bool
	// The guest's link keeps the identity that it got first.
	name string
	mac  []byte
	// saved is nil until the routing is installed.
	saved []sysctl
	// routed is what the routing was last installed for.
	routed string
	// catcher is the port that connections to loopback are sent to, or 0.
	catcher uint16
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

// Open opens a namespace that someone else made, and changes nothing in it.
// unguard runs in it, once the tap is down, to undo what Connect's guard did.
func Open(path string, unguard func() error) (*Namespace, error) {
	// O_NONBLOCK, in case the path is a FIFO.
	file, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, fmt.Errorf("network namespace: %w", err)
	}
	if err := checkForeign(file); err != nil {
		_ = file.Close()
		return nil, fmt.Errorf("network namespace %s: %w", path, err)
	}
	return &Namespace{file: file, unguard: unguard}, nil
}

func checkForeign(file *os.File) error {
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

// Path names the namespace to other processes, until Close or this process's end.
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

// onThread calls enter and then fn on a locked thread. It brings the thread back
// instead of ending it, which would fire the parent-death signal of fn's children.
func onThread(enter, fn func() error) error {
	done := make(chan error, 1)
	go func() {
		err := errors.New("a function ended its goroutine inside a network namespace")
		defer func() { done <- err }()
		runtime.LockOSThread()
		if unix.Gettid() == os.Getpid() {
			// /proc/PID/ns/net is the main thread's. Holding it forces another.
			err = onThread(enter, fn)
			runtime.UnlockOSThread()
			return
		}
		err = visit(enter, fn)
	}()
	return <-done
}

// visit unlocks the thread only once it is home; otherwise it ends with its goroutine.
func visit(enter, fn func() error) error {
	home, err := os.Open(threadNamespace)
	if err != nil {
		return err
	}
	defer func() { _ = home.Close() }()
	if err = enter(); err != nil {
		err = fmt.Errorf("enter network namespace: %w", err)
	} else {
		err = fn()
	}
	if setns(home) == nil {
		runtime.UnlockOSThread()
	}
	return err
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

// lock marks the namespace as a live sandbox's, or reports that another has.
// The kernel drops the mark with its holder, however that ends.
func (n *Namespace) lock() (bool, error) {
	err := unix.Flock(int(n.file.Fd()), unix.LOCK_EX|unix.LOCK_NB)
	if err != nil && err != unix.EWOULDBLOCK {
		return false, fmt.Errorf("lock network namespace: %w", err)
	}
	return err == nil, nil
}

// Close lets go of the namespace. One from Open is first put back as it was,
// if CreateTap succeeded on this handle. Close can be repeated.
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

// Release undoes what a dead process did to the namespace at path. It leaves
// alone a namespace that is gone, has no tap of ours, or has a live sandbox.
func Release(path string, unguard func() error) error {
	n, err := Open(path, unguard)
	for _, nothing := range []error{fs.ErrNotExist, unix.ESRCH, ErrNotNamespace, errHostNetwork} {
		if errors.Is(err, nothing) {
			return nil
		}
	}
	if err != nil {
		return err
	}
	// A dying shim's connection can close a moment before its lock does.
	for range 20 {
		if n.claimed, err = n.lock(); n.claimed || err != nil {
			break
		}
		time.Sleep(10 * time.Millisecond)
	}
	return errors.Join(err, n.Close())
}

// Probe tries, in a namespace of its own, what the host's kernel must have for a sandbox's network.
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
