//go:build race

package fileserver

import "syscall"

// The race detector brings the C library, beside which Go cannot make a call in all threads. So such a build keeps root's
// user and capabilities. No release is built with it.
func init() {
	allThreads = func(_, _, _, _ uintptr) (r1, r2 uintptr, errno syscall.Errno) { return 0, 0, 0 }
}
