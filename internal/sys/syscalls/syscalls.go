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

// goRuntime lists the system calls that any Go program needs after start-up.
var goRuntime = []uint32{
	unix.SYS_FUTEX, unix.SYS_READ, unix.SYS_WRITE, unix.SYS_CLOSE, unix.SYS_EPOLL_PWAIT, unix.SYS_EPOLL_CTL,
	unix.SYS_EPOLL_CREATE1, unix.SYS_EVENTFD2, unix.SYS_NANOSLEEP, unix.SYS_CLOCK_GETTIME, unix.SYS_SCHED_YIELD,
	unix.SYS_SCHED_GETAFFINITY, unix.SYS_MMAP, unix.SYS_MUNMAP, unix.SYS_MADVISE, unix.SYS_MPROTECT, unix.SYS_RT_SIGRETURN,
	unix.SYS_RT_SIGPROCMASK, unix.SYS_RT_SIGACTION, unix.SYS_SIGALTSTACK, unix.SYS_GETTID, unix.SYS_GETPID, unix.SYS_TGKILL,
	unix.SYS_GETRANDOM, unix.SYS_RESTART_SYSCALL, unix.SYS_EXIT, unix.SYS_EXIT_GROUP, unix.SYS_FCNTL,
}

// Offsets in struct seccomp_data. firstArgument is the argument's low 32 bits, which is all that clone and socket use.
const number, architecture, firstArgument = 0, 4, 16

// Allow installs a permanent seccomp filter on all threads, under which any system call that is not in numbers fails. The
// process can still create threads, but no processes, and only sockets of the given families.
func Allow(numbers []uint32, socketFamilies ...uint32) error {
	filter, err := compile(slices.Concat(goRuntime, numbers), socketFamilies)
	if err != nil {
		return err
	}
	// no_new_privs is set per thread, and the filter must be loaded on a thread that has it.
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

// compile builds the BPF program by hand, because loading a library's tables of names would dominate the start-up time.
func compile(numbers, socketFamilies []uint32) ([]unix.SockFilter, error) {
	native, ok := map[string]uint32{"amd64": unix.AUDIT_ARCH_X86_64, "arm64": unix.AUDIT_ARCH_AARCH64}[runtime.GOARCH]
	// The program has 8 fixed instructions, one per list entry, and then the two verdicts.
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
	jump(unix.BPF_JEQ, native, next(), refuse)
	load(number) // The number of an x32 call has a high bit set, so it matches no entry.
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
