package fileserver

import (
	"runtime"

	seccomp "github.com/elastic/go-seccomp-bpf"
	"golang.org/x/sys/unix"
)

// filterSystemCalls refuses all but what serving files needs. So there are no new sockets, processes, mounts or
// namespaces, and no open_by_handle_at.
func filterSystemCalls() error {
	stat := "newfstatat"
	if runtime.GOARCH == "arm64" {
		stat = "fstatat"
	}
	return seccomp.LoadFilter(seccomp.Filter{
		NoNewPrivs: true,
		Flag:       seccomp.FilterFlagTSync,
		Policy: seccomp.Policy{
			DefaultAction: seccomp.ActionErrno,
			Syscalls: []seccomp.SyscallGroup{{
				Action: seccomp.ActionAllow,
				Names: []string{
					// The Go runtime.
					"futex", "read", "write", "close", "epoll_pwait", "epoll_ctl", "epoll_create1", "eventfd2", "nanosleep",
					"clock_gettime", "sched_yield", "sched_getaffinity", "mmap", "munmap", "madvise", "mprotect",
					"rt_sigreturn", "rt_sigprocmask", "rt_sigaction", "sigaltstack", "gettid", "getpid", "tgkill",
					"getrandom", "restart_syscall", "exit", "exit_group", "fcntl",
					// Files.
					"statx", "fstat", stat, "fstatfs", "openat", "openat2", "pread64", "pwritev2", "lseek", "getdents64",
					"readlinkat", "mkdirat", "mknodat", "symlinkat", "linkat", "unlinkat", "renameat2", "fchmodat", "fchownat",
					"utimensat", "ftruncate", "fallocate", "copy_file_range", "fsync", "fdatasync",
					"getxattr", "listxattr", "setxattr", "removexattr",
					"inotify_init1", "inotify_add_watch", "inotify_rm_watch",
					"setfsuid", "setfsgid", "capget", "capset", "recvmsg",
				},
				NamesWithCondtions: []seccomp.NameWithConditions{{
					Name:       "clone",
					Conditions: []seccomp.Condition{{Argument: 0, Operation: seccomp.BitsSet, Value: unix.CLONE_THREAD}},
				}},
			}},
		},
	})
}
