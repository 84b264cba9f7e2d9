package fileserver

import (
	"bytes"
	"math"
	"os"
	"runtime/debug"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/fuselink"
)

// merge stores the bytes that the guest has changed in some pages of a mapping. Writing whole pages would undo what other writers
// have stored in those pages meanwhile.
func (fs *filesystem) merge(id uint64, body []byte) ([]uint64, fuse.Status) {
	const header = 16
	if len(body) <= header || (len(body)-header)%(2*fuselink.PageSize) != 0 || firstNumber(body) > math.MaxInt64-fuselink.MaxIO {
		return nil, fuse.EINVAL
	}
	pages := changedPages{offset: int64(firstNumber(body)), withoutTwin: firstNumber(body[8:]), pairs: body[header:]}
	var others bool
	status := fs.withData(id, unix.O_RDWR, func(fd int) (err error) {
		others, err = pages.store(fd)
		return err
	})
	if others { // The events of the other writers may have been mistaken for echoes of this request.
		fs.mu.Lock()
		defer fs.mu.Unlock()
		fs.outbox = appendInodeNotice(fs.outbox, id)
	}
	return nil, status
}

// changedPages holds consecutive pages. Each page follows its twin, which is a copy from before the guest's changes.
type changedPages struct {
	offset      int64
	withoutTwin uint64
	pairs       []byte
}

func (p changedPages) count() int { return len(p.pairs) / (2 * fuselink.PageSize) }

// page returns a page's offset in the file, its twin and its data, both cut off at end.
func (p changedPages) page(i int, end int64) (at int64, twin, data []byte) {
	at, pair := p.offset+int64(i*fuselink.PageSize), p.pairs[2*i*fuselink.PageSize:]
	size := min(max(end-at, 0), fuselink.PageSize)
	return at, pair[:size], pair[fuselink.PageSize:][:size]
}

// eachChange calls store for each run of changed bytes before end.
func (p changedPages) eachChange(end int64, store func(at int64, run []byte) error) error {
	for i := range p.count() {
		at, twin, data := p.page(i, end)
		for from, to := 0, 0; from < len(data); from = to + 1 {
			for to = from; to < len(data) && (data[to] != twin[to] || p.withoutTwin>>i&1 != 0); {
				to++
			}
			if to > from {
				if err := store(at+int64(from), data[from:to]); err != nil {
					return err
				}
			}
		}
	}
	return nil
}

// store writes the changes, through a mapping if the filesystem allows, because a page can have thousands of separate changes. It
// reports whether the pages may also contain changes by other writers.
func (p changedPages) store(fd int) (others bool, err error) {
	st, err := statFD(fd)
	if err != nil {
		return false, err
	}
	start, end := p.offset&^int64(os.Getpagesize()-1), min(p.offset+int64(len(p.pairs)/2), int64(st.Size))
	if end <= p.offset {
		return true, nil
	}
	write := func(at int64, run []byte) error {
		n, err := unix.Pwritev2(fd, [][]byte{run}, at, 0)
		if err == nil && n < len(run) {
			return unix.ENOSPC
		}
		return err
	}
	memory, err := unix.Mmap(fd, start, int(end-start), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return true, p.eachChange(end, write)
	}
	defer unix.Munmap(memory) //nolint:errcheck // It fails only for memory that is not mapped.
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if recover() != nil { // The disk is full or faulty, or the file has just been truncated.
			others, err = true, unix.EIO
		}
	}()
	written := false
	err = p.eachChange(end, func(at int64, run []byte) error {
		// Only a real write clears set-ID bits and capabilities, and raises an event.
		if !written {
			written = true
			return write(at, run)
		}
		copy(memory[at-start:], run)
		return nil
	})
	for i := range p.count() {
		if at, _, data := p.page(i, end); len(data) > 0 && !bytes.HasPrefix(memory[at-start:], data) {
			return true, err
		}
	}
	return false, err
}
