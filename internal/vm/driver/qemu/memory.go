package qemu

import (
	"errors"
	"fmt"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/sys/sparse"
)

// newMemory returns a VM's RAM, filled from the file at saved unless that is empty.
//
// The template is copied, where Firecracker maps it. QEMU before 8.2 opens a memory file for writing even to map
// it privately, and returns free pages by punching holes in it, so one VM could change every later one.
func newMemory(size int64, saved string) (*os.File, error) {
	fd, err := unix.MemfdCreate("guest", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("create the guest's memory: %w", err)
	}
	memory := os.NewFile(uintptr(fd), "the guest's memory")
	if saved != "" {
		var from *os.File
		if from, err = os.Open(saved); err == nil {
			err = errors.Join(sparse.Copy(memory, from), from.Close())
		}
	}
	if err := errors.Join(err, memory.Truncate(size)); err != nil {
		return nil, errors.Join(err, memory.Close())
	}
	return memory, nil
}

// openForAnyUser returns the file, or a copy if QEMU's user could not open it again through its descriptor.
func openForAnyUser(path string) (*os.File, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	size, err := f.Seek(0, io.SeekEnd)
	if info, statErr := f.Stat(); err == nil && statErr == nil && info.Mode().Perm()&0o004 != 0 {
		return f, nil
	}
	if err := errors.Join(err, f.Close()); err != nil {
		return nil, err
	}
	return newMemory(size, path)
}

func descriptorPath(f *os.File) string {
	return fmt.Sprintf("/proc/self/fd/%d", f.Fd())
}
