package agentvm

import (
	"fmt"
	"io/fs"
	"os"
	"slices"

	"golang.org/x/sys/unix"
)

// sources holds a descriptor for the source of each mount, in the order of Config.Mounts. A path cannot be resolved again for a
// fork, because the guest may have replaced a part of it by a symbolic link.
type sources []*os.File

func openSources(mounts []Mount) (opened sources, err error) {
	for _, m := range mounts {
		f, err := openSource(m.Source)
		if err != nil {
			opened.close()
			return nil, fmt.Errorf("the source of the mount at %s: %w", m.Target, err)
		}
		opened = append(opened, f)
	}
	return opened, nil
}

func openSource(path string) (*os.File, error) {
	// The core refuses these too, but its message would name the descriptor.
	if info, err := os.Stat(path); err == nil && info.Mode()&(fs.ModeSocket|fs.ModeNamedPipe) != 0 {
		return nil, fmt.Errorf("%s is a socket or a FIFO, which a VM cannot share", path)
	}
	return os.OpenFile(path, unix.O_PATH, 0)
}

// clone returns new descriptors for the same files. It is safe during close, and then fails.
func (s sources) clone() (cloned sources, err error) {
	for _, f := range s {
		duplicate, err := duplicateFile(f)
		if err != nil {
			cloned.close()
			return nil, err
		}
		cloned = append(cloned, duplicate)
	}
	return cloned, nil
}

func duplicateFile(f *os.File) (*os.File, error) {
	raw, err := f.SyscallConn()
	if err != nil {
		return nil, err
	}
	var duplicate int
	if closed := raw.Control(func(fd uintptr) { duplicate, err = unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0) }); closed != nil {
		return nil, closed
	}
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(duplicate), f.Name()), nil
}

// mounts returns a copy of the mounts whose sources lead to the descriptors. The paths are valid until close.
func (s sources) mounts(mounts []Mount) []Mount {
	mounts = slices.Clone(mounts)
	for i, f := range s {
		mounts[i].Source = fmt.Sprint("/proc/self/fd/", f.Fd())
	}
	return mounts
}

func (s sources) close() {
	for _, f := range s {
		_ = f.Close() // It is only a path.
	}
}
