package treesync

import (
	"crypto/rand"
	"errors"
	"io"
	"slices"

	"golang.org/x/sys/unix"
)

// MaxHeldPatch bounds a patch that is collected in memory and then written into the file itself. A larger patch is written into a
// copy. Copying a large log or database for each small change would cost far more than the change.
const MaxHeldPatch = 4 << 20

// incoming is a regular file whose content is arriving. It has no name until it is complete, so a crash leaves no part of it.
type incoming struct {
	path string
	attr Attr
	// fd is the new file, and base is the file that a patch changes. Either may be -1.
	fd, base int
	// inUpper is true if fd was made in the upper directory, and not through the overlay.
	inUpper bool
	// overwriting is true if fd is the existing file.
	overwriting bool
	held        []Message
	heldBytes   int
}

// Discard drops the file whose Data is arriving, if there is one.
func (r *Receiver) Discard() {
	if f := r.file; f != nil {
		Close(f.fd)
		Close(f.base)
		r.file = nil
	}
}

func (r *Receiver) startFile(dir int, name string, m *Message) (err error) {
	if !m.Attr.Is(unix.S_IFREG) {
		return ErrMalformed
	}
	f := &incoming{path: m.Path, attr: m.Attr, fd: -1, base: -1}
	r.file = f
	if m.Has(Patch) {
		f.base, err = r.openExisting(dir, name, true)
		return err
	}
	if r.InPlace {
		f.fd, _ = r.openExisting(dir, name, false) // If it cannot be overwritten, it is replaced.
	}
	if f.overwriting = f.fd >= 0; f.overwriting {
		err = unix.Ftruncate(f.fd, 0)
	} else {
		err = r.create(dir, f)
	}
	if err == nil {
		err = f.write(&Message{Op: Data, Data: m.Data})
	}
	if err != nil || !m.Has(Last) {
		return err
	}
	return r.finish(f, int64(len(m.Data)) != f.attr.Size)
}

// openExisting opens a regular file for writing. Opening any other kind of file could block, or have an effect.
func (r *Receiver) openExisting(dir int, name string, evenIfLinked bool) (int, error) {
	fd, err := unix.Openat(dir, name, unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return -1, err
	}
	defer Close(fd)
	var st unix.Stat_t
	if unix.Fstat(fd, &st) != nil || st.Mode&unix.S_IFMT != unix.S_IFREG || st.Nlink > 1 && !evenIfLinked {
		return -1, unix.ESTALE
	}
	return unix.Open(r.Descriptors.Path(fd), unix.O_RDWR|unix.O_CLOEXEC, 0)
}

func (r *Receiver) create(dir int, f *incoming) (err error) {
	const flags = unix.O_TMPFILE | unix.O_WRONLY | unix.O_CLOEXEC
	if !r.ViaUpper {
		// overlayfs has unnamed files only from Linux 6.10.
		if f.fd, err = unix.Openat(dir, ".", flags, f.attr.Mode&0o777); err != unix.EOPNOTSUPP || r.Upper == r.Top {
			return err
		}
	}
	f.inUpper = true
	f.fd, err = unix.Openat(r.Upper, ".", flags, 0o600)
	return err
}

func (r *Receiver) continueFile(m *Message) error {
	f := r.file
	switch {
	case m.Op == End && m.Has(Abort):
		r.Discard()
		return nil
	case m.Op == End:
		return r.finish(f, true)
	case f.fd >= 0:
		return f.write(m)
	}
	const perMessage = 256
	f.held = append(f.held, Message{Op: m.Op, Offset: m.Offset, Attr: Attr{Size: m.Attr.Size}, Data: slices.Clone(m.Data)})
	if f.heldBytes += len(m.Data) + perMessage; f.heldBytes <= MaxHeldPatch {
		return nil
	}
	dir, _, err := r.parent(f.path)
	if err == nil {
		err = r.create(dir, f)
	}
	if err == nil {
		err = copyData(f.fd, f.base)
	}
	if err != nil {
		return err
	}
	return f.writeHeld()
}

