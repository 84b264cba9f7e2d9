// Package syscalls limits a helper process to the system calls that it needs.
package syscalls

import (
	"runtime"

	seccomp "github.com/elastic/go-seccomp-bpf"
	"golang.org/x/sys/unix"
)

// goRuntime is what any Go program needs, once it has started.
var goRuntime = []string{
	"futex", "read", "write", "close", "epoll_pwait", "epoll_ctl", "epoll_create1", "eventfd2", "nanosleep",
	"clock_gettime", "sched_yield", "sched_getaffinity", "mmap", "munmap", "madvise", "mprotect",
	"rt_sigreturn", "rt_sigprocmask", "rt_sigaction", "sigaltstack", "gettid", "getpid", "tgkill",
	"getrandom", "restart_syscall", "exit", "exit_group", "fcntl",
}

// Allow makes every other call fail, in all threads and for good. New threads are allowed, and new processes are not.
// New sockets must be of one of the families.
func Allow(names []string, socketFamilies ...uint64) error {
	onFirstArgument := func(name string, operation seccomp.Operation, value uint64) seccomp.NameWithConditions {
		return seccomp.NameWithConditions{Name: name, Conditions: []seccomp.Condition{{Operation: operation, Value: value}}}
	}
	group := seccomp.SyscallGroup{
		Action:             seccomp.ActionAllow,
		Names:              append(names, goRuntime...),
		NamesWithCondtions: []seccomp.NameWithConditions{onFirstArgument("clone", seccomp.BitsSet, unix.CLONE_THREAD)},
	}
	for _, family := range socketFamilies {
		group.NamesWithCondtions = append(group.NamesWithCondtions, onFirstArgument("socket", seccomp.Equal, family))
	}
	// The library sets no_new_privs, which is a thread's, and then loads the filter, which fails on a thread without it.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	return seccomp.LoadFilter(seccomp.Filter{
		NoNewPrivs: true,
		Flag:       seccomp.FilterFlagTSync,
		Policy:     seccomp.Policy{DefaultAction: seccomp.ActionErrno, Syscalls: []seccomp.SyscallGroup{group}},
	})
}
