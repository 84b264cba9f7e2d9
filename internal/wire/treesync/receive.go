package treesync

import (
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"slices"

	"golang.org/x/sys/unix"
)

// TempPrefix starts the name that a complete file has for a moment, before it is renamed over another.
const TempPrefix = ".agentvm-incoming-"

// Receiver applies a peer's changes to a tree, and reaches nothing outside it. It creates no device, and follows no symbolic link.
type Receiver struct {
	Descriptors Descriptors
	// Top is the tree. If it is an overlay, Upper is its upper directory, and otherwise Upper is Top.
	Top, Upper int
	// ViaUpper makes new files in Upper. A file that is made through an overlay has the name "#INODE" in all its later events.
	ViaUpper bool
	// Unprivileged drops set-ID bits and file capabilities.
	Unprivileged bool
	// InPlace overwrites an existing file, so that a process that has it open sees the new content.
	InPlace bool
	// SetMode, if it is set, runs each call that gives a file a mode.
	SetMode func(mode uint32, call func() error) error

	// dir is the directory at dirPath, if hasDir is set. Consecutive changes are mostly in the same directory.
	dir     int
	dirPath string
	hasDir  bool
	// dirIsPlain is true if dir is known to pass no ACL on to new files.
	dirIsPlain bool
	file       *incoming
}

// Receiving returns the path of the file whose Data is arriving, or "" if there is none.
func (r *Receiver) Receiving() string {
	if r.file == nil {
		return ""
	}
	return r.file.path
}

// Reset discards a file that is incomplete, and closes what the receiver has opened.
func (r *Receiver) Reset() {
	r.Discard()
	r.forgetDir()
}

func (r *Receiver) forgetDir() {
	if r.hasDir {
		Close(r.dir)
		r.hasDir, r.dirIsPlain = false, false
	}
}

// parent returns the directory that holds path. The descriptor is valid until the next call.
func (r *Receiver) parent(path string) (dir int, name string, err error) {
	dirPath, name := Split(path)
	if !r.hasDir || r.dirPath != dirPath {
		r.forgetDir()
		if r.dir, err = OpenDir(r.Top, dirPath); err != nil {
			return -1, "", err
		}
		r.hasDir, r.dirPath = true, dirPath
	}
	return r.dir, name, nil
}

// Apply applies a message that a Decoder has returned. After a failure, the rest of the file's messages are ignored.
func (r *Receiver) Apply(m *Message) error {
	if r.Unprivileged {
		m.Attr = m.Attr.Unprivileged()
	}
	path := m.Path
	var err error
	if m.Op == Data || m.Op == Hole || m.Op == End {
		if path = r.Receiving(); path != "" {
			err = r.continueFile(m)
		}
	} else {
		r.Discard()
		err = r.applyAt(m)
	}
	if err != nil {
		r.Discard()
		return fmt.Errorf("write /%s: %w", path, err)
	}
	return nil
}

func (r *Receiver) applyAt(m *Message) error {
	dir, name, err := r.parent(m.Path)
	if err != nil {
		if m.Op == Remove && IsGone(err) {
			return nil
		}
		return err
	}
	switch m.Op {
	case Dir:
		return r.makeDir(dir, name, m)
	case File:
		return r.startFile(dir, name, m)
	case Node:
		return r.makeNode(dir, name, m)
	case Link, Rename:
		return r.linkOrRename(dir, name, m)
	case Remove:
		return r.remove(dir, name)
	case Attrs:
		if name == "" {
			name, r.dirIsPlain = ".", false
		}
		if err := r.setAttrsAt(dir, name, m.Attr); !IsGone(err) {
			return err
		}
		return nil // The sender has yet to notice that the file was replaced.
	}
	return ErrMalformed
}

func (r *Receiver) remove(dir int, name string) error {
	if err := unix.Unlinkat(dir, name, 0); err != unix.EISDIR {
		return ignore(err, unix.ENOENT)
	}
	return os.RemoveAll(r.Descriptors.Path(dir) + "/" + name)
}

func (r *Receiver) makeDir(dir int, name string, m *Message) error {
	if !m.Attr.Is(unix.S_IFDIR) {
		return ErrMalformed
	}
	err := unix.Mkdirat(dir, name, 0o700)
	if err == unix.EEXIST {
		var st unix.Stat_t
		err = unix.Fstatat(dir, name, &st, unix.AT_SYMLINK_NOFOLLOW)
		if err == nil && (m.Has(Fresh) || st.Mode&unix.S_IFMT != unix.S_IFDIR) {
			if err = r.remove(dir, name); err == nil {
				err = unix.Mkdirat(dir, name, 0o700)
			}
		}
	}
	if err != nil {
		return err
	}
	return r.setAttrsAt(dir, name, m.Attr)
}

