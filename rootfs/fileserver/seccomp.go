package fileserver

import (
	"runtime"

	"github.com/agentvm/agentvm/internal/syscalls"
)

// filterSystemCalls refuses all but what serving files needs. So there are no new sockets, processes, mounts or
// namespaces, and no open_by_handle_at.
func filterSystemCalls() error {
	stat := "newfstatat"
	if runtime.GOARCH == "arm64" {
		stat = "fstatat"
	}
	return syscalls.Allow([]string{
		"statx", "fstat", stat, "fstatfs", "openat", "openat2", "pread64", "pwritev2", "lseek", "getdents64",
		"readlinkat", "mkdirat", "mknodat", "symlinkat", "linkat", "unlinkat", "renameat2", "fchmodat", "fchownat",
		"utimensat", "ftruncate", "fallocate", "copy_file_range", "fsync", "fdatasync",
		"getxattr", "listxattr", "setxattr", "removexattr",
		"inotify_init1", "inotify_add_watch", "inotify_rm_watch",
		"setfsuid", "setfsgid", "capget", "capset", "recvmsg",
	})
}
