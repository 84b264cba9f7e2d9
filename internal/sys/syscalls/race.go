//go:build race

package syscalls

import "golang.org/x/sys/unix"

// The race detector brings the C library, which makes the threads. No release is built with it.
func init() {
	goRuntime = append(goRuntime, unix.SYS_CLONE3, unix.SYS_SET_ROBUST_LIST, unix.SYS_RSEQ, unix.SYS_BRK, unix.SYS_GETTIMEOFDAY)
}
