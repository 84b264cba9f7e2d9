//go:build race

package syscalls

import "golang.org/x/sys/unix"

// The race detector links the C library, which needs these calls to create threads. Releases are built without it.
func init() {
	goRuntime = append(goRuntime, unix.SYS_CLONE3, unix.SYS_SET_ROBUST_LIST, unix.SYS_RSEQ, unix.SYS_BRK, unix.SYS_GETTIMEOFDAY)
}
