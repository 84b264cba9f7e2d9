// Package quiet reads and writes without waking Go's monitor thread.
//
// After an ordinary system call, that thread wakes every 20 µs while the program is busy, in case the call has blocked. In a
// guest, each of those timers causes several VM exits. The raw calls that this package makes instead must never block.
package quiet

import (
	"io"
	"syscall"
	"unsafe"
)

// File is a non-blocking descriptor that is registered with Go's poller.
type File struct{ Raw syscall.RawConn }

// Write makes a single write system call.
func Write(fd uintptr, p []byte) (int, syscall.Errno) { return call(syscall.SYS_WRITE, fd, p) }

func call(number, fd uintptr, p []byte) (int, syscall.Errno) {
	for {
		n, _, errno := syscall.RawSyscall(number, fd, uintptr(unsafe.Pointer(unsafe.SliceData(p))), uintptr(len(p)))
		if errno == 0 {
			return int(n), 0
		}
		if errno != syscall.EINTR {
			return 0, errno
		}
	}
}

// Read waits for data, as an os.File does.
func (f File) Read(p []byte) (n int, err error) {
	var errno syscall.Errno
	err = f.Raw.Read(func(fd uintptr) bool {
		n, errno = call(syscall.SYS_READ, fd, p)
		return errno != syscall.EAGAIN
	})
	switch {
	case err != nil:
		return 0, err
	case errno != 0:
		return 0, errno
	case n == 0 && len(p) > 0:
		return 0, io.EOF
	}
	return n, nil
}

// Write writes all of p, as an os.File does.
func (f File) Write(p []byte) (written int, err error) {
	var errno syscall.Errno
	err = f.Raw.Write(func(fd uintptr) bool {
		for errno = 0; errno == 0 && written < len(p); {
			var n int
			n, errno = Write(fd, p[written:])
			written += n
		}
		return errno != syscall.EAGAIN
	})
	if err == nil && errno != 0 {
		err = errno
	}
	return written, err
}
