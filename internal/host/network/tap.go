package network

import (
	"errors"
	"fmt"
	"os"
	"syscall"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/host/nft"
	"github.com/agentvm/agentvm/internal/sys/filelock"
)

// TapName is the name of the VM's tap in the namespace.
const TapName = nft.TapName

// CreateTap locks the namespace, clears whatever a dead sandbox left there, and creates the tap. The tap starts down, and a VMM
// that runs as uid can open it by name.
func (n *Namespace) CreateTap(uid int) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.claimed {
		return errors.New("create tap: this sandbox already has one")
	}
	// The lock marks the namespace as in use. The kernel releases it however this process exits.
	if err := filelock.Within(n.file, 0); errors.Is(err, unix.EWOULDBLOCK) {
		return fmt.Errorf("network namespace %s already belongs to another sandbox: two VMs cannot hold the same addresses", n.file.Name())
	} else if err != nil {
		return err
	}
	err := n.configure(func(h *netlink.Handle) error {
		if err := n.undo(h); err != nil {
			return err
		}
		return createTap(uid)
	})
	if err != nil {
		_ = unix.Flock(int(n.file.Fd()), unix.LOCK_UN)
		return fmt.Errorf("create tap %s: %w", TapName, err)
	}
	n.claimed = true
	return nil
}

func createTap(uid int) error {
	// A child forked now would inherit the descriptor, and keep the tap's only queue busy until its exec.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	fd, err := attachTap(unix.IFF_TUN_EXCL)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(fd) }()
	if err := unix.IoctlSetInt(fd, unix.TUNSETOWNER, uid); err != nil {
		return fmt.Errorf("give it to uid %d: %w", uid, err)
	}
	return unix.IoctlSetInt(fd, unix.TUNSETPERSIST, 1)
}

// OpenTap opens the tap for a VMM whose user may not open /dev/net/tun.
func (n *Namespace) OpenTap() (tap *os.File, err error) {
	err = n.Do(func() error {
		fd, err := attachTap(0)
		if err == nil {
			tap = os.NewFile(uintptr(fd), TapName)
		}
		return err
	})
	return tap, err
}

func attachTap(flags uint16) (int, error) {
	request, err := unix.NewIfreq(TapName)
	if err != nil {
		return -1, err
	}
	request.SetUint16(unix.IFF_TAP | unix.IFF_NO_PI | unix.IFF_VNET_HDR | flags)
	fd, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return -1, fmt.Errorf("open /dev/net/tun: %w", err)
	}
	if err := unix.IoctlIfreq(fd, unix.TUNSETIFF, request); err != nil {
		return -1, errors.Join(err, unix.Close(fd))
	}
	return fd, nil
}

// bringUpTap brings the tap up with the MAC address of the guest's link. With ARP off, a link sends every frame to its own address,
// so the two ends need no neighbour discovery.
func bringUpTap(h *netlink.Handle, tap netlink.Link, mac []byte, mtu int) error {
	if tap.Attrs().MTU != mtu {
		if err := h.LinkSetMTU(tap, mtu); err != nil {
			return err
		}
	}
	if tap.Attrs().RawFlags&unix.IFF_UP != 0 {
		return nil
	}
	if err := h.LinkSetHardwareAddr(tap, mac); err != nil {
		return err
	}
	if err := h.LinkSetARPOff(tap); err != nil {
		return err
	}
	return h.LinkSetUp(tap)
}
