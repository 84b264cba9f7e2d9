package firecracker

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/firecracker-microvm/firecracker-go-sdk/client/models"
	"github.com/firecracker-microvm/firecracker-go-sdk/client/operations"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/sys/thread"
	"github.com/agentvm/agentvm/internal/vm/driver"
	"github.com/agentvm/agentvm/internal/wire"
)

// Attach mounts the disk over the slot's empty file in the jail, and then has Firecracker open that path again.
func (v *vm) Attach(ctx context.Context, slot int, d driver.Disk) error {
	if err := v.mount(slot, d); err != nil {
		return fmt.Errorf("give the VMM the disk %s: %w", d, err)
	}
	return v.reopenDrive(ctx, wire.SlotName(slot))
}

func (v *vm) reopenDrive(ctx context.Context, name string) error {
	limiter := &models.RateLimiter{Bandwidth: tokenBucket(v.config.Rate.Bytes), Ops: tokenBucket(v.config.Rate.Operations)}
	_, err := v.api().PatchGuestDriveByID(&operations.PatchGuestDriveByIDParams{
		Context: ctx, DriveID: name, Body: &models.PartialDrive{DriveID: &name, PathOnHost: name, RateLimiter: limiter},
	})
	return err
}

// tokenBucket holds a fraction of a second's allowance, which keeps bursts short. A size of zero means no limit.
func tokenBucket(perSecond int64) *models.TokenBucket {
	const refillsPerSecond = 4
	size := (perSecond + refillsPerSecond - 1) / refillsPerSecond
	return &models.TokenBucket{Size: &size, RefillTime: new(int64(1000 / refillsPerSecond))}
}

// mount bind-mounts a disk into the jail, or unmounts the slot if d is empty. A hard link would not do, since disks are often on
// another filesystem. The mount is made in the VMM's mount namespace, which leaves the host nothing to clean up.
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
	return thread.Disposable(func() error {
		if err := errors.Join(unix.Unshare(unix.CLONE_FS), unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNS)); err != nil {
			return err
		}
		// The jail is this thread's root now.
		path := "/" + wire.SlotName(slot)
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
