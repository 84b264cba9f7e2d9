//go:build e2e

package fileload

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/agentvm/agentvm/internal/wire/fuselink"
	"github.com/agentvm/agentvm/rootfs/fileserver/tally"
)

// Meter reads a file server's request counter, even after that process has exited.
type Meter struct{ file *os.File }

// OpenMeter finds the counter of a file server.
func OpenMeter(pid int) (*Meter, error) {
	dir := fmt.Sprintf("/proc/%d/fd/", pid)
	entries, err := os.ReadDir(dir)
	if err != nil {
		return nil, err
	}
	for _, entry := range entries {
		if target, _ := os.Readlink(dir + entry.Name()); strings.HasPrefix(target, "/memfd:"+tally.FileName+" ") {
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
	const opcodes = fuselink.Opcode(len(tally.Counter{}))
	var raw [opcodes * 8]byte
	if _, err := m.file.ReadAt(raw[:], 0); err != nil {
		return nil, err
	}
	counts := Counts{}
	for opcode := range opcodes {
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
