package share

import (
	"slices"

	"golang.org/x/sys/unix"
)

// IsGenerated reports whether a type of filesystem is one whose files the host's kernel makes up as they are read. Most
// of those report no size, and a guest's kernel would take them for empty.
func IsGenerated(filesystem int64) bool {
	return slices.Contains([]int64{
		unix.PROC_SUPER_MAGIC, unix.SYSFS_MAGIC, unix.CGROUP_SUPER_MAGIC, unix.CGROUP2_SUPER_MAGIC, unix.DEBUGFS_MAGIC,
		unix.TRACEFS_MAGIC, unix.SECURITYFS_MAGIC,
	}, filesystem)
}
