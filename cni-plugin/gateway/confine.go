package gateway

import (
	"errors"
	"syscall"

	seccomp "github.com/elastic/go-seccomp-bpf"
	"golang.org/x/sys/unix"
)

// confine leaves the process with an empty root, a user of its own, no capabilities, and IP sockets.
func confine(uid int, root string) error {
	if err := errors.Join(
		syscall.Chroot(root), syscall.Chdir("/"), syscall.Setgroups(nil), syscall.Setgid(uid), syscall.Setuid(uid),
	); err != nil {
		return err
	}
	first := func(name string, operation seccomp.Operation, value uint64) seccomp.NameWithConditions {
		return seccomp.NameWithConditions{Name: name, Conditions: []seccomp.Condition{{Operation: operation, Value: value}}}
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
					"futex", "read", "write", "close", "epoll_pwait", "epoll_ctl", "nanosleep", "clock_gettime", "sched_yield",
					"sched_getaffinity", "mmap", "munmap", "madvise", "mprotect", "rt_sigreturn", "rt_sigprocmask", "rt_sigaction",
					"sigaltstack", "gettid", "getpid", "tgkill", "getrandom", "restart_syscall", "exit", "exit_group", "fcntl",
					// Sockets.
					"accept4", "connect", "shutdown", "getsockopt", "setsockopt", "getsockname", "getpeername",
					"recvfrom", "sendto", "recvmsg", "sendmsg", "writev", "pipe2", "splice",
				},
				NamesWithCondtions: []seccomp.NameWithConditions{
					first("clone", seccomp.BitsSet, unix.CLONE_THREAD),
					first("socket", seccomp.Equal, unix.AF_INET),
					first("socket", seccomp.Equal, unix.AF_INET6),
				},
			}},
		},
	})
}
