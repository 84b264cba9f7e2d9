// Package tally counts the FUSE requests that a file server receives, so that root can read the counts from another process.
//
// The counts live in a memfd of the server, so counting needs no system call and reading does not wake the server.
package tally

import (
	"errors"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/fuselink"
)

// FileName is the name of the memfd, by which a reader finds it in /proc/PID/fd.
const FileName = "agentvm-requests"

const opcodes = 64

// Counter holds a count for each opcode. Larger opcodes are counted as opcode 0, which FUSE does not use.
type Counter [opcodes]atomic.Uint64

// Publish creates a counter that can be read for as long as this process lives.
func Publish() (*Counter, error) {
	fd, err := unix.MemfdCreate(FileName, unix.MFD_CLOEXEC)
	if err != nil {
		return nil, err
	}
	const size = int(unsafe.Sizeof(Counter{}))
	var memory []byte
	if err = unix.Ftruncate(fd, int64(size)); err == nil {
		memory, err = unix.Mmap(fd, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	}
	if err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	return (*Counter)(unsafe.Pointer(&memory[0])), nil
}

// Add counts one request.
func (c *Counter) Add(opcode fuselink.Opcode) {
	if opcode >= opcodes {
		opcode = 0
	}
	c[opcode].Add(1)
}
