// Package tally counts the FUSE requests that a file server receives, so that root can read the counts from another process.
//
// The counts live in a memfd of the server, so counting needs no system call and reading does not wake the server.
package tally

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/fuselink"
)

const (
	fileName = "agentvm-requests"
	opcodes  = 64
)

// Counter holds a count for each opcode. Larger opcodes are counted as opcode 0, which FUSE does not use.
type Counter [opcodes]atomic.Uint64

// Publish creates a counter that Open can find for as long as this process lives.
func Publish() (*Counter, error) {
	fd, err := unix.MemfdCreate(fileName, unix.MFD_CLOEXEC)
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

// Meter reads another process's counter, even after that process has exited.
type Meter struct{ file *os.File }

// Open finds the counter of a file server.
func Open(pid int) (*Meter, error) {
	dir := fmt.Sprintf("/proc/%d/fd/", pid)
	entries, err := os.ReadDir(dir)
	if err != nil {
		return nil, err
	}
	for _, entry := range entries {
		if target, _ := os.Readlink(dir + entry.Name()); strings.HasPrefix(target, "/memfd:"+fileName+" ") {
			file, err := os.Open(dir + entry.Name())
			return &Meter{file}, err
		}
	}
	return nil, fmt.Errorf("process %d counts no requests", pid)
}

// Close releases the counter.
func (m *Meter) Close() error { return m.file.Close() }

// Read returns the requests since the server started.
func (m *Meter) Read() (Counts, error) {
	var raw [opcodes * 8]byte
	if _, err := m.file.ReadAt(raw[:], 0); err != nil {
		return nil, err
	}
	counts := Counts{}
	for opcode := range fuselink.Opcode(opcodes) {
		if n := binary.NativeEndian.Uint64(raw[opcode*8:]); n > 0 {
			counts[opcode] = int(n)
		}
	}
	return counts, nil
}

// During returns the requests that arrive while work runs.
func (m *Meter) During(work func() error) (Counts, error) {
	before, err := m.Read()
	if err != nil {
		return nil, err
	}
	if err := work(); err != nil {
		return nil, err
	}
	counts, err := m.Read()
	for opcode := range counts {
		counts[opcode] -= before[opcode]
		if counts[opcode] == 0 {
			delete(counts, opcode)
		}
	}
	return counts, err
}

// Counts is the number of requests for each opcode.
type Counts map[fuselink.Opcode]int

// Total sums all requests, including requests that get no reply, such as FORGET.
func (c Counts) Total() (total int) {
	for _, n := range c {
		total += n
	}
	return total
}

// String lists the counts, most frequent first.
func (c Counts) String() string {
	var parts []string
	for _, opcode := range slices.SortedFunc(maps.Keys(c), func(a, b fuselink.Opcode) int { return cmp.Or(c[b]-c[a], cmp.Compare(a, b)) }) {
		parts = append(parts, fmt.Sprint(c[opcode], " ", opcode))
	}
	return strings.Join(parts, ", ")
}