// copyData copies a file without filling its holes.
func copyData(to, from int) error {
	for at := int64(0); ; {
		data, err := unix.Seek(from, at, unix.SEEK_DATA)
		if err == nil {
			at, err = unix.Seek(from, data, unix.SEEK_HOLE)
		}
		if err != nil {
			return ignore(err, unix.ENXIO)
		}
		if err := copyRange(to, from, Range{data, at}); err != nil {
			return err
		}
	}
}

func copyRange(to, from int, r Range) error {
	var buf []byte
	for r.Start < r.End {
		source, target := r.Start, r.Start
		n, err := unix.CopyFileRange(from, &source, to, &target, int(min(r.End-r.Start, 1<<30)), 0)
		if err == unix.EXDEV { // One file is in the overlay, and the other in its upper directory.
			buf = slices.Grow(buf[:0], chunkSize)
			if n, err = unix.Pread(from, buf[:min(chunkSize, r.End-r.Start)], r.Start); err == nil {
				err = writeAt(to, buf[:n], r.Start)
			}
		}
		if err != nil || n == 0 {
			return err
		}
		r.Start += int64(n)
	}
	return nil
}

func writeAt(fd int, data []byte, offset int64) error {
	for len(data) > 0 {
		n, err := unix.Pwritev2(fd, [][]byte{data}, offset, 0)
		if n <= 0 {
			return errors.Join(err, io.ErrShortWrite)
		}
		data, offset = data[n:], offset+int64(n)
	}
	return nil
}

func (f *incoming) write(m *Message) error {
	if m.Op == Hole {
		return unix.Fallocate(f.fd, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, m.Offset, m.Attr.Size)
	}
	return writeAt(f.fd, m.Data, m.Offset)
}

func (f *incoming) writeHeld() error {
	for i := range f.held {
		if err := f.write(&f.held[i]); err != nil {
			return err
		}
	}
	f.held = nil
	return nil
}

// isPlain reports whether a new file already has all of its attributes but its time, as most have.
func (r *Receiver) isPlain(f *incoming) bool {
	var st unix.Stat_t
	if f.inUpper || len(f.attr.Xattrs) > 0 || unix.Fstat(f.fd, &st) != nil ||
		st.Mode != f.attr.Mode || st.Uid != f.attr.UID || st.Gid != f.attr.GID {
		return false
	}
	dir, _, err := r.parent(f.path)
	if err == nil && !r.dirIsPlain {
		_, err := unix.Fgetxattr(dir, "system.posix_acl_default", nil)
		r.dirIsPlain = err == unix.ENODATA || err == unix.ENOTSUP
	}
	return err == nil && r.dirIsPlain
}

func (r *Receiver) finish(f *incoming, resize bool) error {
	defer r.Discard()
	if f.fd < 0 {
		f.fd, f.base, f.overwriting = f.base, -1, true
		if err := f.writeHeld(); err != nil {
			return err
		}
	}
	if resize {
		if err := unix.Ftruncate(f.fd, f.attr.Size); err != nil {
			return err
		}
	}
	setAttrs := r.setAttrs
	if !f.overwriting && r.isPlain(f) {
		setAttrs = r.setTime
	}
	if err := setAttrs(f.fd, f.attr); err != nil || f.overwriting {
		return err
	}
	dir, name, err := r.parent(f.path)
	if err != nil {
		return err
	}
	link := func(dir int, name string) error {
		return unix.Linkat(unix.AT_FDCWD, r.Descriptors.Path(f.fd), dir, name, unix.AT_SYMLINK_FOLLOW)
	}
	if !f.inUpper {
		return r.place(dir, name, func(name string) error { return link(dir, name) })
	}
	// The overlay has never looked up the temporary name, so it finds the file there. The chown copies the directory up.
	if err := unix.Fchownat(dir, "", -1, -1, unix.AT_EMPTY_PATH); err != nil {
		return err
	}
	upper, err := OpenDir(r.Upper, r.dirPath)
	if err != nil {
		return err
	}
	defer Close(upper)
	temp := TempPrefix + rand.Text()
	if err := link(upper, temp); err != nil {
		return err
	}
	return r.renameOver(dir, temp, name)
}
