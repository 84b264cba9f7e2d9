// Package netconf gives the workloads' network namespace in the guest the link, addresses and routes that the host asks for.
package netconf

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"runtime"
	"sync"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

const (
	bootName = "eth0"
	// nicName frees "eth0" for the workloads' link, because the kernel also checks a new link's name in the creator's namespace.
	nicName = "agentvm-nic"

	threadNamespace = "/proc/thread-self/ns/net"
)

// Netns is the workloads' network namespace.
type Netns struct {
	mu           sync.Mutex // serializes Apply and Replace
	file         *os.File
	outer, inner *netlink.Handle // the agent's namespace, and this one
	nic          netlink.Link
	index        int // the index of the workloads' link, or 0
}

// Prepare creates the namespace, with only loopback, and bind-mounts it at path. It also renames and prepares the NIC. Nothing
// here depends on the container, so it can precede the boot cache. /proc must be mounted. A failure is fatal to the guest.
func Prepare(path string) (_ *Netns, err error) {
	n := &Netns{}
	if n.outer, err = netlink.NewHandle(unix.NETLINK_ROUTE); err != nil {
		return nil, fmt.Errorf("open netlink: %w", err)
	}
	if err := n.prepareNIC(); err != nil {
		return nil, fmt.Errorf("prepare the VM's NIC %s: %w", bootName, err)
	}
	unshare := func() error { return unix.Unshare(unix.CLONE_NEWNET) }
	if err := onThread(unshare, func() error { return n.adopt(path) }); err != nil {
		return nil, fmt.Errorf("create network namespace %s: %w", path, err)
	}
	return n, nil
}

func (n *Netns) prepareNIC() (err error) {
	if n.nic, err = n.outer.LinkByName(bootName); err != nil {
		return err
	}
	if err := n.outer.LinkSetName(n.nic, nicName); err != nil {
		return err
	}
	if err := setSysctl("ipv6", nicName, "disable_ipv6", "1"); err != nil {
		return err
	}
	// The macvlan would turn this on anyway, but later, while a container is starting.
	if err := n.outer.SetPromiscOn(n.nic); err != nil {
		return err
	}
	return n.outer.LinkSetUp(n.nic)
}

// adopt makes the calling thread's namespace the workloads' namespace.
func (n *Netns) adopt(path string) (err error) {
	if n.file, err = os.Open(threadNamespace); err != nil {
		return err
	}
	if n.inner, err = netlink.NewHandle(unix.NETLINK_ROUTE); err != nil {
		return err
	}
	lo, err := n.inner.LinkByName("lo")
	if err != nil {
		return err
	}
	if err := n.inner.LinkSetUp(lo); err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	if err := os.WriteFile(path, nil, 0o444); err != nil {
		return err
	}
	return unix.Mount(threadNamespace, path, "", unix.MS_BIND, "")
}

// Replace makes the namespace at path the workloads' namespace. It must be called before any Apply.
func (n *Netns) Replace(path string) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	n.inner.Close()
	file, n.file = n.file, file
	return errors.Join(file.Close(), onThread(func() error { return setns(n.file) }, func() (err error) {
		n.inner, err = netlink.NewHandle(unix.NETLINK_ROUTE)
		return err
	}))
}

// DialLoopback connects to a loopback port in the namespace, over IPv4 or else over IPv6.
func (n *Netns) DialLoopback(port uint16) (conn *net.TCPConn, err error) {
	err = onThread(func() error { return setns(n.file) }, func() (err error) {
		for _, addr := range []netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1}), netip.IPv6Loopback()} {
			if conn, err = net.DialTCP("tcp", nil, net.TCPAddrFromAddrPort(netip.AddrPortFrom(addr, port))); err == nil {
				break
			}
		}
		return err
	})
	return conn, err
}

// onThread calls enter and then fn on a locked thread, and returns the thread to its original namespace.
func onThread(enter, fn func() error) error {
	done := make(chan error, 1)
	go func() {
		runtime.LockOSThread()
		home, err := os.Open(threadNamespace)
		if err != nil {
			done <- err
			return
		}
		if err = enter(); err == nil {
			err = fn()
		}
		// A thread that cannot return stays locked, so it runs nothing else.
		if setns(home) == nil {
			runtime.UnlockOSThread()
		}
		done <- errors.Join(err, home.Close())
	}()
	return <-done
}

func setns(file *os.File) error {
	return unix.Setns(int(file.Fd()), unix.CLONE_NEWNET)
}

// setSysctl sets a link's option in the calling thread's namespace. A link whose MTU is too small has no IPv6 options.
func setSysctl(family, link, option, value string) error {
	err := os.WriteFile(filepath.Join("/proc/sys/net", family, "conf", link, option), []byte(value), 0)
	if family == "ipv6" && errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}
