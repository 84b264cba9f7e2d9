package fileserver

import (
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

// stat returns the state of the node that fd belongs to.
func (fs *filesystem) stat(n *node, fd int) (*unix.Statx_t, error) {
	st, err := statFD(fd)
	if err == nil && !n.is(st) {
		fs.rekey(n, st)
	}
	return st, err
}

// changed notes a change that the guest made, so that its echo from inotify is not taken for news.
func (fs *filesystem) changed(n *node, fd int) (*unix.Statx_t, error) {
	fs.revoke(n)
	st, err := fs.stat(n, fd)
	if err == nil {
		fs.noteOwn(n, stampOf(st))
	}
	return st, err
}

func (fs *filesystem) noteOwn(n *node, after stamp) { n.ours, n.oursRound = after, fs.watcher.round }

// isEcho reports whether an event for n comes from the guest's own change. The stamp alone cannot tell, because a second
// change within one tick of the host's clock may leave it as it is. So only the next reading of events can have an echo.
func (fs *filesystem) isEcho(n *node, st *unix.Statx_t) bool {
	return n.writing > 0 || n.oursRound == fs.watcher.round && stampOf(st) == n.ours
}

// deviceShift leaves room for a device's index above the host's inode number.
const deviceShift = 44

// numbering keeps the inode numbers of several host devices apart, since the guest sees them all as one.
type numbering struct {
	devices map[uint64]uint64 // the host's device numbers, in order of appearance
	earlier uint64            // indexes that were given out before a restore
	// kept has the numbers from before a restore. SQLite, for one, refuses to write once its file has another.
	kept map[inode]uint64
}

func (m *numbering) nextIndex() uint64 { return m.earlier + uint64(len(m.devices)) }

func (m *numbering) of(file inode) uint64 {
	if number, ok := m.kept[file]; ok {
		return number
	}
	return file.number ^ m.index(file.device)<<deviceShift
}

func (m *numbering) index(device uint64) uint64 {
	index, ok := m.devices[device]
	if !ok {
		index = m.nextIndex()
		m.devices[device] = index
	}
	return index
}

func (fs *filesystem) attr(st *unix.Statx_t) fuse.Attr {
	return fuse.Attr{
		Ino: fs.numbers.of(inodeOf(st)), Size: st.Size, Blocks: st.Blocks,
		Atime: uint64(st.Atime.Sec), Atimensec: st.Atime.Nsec,
		Mtime: uint64(st.Mtime.Sec), Mtimensec: st.Mtime.Nsec,
		Ctime: uint64(st.Ctime.Sec), Ctimensec: st.Ctime.Nsec,
		Mode: uint32(st.Mode), Nlink: st.Nlink, Owner: fuse.Owner{Uid: st.Uid, Gid: st.Gid},
		Rdev: uint32(unix.Mkdev(st.Rdev_major, st.Rdev_minor)),
		// Programs size their buffers by this, and each write is a round trip.
		Blksize: 64 << 10,
	}
}

func (fs *filesystem) describe(n *node, st *unix.Statx_t, out *fuse.AttrOut) {
	out.Attr = fs.extendedAttr(n, st)
	out.SetTimeout(fs.attrTimeout(n, st))
}

// describeTop describes the directory that lists the shares.
func describeTop(out *fuse.AttrOut) {
	out.Attr = fuse.Attr{Ino: fuse.FUSE_ROOT_ID, Mode: unix.S_IFDIR | 0o111, Nlink: 2}
	out.SetTimeout(longTimeout)
}

// introduce gives the guest one more reference to n.
func (fs *filesystem) introduce(n *node, st *unix.Statx_t, nameTimeout time.Duration, out *fuse.EntryOut) {
	n.lookups++
	out.NodeId, out.Attr = n.id, fs.extendedAttr(n, st)
	out.SetEntryTimeout(nameTimeout)
	out.SetAttrTimeout(fs.attrTimeout(n, st))
}

func (fs *filesystem) GetAttr(_ <-chan struct{}, in *fuse.GetAttrIn, out *fuse.AttrOut) fuse.Status {
	if in.NodeId == fuse.FUSE_ROOT_ID {
		describeTop(out)
		return fuse.OK
	}
	return fs.withFD(in.NodeId, func(n *node, fd int) error {
		st, err := fs.stat(n, fd)
		if err == nil {
			fs.describe(n, st, out)
		}
		return err
	})
}

// checkMode refuses a file that would be privilege on the host. A container's root is out of its users' reach.
func (e *exported) checkMode(mode uint32) error {
	if !e.Root && mode&unix.S_IFMT != unix.S_IFDIR && mode&(unix.S_ISUID|unix.S_ISGID) != 0 {
		return unix.EPERM
	}
	return nil
}

func (fs *filesystem) SetAttr(_ <-chan struct{}, in *fuse.SetAttrIn, out *fuse.AttrOut) fuse.Status {
	if size, ok := in.GetSize(); ok {
		truncate := func(fd int) error { return unix.Ftruncate(fd, int64(size)) }
		if status := fs.withData(in.NodeId, unix.O_WRONLY, truncate); !status.Ok() {
			return status
		}
	}
	return fs.withFD(in.NodeId, func(n *node, fd int) error {
		if err := fs.mayChange("setattr", n, fd); err != nil {
			return err
		}
		err := fs.setMetadata(n, fd, in)
		st, statErr := fs.changed(n, fd)
		if err != nil {
			return err
		}
		if statErr == nil {
			fs.describe(n, st, out)
		}
		return statErr
	})
}

func (fs *filesystem) setMetadata(n *node, fd int, in *fuse.SetAttrIn) error {
	uid, setUID := in.GetUID()
	gid, setGID := in.GetGID()
	if setUID || setGID {
		if err := unix.Fchownat(fd, "", int(int32(uid)), int(int32(gid)), unix.AT_EMPTY_PATH); err != nil {
			return err
		}
	}
	if mode, ok := in.GetMode(); ok {
		if n.key.kind == unix.S_IFLNK {
			return unix.EOPNOTSUPP
		}
		if err := n.key.share.checkMode(uint32(n.key.kind) | mode); err != nil {
			return err
		}
		if err := withMode(mode, func() error { return unix.Chmod(fs.path(fd), mode) }); err != nil {
			return err
		}
	}
	if in.Valid&(fuse.FATTR_ATIME|fuse.FATTR_MTIME) == 0 {
		return nil
	}
	when := func(set, now uint32, sec uint64, nsec uint32) unix.Timespec {
		switch {
		case in.Valid&set == 0:
			return unix.Timespec{Nsec: unix.UTIME_OMIT}
		case in.Valid&now != 0:
			return unix.Timespec{Nsec: unix.UTIME_NOW}
		}
		return unix.Timespec{Sec: int64(sec), Nsec: int64(nsec)}
	}
	return unix.UtimesNano(fs.path(fd), []unix.Timespec{
		when(fuse.FATTR_ATIME, fuse.FATTR_ATIME_NOW, in.Atime, in.Atimensec),
		when(fuse.FATTR_MTIME, fuse.FATTR_MTIME_NOW, in.Mtime, in.Mtimensec),
	})
}

func (fs *filesystem) Readlink(_ <-chan struct{}, in *fuse.InHeader) (target []byte, status fuse.Status) {
	status = fs.withFD(in.NodeId, func(n *node, fd int) error {
		if err := fs.mayUse("read", n, fd); err != nil {
			return err
		}
		text, err := readlink(fd, "")
		target = []byte(text)
		return err
	})
	return target, status
}

func (fs *filesystem) StatFs(_ <-chan struct{}, in *fuse.InHeader, out *fuse.StatfsOut) fuse.Status {
	if in.NodeId == fuse.FUSE_ROOT_ID {
		return fuse.OK
	}
	return fs.withFD(in.NodeId, func(_ *node, fd int) error {
		var disk unix.Statfs_t
		err := unix.Fstatfs(fd, &disk)
		*out = fuse.StatfsOut{
			Blocks: disk.Blocks, Bfree: disk.Bfree, Bavail: disk.Bavail, Files: disk.Files, Ffree: disk.Ffree,
			Bsize: uint32(disk.Bsize), Frsize: uint32(disk.Frsize), NameLen: uint32(disk.Namelen),
		}
		return err
	})
}
