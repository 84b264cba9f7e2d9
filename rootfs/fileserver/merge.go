package fileserver

import (
	"math"
	"os"
	"runtime/debug"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/fuselink"
)

// merge stores the bytes that the guest has changed in some pages of a mapping. Writing the whole pages would undo what
// others have written to them meanwhile.
func (fs *filesystem) merge(id uint64, body []byte) ([]uint64, fuse.Status) {
	const header = 16
	if len(body) <= header || (len(body)-header)%(2*fuselink.PageSize) != 0 || firstNumber(body) > math.MaxInt64-fuselink.MaxIO {
		return nil, fuse.EINVAL
	}
	pages := changedPages{offset: int64(firstNumber(body)), withoutTwin: firstNumber(body[8:]), pairs: body[header:]}
	return nil, fs.withData(id, unix.O_RDWR, pages.store)
}

// changedPages are consecutive pages, each after its twin.
type changedPages struct {
	offset      int64
	withoutTwin uint64
	pairs       []byte
}

// changes yields the place and the value of each changed byte.
func (p changedPages) changes(yield func(at int64, value byte) bool) {
	const size = fuselink.PageSize
	for page := range len(p.pairs) / (2 * size) {
		twin, data, all := p.pairs[2*page*size:][:size], p.pairs[(2*page+1)*size:][:size], p.withoutTwin>>page&1 != 0
		for i, value := range data {
			if (all || value != twin[i]) && !yield(p.offset+int64(page*size+i), value) {
				return
			}
		}
	}
}

// store works through a mapping of its own, since a page can have thousands of separate changes.
func (p changedPages) store(fd int) (err error) {
	st, err := statFD(fd)
	if err != nil {
		return err
	}
	start, end := p.offset&^int64(os.Getpagesize()-1), min(p.offset+int64(len(p.pairs)/2), int64(st.Size))
	if end <= p.offset {
		return nil
	}
	memory, err := unix.Mmap(fd, start, int(end-start), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return err
	}
	defer unix.Munmap(memory) //nolint:errcheck // It fails only for what is not mapped.
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if recover() != nil { // The disk is full or faulty, or the file has just been cut short.
			err = unix.EIO
		}
	}()
	first := true
	for at, value := range p.changes {
		if at >= end {
			break
		}
		// Only a real write clears set-ID bits and capabilities, and raises an event.
		if first {
			if _, err := unix.Pwritev2(fd, [][]byte{{value}}, at, 0); err != nil {
				return err
			}
			first = false
			continue
		}
		memory[at-start] = value
	}
	return nil
}
