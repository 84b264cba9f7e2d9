package qemu

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/sys/sparse"
)

// newMemory returns a VM's RAM, filled from the file at saved unless that path is empty.
//
// The snapshot is copied, whereas Firecracker maps it. QEMU before 8.2 opens a memory file for writing even to map it privately,
// and frees pages by punching holes in it, so one VM could corrupt the snapshot for every later VM.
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

// openForAnyUser opens a file, or returns an in-memory copy if QEMU's user could not reopen the file through /proc/self/fd.
func openForAnyUser(path string) (*os.File, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	info, err := f.Stat()
	if err == nil && info.Mode().Perm()&0o004 != 0 {
		return f, nil
	}
	if err := errors.Join(err, f.Close()); err != nil {
		return nil, err
	}
	return newMemory(info.Size(), path)
}

func descriptorPath(f *os.File) string {
	return fmt.Sprintf("/proc/self/fd/%d", f.Fd())
}
