package fileserver

import (
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/sys/syscalls"
)

// filterSystemCalls refuses all but what serving files needs. So there are no new sockets, processes, mounts or
// namespaces, and no open_by_handle_at.
func filterSystemCalls() error {
	return syscalls.Allow([]uint32{
		unix.SYS_STATX, unix.SYS_FSTAT, unix.SYS_NEWFSTATAT, unix.SYS_FSTATFS, unix.SYS_OPENAT, unix.SYS_OPENAT2,
		unix.SYS_PREAD64, unix.SYS_PWRITEV2, unix.SYS_LSEEK, unix.SYS_GETDENTS64, unix.SYS_READLINKAT, unix.SYS_MKDIRAT,
		unix.SYS_MKNODAT, unix.SYS_SYMLINKAT, unix.SYS_LINKAT, unix.SYS_UNLINKAT, unix.SYS_RENAMEAT2, unix.SYS_FCHMODAT,
		unix.SYS_FCHOWNAT, unix.SYS_UTIMENSAT, unix.SYS_FTRUNCATE, unix.SYS_FALLOCATE, unix.SYS_COPY_FILE_RANGE,
		unix.SYS_FSYNC, unix.SYS_FDATASYNC, unix.SYS_GETXATTR, unix.SYS_LISTXATTR, unix.SYS_SETXATTR, unix.SYS_REMOVEXATTR,
		unix.SYS_INOTIFY_INIT1, unix.SYS_INOTIFY_ADD_WATCH, unix.SYS_INOTIFY_RM_WATCH, unix.SYS_SETFSUID, unix.SYS_SETFSGID,
		unix.SYS_CAPGET, unix.SYS_CAPSET, unix.SYS_RECVMSG, unix.SYS_FLOCK, unix.SYS_LGETXATTR,
	})
}