// place runs create, which makes a file under the name that it is given. If name is taken, the new file replaces the old at once.
func (r *Receiver) place(dir int, name string, create func(name string) error) error {
	if err := create(name); err != unix.EEXIST {
		return err
	}
	temp := TempPrefix + rand.Text()
	if err := create(temp); err != nil {
		return err
	}
	return r.renameOver(dir, temp, name)
}

func (r *Receiver) renameOver(dir int, temp, name string) error {
	err := unix.Renameat2(dir, temp, dir, name, 0)
	if err == unix.EISDIR {
		if err = r.remove(dir, name); err == nil {
			err = unix.Renameat2(dir, temp, dir, name, 0)
		}
	}
	// The rename also leaves the temporary name if both names are links to the same file.
	return errors.Join(err, ignore(unix.Unlinkat(dir, temp, 0), unix.ENOENT))
}

func (r *Receiver) makeNode(dir int, name string, m *Message) error {
	err := r.place(dir, name, func(name string) error {
		switch {
		case m.Attr.Is(unix.S_IFLNK):
			return unix.Symlinkat(m.Target, dir, name)
		case m.Attr.Is(unix.S_IFIFO), m.Attr.Is(unix.S_IFSOCK):
			return unix.Mknodat(dir, name, m.Attr.Mode&unix.S_IFMT, 0)
		}
		return unix.EPERM
	})
	if err != nil {
		return err
	}
	return r.setAttrsAt(dir, name, m.Attr)
}

func (r *Receiver) linkOrRename(dir int, name string, m *Message) error {
	fromPath, fromName := Split(m.Target)
	from, err := OpenDir(r.Top, fromPath)
	if err != nil {
		return err
	}
	defer Close(from)
	var source unix.Stat_t
	if err := unix.Fstatat(from, fromName, &source, unix.AT_SYMLINK_NOFOLLOW); err != nil {
		return err
	}
	if (Attr{Mode: source.Mode}).IsDevice() || IsBelow(m.Target, m.Path) && m.Op == Rename {
		return unix.EPERM
	}
	if m.Op == Link {
		return r.place(dir, name, func(name string) error { return unix.Linkat(from, fromName, dir, name, 0) })
	}
	if source.Mode&unix.S_IFMT != unix.S_IFDIR {
		return unix.ENOTDIR
	}
	if err := r.remove(dir, name); err != nil {
		return err
	}
	return unix.Renameat2(from, fromName, dir, name, 0)
}

func (r *Receiver) setAttrsAt(dir int, name string, a Attr) error {
	fd, err := unix.Openat(dir, name, unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer Close(fd)
	var st unix.Stat_t
	if err := unix.Fstat(fd, &st); err != nil {
		return err
	}
	if !a.Is(st.Mode&unix.S_IFMT) || a.IsDevice() {
		return unix.ESTALE
	}
	return r.setAttrs(fd, a)
}

// setAttrs sets the owner first, because that clears the set-ID bits and the capabilities.
func (r *Receiver) setAttrs(fd int, a Attr) error {
	path := r.Descriptors.Path(fd)
	if err := unix.Fchownat(fd, "", int(a.UID), int(a.GID), unix.AT_EMPTY_PATH); err != nil {
		return err
	}
	if !a.Is(unix.S_IFLNK) {
		if err := r.setXattrs(fd, a.Xattrs); err != nil {
			return err
		}
		chmod := func() error { return unix.Fchmodat(unix.AT_FDCWD, path, a.Mode&0o7777, 0) }
		if r.SetMode != nil {
			plain := chmod
			chmod = func() error { return r.SetMode(a.Mode, plain) }
		}
		if err := chmod(); err != nil {
			return err
		}
	}
	return r.setTime(fd, a)
}

func (r *Receiver) setTime(fd int, a Attr) error {
	return unix.UtimesNanoAt(unix.AT_FDCWD, r.Descriptors.Path(fd), []unix.Timespec{{Nsec: unix.UTIME_OMIT}, a.Modified}, 0)
}

// setXattrs also removes the attributes that are not wanted, such as the ACL that a new file has inherited from its directory.
func (r *Receiver) setXattrs(fd int, wanted []Xattr) error {
	present, err := r.Descriptors.xattrsByPath(fd)
	for _, x := range present {
		if !slices.ContainsFunc(wanted, func(w Xattr) bool { return w.Name == x.Name }) {
			err = errors.Join(err, unix.Removexattr(r.Descriptors.Path(fd), x.Name))
		}
	}
	for _, x := range wanted {
		// Under runc, the workload could not have set an attribute that the host's filesystem lacks.
		err = errors.Join(err, ignore(unix.Setxattr(r.Descriptors.Path(fd), x.Name, x.Value, 0), unix.ENOTSUP))
	}
	return err
}
