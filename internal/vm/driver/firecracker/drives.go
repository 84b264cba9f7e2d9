package firecracker

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/vm/driver"
	"github.com/agentvm/agentvm/internal/wire"
)

// driveName is also an empty file in the jail, which a disk is mounted over.
func driveName(slot int) string { return wire.SlotName(slot) }

func (v *vm) Attach(ctx context.Context, slot int, d driver.Disk) error {
	if err := v.mount(slot, d); err != nil {
		return fmt.Errorf("give the VMM the disk %s: %w", d, err)
	}
	// A bucket of size zero is no limit. A small one keeps a burst short.
	const refillsPerSecond = 4
	bucket := func(perSecond int64) object {
		return object{"size": (perSecond + refillsPerSecond - 1) / refillsPerSecond, "refill_time": 1000 / refillsPerSecond}
	}
	return v.call(ctx, "PATCH", "/drives/"+driveName(slot), object{
		"drive_id": driveName(slot), "path_on_host": driveName(slot),
		"rate_limiter": object{"bandwidth": bucket(v.config.Rate.Bytes), "ops": bucket(v.config.Rate.Operations)},
	})
}

// mount works in the VMM's own mount namespace. A disk is often on another filesystem than the jail, and this way the host
// has no mount to clean up.
func (v *vm) mount(slot int, d driver.Disk) error {
	namespace, err := os.Open(fmt.Sprintf("/proc/%d/ns/mnt", v.process.PID()))
	if err != nil {
		return err
	}
	defer namespace.Close() //nolint:errcheck // It is only a handle.
	if v.process.Exited() {
		return v.process.Err()
	}
	tree := -1
	if d != "" {
		if tree, err = v.detachedMount(string(d), wire.IsWritableSlot(slot)); err != nil {
			return err
		}
		defer unix.Close(tree) //nolint:errcheck // It is only a path.
	}
	return onSpareThread(func() error {
		if err := errors.Join(unix.Unshare(unix.CLONE_FS), unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNS)); err != nil {
			return err
		}
		// The jail is this thread's root now.
		path := "/" + driveName(slot)
		if d == "" {
			return unix.Unmount(path, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW)
		}
		return unix.MoveMount(tree, "", unix.AT_FDCWD, path, unix.MOVE_MOUNT_F_EMPTY_PATH)
	})
}

func (v *vm) detachedMount(path string, writable bool) (int, error) {
	attr := unix.MountAttr{Attr_set: unix.MOUNT_ATTR_NODEV | unix.MOUNT_ATTR_NOSUID | unix.MOUNT_ATTR_NOEXEC, Propagation: unix.MS_PRIVATE}
	if !writable {
		attr.Attr_set |= unix.MOUNT_ATTR_RDONLY
	} else if err := os.Chown(path, v.config.UID, v.config.UID); err != nil {
		return -1, err
	}
	tree, err := unix.OpenTree(unix.AT_FDCWD, path, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err != nil {
		return -1, err
	}
	if err := unix.MountSetattr(tree, "", unix.AT_EMPTY_PATH, &attr); err != nil {
		return -1, errors.Join(err, unix.Close(tree))
	}
	return tree, nil
}

// onSpareThread runs fn on a thread that ends with it, so fn may change the thread for good.
func onSpareThread(fn func() error) error {
	done := make(chan error)
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() != os.Getpid() {
			done <- fn()
			return
		}
		// The main thread cannot end. Holding it forces another.
		defer runtime.UnlockOSThread()
		done <- onSpareThread(fn)
	}()
	return <-done
}
