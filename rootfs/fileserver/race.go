//go:build race

package fileserver

import "syscall"

// The race detector links the C library, with which Go cannot make a system call on all threads. A race build therefore keeps
// root's user and capabilities. No release is built that way.
func init() {
	allThreads = func(_, _, _, _ uintptr) (r1, r2 uintptr, errno syscall.Errno) { return 0, 0, 0 }
}
