package rootfs

import (
	"io/fs"
	"math/bits"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/sys/sparse"
	"github.com/agentvm/agentvm/internal/wire"
	"github.com/agentvm/agentvm/rootfs/disk"
)

// UnlimitedSize returns the size of a disk in dir that can grow as far as the host's filesystem allows. It is a power of two, so
// that the boot cache needs few entries.
func UnlimitedSize(dir string) (int64, error) {
	var host unix.Statfs_t
	if err := unix.Statfs(dir, &host); err != nil {
		return 0, &fs.PathError{Op: "statfs", Path: dir, Err: err}
	}
	size := min(max(host.Blocks*uint64(host.Bsize), 1<<30), uint64(disk.MaxSize))
	return 1 << bits.Len64(size-1), nil
}

// RoomOf returns how far a disk's file can grow, or nil if that is unknown.
func RoomOf(path string) *wire.Room {
	var host unix.Statfs_t
	if unix.Statfs(filepath.Dir(path), &host) != nil || host.Blocks == 0 {
		return nil
	}
	return &wire.Room{Allocated: sparse.Used(path), Free: int64(host.Bavail) * host.Bsize}
}
