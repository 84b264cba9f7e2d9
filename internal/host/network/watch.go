package network

import (
	"errors"
	"fmt"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// Watcher reports changes to a namespace's links, addresses and routes.
type Watcher struct {
	socket *os.File
	raw    syscall.RawConn
}

// Watch starts watching the namespace. The caller closes the Watcher.
func (n *Namespace) Watch() (*Watcher, error) { return watch(n.Do, unix.RTMGRP_LINK) }

// WatchNode listens for the changes that ReadNode would see, in the calling thread's namespace.
func WatchNode() (*Watcher, error) { return watch(func(open func() error) error { return open() }, 0) }

func watch(inNamespace func(func() error) error, groups uint32) (*Watcher, error) {
	groups |= unix.RTMGRP_IPV4_IFADDR | unix.RTMGRP_IPV6_IFADDR | unix.RTMGRP_IPV4_ROUTE | unix.RTMGRP_IPV6_ROUTE
	w := &Watcher{}
	if err := inNamespace(func() error {
		fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.NETLINK_ROUTE)
		if err != nil {
			return err
		}
		w.socket = os.NewFile(uintptr(fd), "netlink")
		w.raw, err = w.socket.SyscallConn()
		return errors.Join(err, unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: groups}))
	}); err != nil {
		w.Close()
		return nil, fmt.Errorf("watch the network namespace: %w", err)
	}
	return w, nil
}

// Wait blocks until there is a change that Take has not consumed. It returns false after Close.
func (w *Watcher) Wait() bool { return w.raw.Read(readable) == nil }

// Pending reports whether Wait would return at once.
func (w *Watcher) Pending() (pending bool) {
	_ = w.raw.Control(func(fd uintptr) { pending = readable(fd) }) // Nothing is pending after Close.
	return pending
}

func readable(fd uintptr) bool {
	ready, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
	return ready != 0
}

// Take reports whether anything has changed since it was last called. It does not wait.
func (w *Watcher) Take() (changed bool) {
	_ = w.raw.Control(func(fd uintptr) { // Nothing changes after Close.
		for {
			// ENOBUFS means that notifications were dropped, which also counts as a change.
			if _, err := unix.Read(int(fd), make([]byte, 1)); err != nil && err != unix.ENOBUFS {
				return
			}
			changed = true
		}
	})
	return changed
}

// Close stops watching, and can be repeated.
func (w *Watcher) Close() { _ = w.socket.Close() }
