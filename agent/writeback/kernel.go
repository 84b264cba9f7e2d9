package writeback

import (
	"math/bits"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/treesync"
)

// takeChangesRequest is EXT4_IOC_TAKE_CHANGES of guest/kernel/changes/changes.h, and changeRecord is its argument.
const takeChangesRequest = 'f'<<8 | 200

type changeRecord struct {
	shift  uint64
	chunks [32768 / 64]uint64
}

// use is how a file is being used.
type use struct {
	// isOpen is true while it is open for writing, and wasClosed if a writer has closed it since the kernel was last asked.
	isOpen, wasClosed bool
	// hasStaleName is true if its events may carry a name that it no longer has.
	hasStaleName bool
}

// kernel answers what fanotify does not. Only a guest's kernel has the ioctl, so tests on other kernels bring their own answers.
type kernel interface {
	// useOf also has the kernel report the next store to any of the file's mappings.
	useOf(o *treesync.Opened) use
	// takeChanges returns the parts of a file that have changed since the last call. The kernel forgets them with the inode.
	takeChanges(fd int) (parts []treesync.Range, known bool)
}

type guestKernel struct{}

// markSeen has the kernel report the changes in a new directory from now on: see guest/kernel/changes/unseen.h.
func markSeen(dir int) {
	_, _ = unix.IoctlRetInt(dir, takeChangesRequest) // A kernel without the ioctl reports every change.
}

func (guestKernel) useOf(o *treesync.Opened) use {
	if !o.Is(unix.S_IFREG) {
		return use{}
	}
	flags, err := unix.IoctlRetInt(o.FD, takeChangesRequest)
	if err != nil {
		return use{}
	}
	return use{isOpen: flags&1 != 0, hasStaleName: flags&2 != 0, wasClosed: flags&4 != 0}
}

func (guestKernel) takeChanges(fd int) (parts []treesync.Range, known bool) {
	record := new(changeRecord)
	_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), takeChangesRequest, uintptr(unsafe.Pointer(record)))
	if errno != 0 || record.shift == 0 {
		return nil, false
	}
	for i, word := range record.chunks[:] {
		for ; word != 0; word &= word - 1 {
			start := int64(64*i+bits.TrailingZeros64(word)) << record.shift
			end := start + 1<<record.shift
			if last := len(parts) - 1; last >= 0 && parts[last].End == start {
				parts[last].End = end
			} else {
				parts = append(parts, treesync.Range{Start: start, End: end})
			}
		}
	}
	return parts, true
}
