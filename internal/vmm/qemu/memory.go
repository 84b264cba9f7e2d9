package qemu

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"

	"golang.org/x/sys/unix"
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
	if err = memory.Truncate(size); err == nil && saved != "" {
		var from *os.File
		if from, err = os.Open(saved); err == nil {
			err = errors.Join(copySparse(memory, from), from.Close())
		}
	}
	if err != nil {
		return nil, errors.Join(err, memory.Close())
	}
	return memory, nil
}

func saveMemory(memory *os.File, path string) error {
	info, err := memory.Stat()
	if err != nil {
		return err
	}
	to, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o400)
	if err != nil {
		return err
	}
	return errors.Join(to.Truncate(info.Size()), copySparse(to, memory), to.Close())
}

// copySparse copies the parts of from that are neither holes nor zeros.
func copySparse(to, from *os.File) error {
	buf := make([]byte, 64<<10)
	for end := int64(0); ; {
		start, err := from.Seek(end, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) {
			return nil
		}
		if err != nil {
			return err
		}
		if end, err = from.Seek(start, unix.SEEK_HOLE); err != nil {
			return err
		}
		for ; start < end; start += int64(len(buf)) {
			chunk := buf[:min(int64(len(buf)), end-start)]
			if _, err := from.ReadAt(chunk, start); err != nil {
				return err
			}
			if bytes.Count(chunk, []byte{0}) == len(chunk) {
				continue
			}
			if _, err := to.WriteAt(chunk, start); err != nil {
				return err
			}
		}
	}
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
