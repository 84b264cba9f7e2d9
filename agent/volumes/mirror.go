package volumes

import (
	"errors"
	"os"
	"path"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire"
)

// Mirror adds files to a version of the volume at dir. After the last part, it switches to that version in the same steps as
// kubelet, because programs watch for the events of those steps.
func Mirror(dir string, r *wire.MirrorRequest) error {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close() //nolint:errcheck // It is only a directory.
	for _, f := range r.GetFiles() {
		if err := write(root, path.Join(r.GetVersion(), f.GetPath()), f); err != nil {
			return err
		}
	}
	if !r.GetLast() {
		return nil
	}
	const next = wire.CurrentVersion + "_tmp"
	if err := errors.Join(root.RemoveAll(next), root.Symlink(r.GetVersion(), next), root.Rename(next, wire.CurrentVersion)); err != nil {
		return err
	}
	return link(root, r.GetVersion())
}

func write(root *os.Root, name string, f *wire.File) (err error) {
	mode := os.FileMode(f.GetMode() & 0o777)
	if f.GetMode()&unix.S_ISGID != 0 {
		mode |= os.ModeSetgid
	}
	if f.GetMode()&unix.S_IFMT == unix.S_IFDIR {
		err = root.MkdirAll(name, 0o700)
	} else {
		err = root.WriteFile(name, f.GetContent(), 0o600)
	}
	return errors.Join(err, root.Chown(name, int(f.GetUid()), int(f.GetGid())), root.Chmod(name, mode))
}

// link creates a top-level symbolic link for each entry of a version, and removes the remains of other versions.
func link(root *os.Root, version string) error {
	wanted, err := os.ReadDir(path.Join(root.Name(), version))
	if err != nil {
		return err
	}
	keep := map[string]bool{version: true, wire.CurrentVersion: true}
	for _, entry := range wanted {
		keep[entry.Name()] = true
		if err := root.Symlink(wire.CurrentVersion+"/"+entry.Name(), entry.Name()); err != nil && !errors.Is(err, os.ErrExist) {
			return err
		}
	}
	present, err := os.ReadDir(root.Name())
	for _, entry := range present {
		// Anything else is the mount point of another volume.
		if ours := entry.Type() == os.ModeSymlink || strings.HasPrefix(entry.Name(), ".."); ours && !keep[entry.Name()] {
			err = errors.Join(err, root.RemoveAll(entry.Name()))
		}
	}
	return err
}
