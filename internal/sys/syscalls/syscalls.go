// Package syscalls limits a helper process to the system calls that it needs.
package syscalls

import (
	"fmt"
	"math"
	"runtime"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"
)

// goRuntime is what any Go program needs, once it has started.
var goRuntime = []uint32{
	unix.SYS_FUTEX, unix.SYS_READ, unix.SYS_WRITE, unix.SYS_CLOSE, unix.SYS_EPOLL_PWAIT, unix.SYS_EPOLL_CTL,
	unix.SYS_EPOLL_CREATE1, unix.SYS_EVENTFD2, unix.SYS_NANOSLEEP, unix.SYS_CLOCK_GETTIME, unix.SYS_SCHED_YIELD,
	unix.SYS_SCHED_GETAFFINITY, unix.SYS_MMAP, unix.SYS_MUNMAP, unix.SYS_MADVISE, unix.SYS_MPROTECT, unix.SYS_RT_SIGRETURN,
	unix.SYS_RT_SIGPROCMASK, unix.SYS_RT_SIGACTION, unix.SYS_SIGALTSTACK, unix.SYS_GETTID, unix.SYS_GETPID, unix.SYS_TGKILL,
	unix.SYS_GETRANDOM, unix.SYS_RESTART_SYSCALL, unix.SYS_EXIT, unix.SYS_EXIT_GROUP, unix.SYS_FCNTL,
}

// Offsets in seccomp_data. The last is the argument's low half, which is all that clone and socket look at.
const number, architecture, firstArgument = 0, 4, 16

// Allow makes every call but those with the numbers fail, in all threads and for good. New threads are allowed, and new
// processes are not. New sockets must be of one of the families.
func Allow(numbers []uint32, socketFamilies ...uint32) error {
	filter, err := compile(slices.Concat(goRuntime, numbers), socketFamilies)
	if err != nil {
		return err
	}
	// no_new_privs is a thread's, and the filter does not load on one without it.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
		return fmt.Errorf("set no_new_privs: %w", err)
	}
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	thread, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, unix.SECCOMP_FILTER_FLAG_TSYNC, uintptr(unsafe.Pointer(&program)))
	if errno != 0 {
		return fmt.Errorf("load the seccomp filter: %w", errno)
	}
	if thread != 0 {
		return fmt.Errorf("thread %d cannot take the seccomp filter", thread)
	}
	return nil
}

// compile writes the filter out by hand, because a library's tables of names cost each start more than all the rest.
func compile(numbers, socketFamilies []uint32) ([]unix.SockFilter, error) {
	own, ok := map[string]uint32{"amd64": unix.AUDIT_ARCH_X86_64, "arm64": unix.AUDIT_ARCH_AARCH64}[runtime.GOARCH]
	// It has 8 instructions beside the lists, and then the two verdicts.
	refuse := 8 + len(numbers) + len(socketFamilies)
	allow := refuse + 1
	if !ok || allow > math.MaxUint8 {
		return nil, fmt.Errorf("no seccomp filter can be made for %d calls on %s", len(numbers), runtime.GOARCH)
	}
	var filter []unix.SockFilter
	next := func() int { return len(filter) + 1 }
	load := func(offset uint32) {
		filter = append(filter, unix.SockFilter{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: offset})
	}
	jump := func(test uint16, value uint32, then, otherwise int) {
		filter = append(filter, unix.SockFilter{Code: unix.BPF_JMP | test, K: value, Jt: uint8(then - next()), Jf: uint8(otherwise - next())})
	}
	load(architecture)
	jump(unix.BPF_JEQ, own, next(), refuse)
	load(number) // That of an x32 call has a high bit set, and so matches none.
	for _, n := range numbers {
		jump(unix.BPF_JEQ, n, allow, next())
	}
	jump(unix.BPF_JEQ, unix.SYS_CLONE, next(), next()+2)
	load(firstArgument)
	jump(unix.BPF_JSET, unix.CLONE_THREAD, allow, refuse)
	jump(unix.BPF_JEQ, unix.SYS_SOCKET, next(), refuse)
	load(firstArgument)
	for _, family := range socketFamilies {
		jump(unix.BPF_JEQ, family, allow, next())
	}
	return append(filter,
		unix.SockFilter{Code: unix.BPF_RET, K: unix.SECCOMP_RET_ERRNO | uint32(unix.EPERM)},
		unix.SockFilter{Code: unix.BPF_RET, K: unix.SECCOMP_RET_ALLOW}), nil
}
