package fileserver

import (
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

// maxPiece bounds one piece of a file's data in a saved state.
const maxPiece = 64 << 10

// canRecreate reports whether a file of this type can be in use without a name, and can be recreated by a restore.
func canRecreate(kind uint16) bool {
	return kind == unix.S_IFREG || kind == unix.S_IFDIR || kind == unix.S_IFIFO || kind == unix.S_IFSOCK
}

// saveUnnamed writes the mode, owner, atime and mtime. For a regular file it adds the size and the pieces of data, each followed
// by its offset. An empty piece ends the data.
func (s *saver) saveUnnamed(n *node) error {
	if len(s.fs.scratchShares(n.key.share)) == 0 {
		return errNoPlace
	}
	st, err := statFD(n.fd)
	if err != nil {
		return err
	}
	s.numbers(recordUnnamed, n.id, uint64(st.Mode&0o7777), uint64(st.Uid), uint64(st.Gid), uint64(nanos(st.Atime)), uint64(nanos(st.Mtime)))
	if n.key.kind != unix.S_IFREG {
		return nil
	}
	s.numbers(st.Size)
	defer s.bytes(nil)
	return s.fs.withOpenFile(n.fd, unix.O_RDONLY, func(fd int) error {
		buf := make([]byte, min(st.Size, maxPiece))
		for offset := int64(0); ; {
			start, err := unix.Seek(fd, offset, unix.SEEK_DATA)
			if err == unix.ENXIO {
				return nil
			} else if err != nil {
				return err
			}
			size, err := unix.Pread(fd, buf, start)
			if err != nil || size == 0 {
				return err
			}
			s.unnamedBytes += int64(size)
			if s.unnamedBytes > s.fs.limits.unnamedBytes {
				return fmt.Errorf("such files hold more than %d MiB", s.fs.limits.unnamedBytes>>20)
			}
			s.bytes(buf[:size])
			s.numbers(uint64(start))
			offset = start + int64(size)
		}
	})
}

// loadUnnamed recreates the file that saveUnnamed wrote, and returns an O_PATH descriptor of it.
func (l *loader) loadUnnamed(saved *savedNode) (int, error) {
	mode := uint32(saved.kind) | uint32(l.upTo(0o7777))
	owner := fuse.Owner{Uid: uint32(l.upTo(math.MaxUint32)), Gid: uint32(l.upTo(math.MaxUint32))}
	times := []unix.Timespec{unix.NsecToTimespec(int64(l.number())), unix.NsecToTimespec(int64(l.number()))}
	if !l.require(canRecreate(saved.kind), "a file of that kind needs a name") {
		return -1, l.err
	}
	if saved.share.checkMode(mode) != nil {
		mode &^= unix.S_ISUID | unix.S_ISGID
	}
	fd, err := l.fs.makeUnnamed(saved.share, saved.kind, owner)
	if err != nil {
		return -1, err
	}
	if saved.kind == unix.S_IFREG {
		err = l.fs.withOpenFile(fd, unix.O_WRONLY, l.fill)
	}
	if err == nil {
		err = errors.Join(withMode(mode, func() error { return unix.Chmod(l.fs.path(fd), mode) }), unix.UtimesNano(l.fs.path(fd), times))
	}
	if err != nil {
		closeFD(fd)
	}
	return fd, err
}

func (l *loader) fill(fd int) error {
	size := l.upTo(math.MaxInt64)
	for piece := l.bytes(maxPiece); len(piece) > 0; piece = l.bytes(maxPiece) {
		offset := int64(l.upTo(size))
		l.unnamedBytes += int64(len(piece))
		if !l.require(l.unnamedBytes <= l.fs.limits.unnamedBytes, "it carries too much data") {
			break
		}
		for len(piece) > 0 {
			n, err := unix.Pwritev2(fd, [][]byte{piece}, offset, 0)
			if err != nil {
				return err
			}
			piece, offset = piece[n:], offset+int64(n)
		}
	}
	if l.err != nil {
		return l.err
	}
	return unix.Ftruncate(fd, int64(size))
}

var errNoPlace = errors.New("neither its mount nor the container's root is writable")

// scratchShares returns the shares in which own's unnamed files can be recreated. Roots come first: nobody watches them.
func (fs *filesystem) scratchShares(own *servedShare) []*servedShare {
	roots := slices.DeleteFunc(slices.Clone(fs.exports), func(e *servedShare) bool { return !e.Root || e == own })
	return slices.DeleteFunc(append(roots, own), func(e *servedShare) bool { return e.ReadOnly || !e.top.isDir() })
}

// makeUnnamed creates a file without a name. It prefers O_TMPFILE in the file's share, where the guest can still link it.
func (fs *filesystem) makeUnnamed(own *servedShare, kind uint16, owner fuse.Owner) (fd int, err error) {
	err = errNoPlace
	if kind == unix.S_IFREG && !own.ReadOnly {
		fd, err = fs.openTmpfile(own.top.fd, owner, 0o600)
	}
	for _, e := range fs.scratchShares(own) {
		if err == nil {
			break
		}
		var random [16]byte
		fillRandom(random[:])
		name := fmt.Sprintf(".agentvm-%x", random)
		if err = fs.checkNameChange(e.top, e.top.fd, creation(name, uint32(kind))); err == nil {
			err = createAs(owner, 0, func() (err error) {
				fd, err = makeAndRemove(e.top.fd, name, kind)
				return err
			})
		}
	}
	return fd, err
}

// makeAndRemove replaces O_TMPFILE, which creates only regular files, and which overlayfs lacks before Linux 6.10.
func makeAndRemove(dirFD int, name string, kind uint16) (fd int, err error) {
	flags := 0
	if kind == unix.S_IFDIR {
		flags, err = unix.AT_REMOVEDIR, unix.Mkdirat(dirFD, name, 0o700)
	} else {
		err = unix.Mknodat(dirFD, name, uint32(kind)|0o600, 0)
	}
	if err != nil {
		return -1, err
	}
	fd, err = openAt(dirFD, name, unix.O_PATH, 0)
	if removal := unix.Unlinkat(dirFD, name, flags); err == nil && removal != nil {
		closeFD(fd)
		return -1, removal
	}
	return fd, err
}
