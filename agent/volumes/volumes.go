// Package volumes is the guest's side of a pod's volumes: in-memory volumes, subpaths, and copies of the node's volumes.
package volumes

import (
	"errors"
	"fmt"
	"os"
	"path"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire"
)

// Make mounts an empty tmpfs volume.
func Make(v *wire.Volume) error {
	dir, top := wire.VolumesDir+"/"+v.GetName(), v.GetTop()
	options := fmt.Sprintf("mode=%o,uid=%d,gid=%d", top.GetMode()&0o7777, top.GetUid(), top.GetGid())
	if v.GetSize() > 0 {
		options += ",size=" + strconv.FormatUint(v.GetSize(), 10)
	}
	if err := os.Mkdir(dir, 0o755); err != nil {
		return err
	}
	return unix.Mount("tmpfs", dir, "tmpfs", 0, options)
}

// RemoveAll unmounts and removes every volume. A container that has mounted a volume keeps its mount.
func RemoveAll() error {
	entries, err := os.ReadDir(wire.VolumesDir)
	for _, entry := range entries {
		dir := wire.VolumesDir + "/" + entry.Name()
		err = errors.Join(err, unix.Unmount(dir, unix.MNT_DETACH), os.Remove(dir))
	}
	return err
}

// Stage bind-mounts a subpath of a volume where the spec expects it. Other containers can write to the volume, so Stage follows
// no symbolic link out of it.
func Stage(s *wire.Subpath) error {
	root, err := os.OpenRoot(s.GetVolume())
	if err != nil {
		return err
	}
	defer root.Close() //nolint:errcheck // It is only a directory.
	if err := makeMissing(root, s.GetPath()); err != nil {
		return err
	}
	top, err := root.Open(".")
	if err != nil {
		return err
	}
	defer top.Close() //nolint:errcheck // It is only a directory.
	// The subpath must not become an os.File: see package fuserelay.
	part, err := unix.Openat2(int(top.Fd()), s.GetPath(), &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_BENEATH})
	if err != nil {
		return err
	}
	defer unix.Close(part) //nolint:errcheck // It is only a path.
	var info unix.Stat_t
	err = errors.Join(unix.Fstat(part, &info), os.MkdirAll(path.Dir(s.GetSource()), 0o711))
	switch {
	case err != nil:
	case info.Mode&unix.S_IFMT == unix.S_IFDIR:
		err = os.Mkdir(s.GetSource(), 0o755)
	default:
		err = os.WriteFile(s.GetSource(), nil, 0o644)
	}
	if err != nil {
		return err
	}
	return unix.Mount(fmt.Sprintf("/proc/self/fd/%d", part), s.GetSource(), "", unix.MS_BIND, "")
}

// makeMissing creates the missing directories of a subpath with the volume's mode, as kubelet does.
func makeMissing(root *os.Root, subpath string) error {
	top, err := root.Stat(".")
	if err != nil {
		return err
	}
	dir := "."
	for name := range strings.SplitSeq(subpath, "/") {
		dir += "/" + name
		if _, err := root.Lstat(dir); err == nil {
			continue
		}
		if err := errors.Join(root.Mkdir(dir, 0o700), root.Chmod(dir, top.Mode())); err != nil {
			return err
		}
	}
	return nil
}

// Unstage undoes Stage.
func Unstage(s *wire.Subpath) {
	_ = unix.Unmount(s.GetSource(), unix.MNT_DETACH) // It fails only if nothing is mounted there.
}
