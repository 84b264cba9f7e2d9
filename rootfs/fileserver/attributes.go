package fileserver

import (
	"cmp"
	"math/bits"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/fuselink"
)

// stat returns the attributes of n through its descriptor, and updates n's key if the inode number has changed.
func (fs *filesystem) stat(n *node, fd int) (*unix.Statx_t, error) {
	st, err := statFD(fd)
	if err == nil && !n.is(st) {
		fs.rekey(n, st)
	}
	return st, err
}

// noteGuestChange records a change made by the guest, so that the resulting inotify event is not sent back to it.
func (fs *filesystem) noteGuestChange(n *node, fd int) (*unix.Statx_t, error) {
	fs.revoke(n)
	st, err := fs.stat(n, fd)
	if err == nil {
		fs.noteGuestStamp(n, stampOf(st))
	}
	return st, err
}

func (fs *filesystem) noteGuestStamp(n *node, after stamp) {
	n.guestStamp, n.guestRound = after, fs.watcher.round
}

// isEcho reports whether an event for n was caused by the guest. A second change within one clock tick may leave the stamp as it
// is, so the stamp counts only during the first read of events after the guest's change.
func (fs *filesystem) isEcho(n *node, st *unix.Statx_t) bool {
	return n.writing > 0 || n.guestRound == fs.watcher.round && stampOf(st) == n.guestStamp
}

// deviceShift leaves room for a device's index above the host's inode number.
const deviceShift = 44

// inodeNumbers keeps the inode numbers of different host devices apart, because the guest sees a single device.
type inodeNumbers struct {
	devices    map[uint64]uint64 // the index of each host device number, in order of first use
	firstIndex uint64            // how many indexes were used before a restore
	// restored holds the numbers from before a restore. SQLite refuses to write to a file whose inode number has changed.
	restored map[inode]uint64
}

func (m *inodeNumbers) nextIndex() uint64 { return m.firstIndex + uint64(len(m.devices)) }

func (m *inodeNumbers) of(file inode) uint64 {
	if number, ok := m.restored[file]; ok {
		return number
	}
	return file.number ^ m.index(file.device)<<deviceShift
}

func (m *inodeNumbers) index(device uint64) uint64 {
	index, ok := m.devices[device]
	if !ok {
		index = m.nextIndex()
		m.devices[device] = index
	}
	return index
}

// reportedAttributes lists statx attributes in the order of their bits in fuse_attr.flags.
var reportedAttributes = [...]uint64{
	unix.STATX_ATTR_COMPRESSED, unix.STATX_ATTR_IMMUTABLE, unix.STATX_ATTR_APPEND,
	unix.STATX_ATTR_NODUMP, unix.STATX_ATTR_ENCRYPTED, unix.STATX_ATTR_VERITY,
}

// attr converts attributes for the guest, and fills in the spare fields if the guest's kernel has fuselink.Extensions.
func (fs *filesystem) attr(n *node, st *unix.Statx_t) fuse.Attr {
	attr := fuse.Attr{
		Ino: fs.numberOf(n, st), Size: st.Size, Blocks: st.Blocks,
		Atime: uint64(st.Atime.Sec), Atimensec: st.Atime.Nsec,
		Mtime: uint64(st.Mtime.Sec), Mtimensec: st.Mtime.Nsec,
		Ctime: uint64(st.Ctime.Sec), Ctimensec: st.Ctime.Nsec,
		Mode: uint32(st.Mode), Nlink: st.Nlink, Owner: fuse.Owner{Uid: st.Uid, Gid: st.Gid},
		Rdev: uint32(unix.Mkdev(st.Rdev_major, st.Rdev_minor)),
		// Programs size their buffers by this, and each write is a round trip.
		Blksize: 64 << 10,
	}
	if !fs.extended {
		return attr
	}
	if !n.key.share.Root {
		attr.Flags |= fuselink.AttrLive | uint32(fs.numbers.index(n.key.device)%64)<<fuselink.AttrDeviceShift
	}
	if fs.lacksACL(n) {
		attr.Flags |= fuselink.AttrNoACL
	}
	if st.Mask&unix.STATX_BTIME != 0 && n.key.kind != unix.S_IFCHR && n.key.kind != unix.S_IFBLK {
		attr.Flags |= fuselink.AttrBirth
		attr.Rdev, attr.Blksize = uint32(st.Btime.Sec), st.Btime.Nsec
	}
	for i, attribute := range reportedAttributes {
		if st.Attributes&attribute != 0 {
			attr.Flags |= 1 << (fuselink.AttrSetShift + i)
		}
		if st.Attributes_mask&attribute != 0 {
			attr.Flags |= 1 << (fuselink.AttrKnownShift + i)
		}
	}
	if st.Mask&unix.STATX_DIOALIGN != 0 {
		length := func(alignment uint32) uint32 { return uint32(min(bits.Len32(alignment), 15)) }
		attr.Flags |= fuselink.AttrAlignment | length(st.Dio_mem_align)<<fuselink.AttrMemoryShift | length(st.Dio_offset_align)<<fuselink.AttrOffsetShift
	}
	return attr
}

func (fs *filesystem) fillAttr(n *node, st *unix.Statx_t, out *fuse.AttrOut) {
	out.Attr = fs.attr(n, st)
	out.SetTimeout(fs.attrTimeout(n, st))
}

// fillShareListAttr describes the directory that lists the shares.
func (fs *filesystem) fillShareListAttr(out *fuse.AttrOut) {
	out.Attr = fuse.Attr{Ino: fuse.FUSE_ROOT_ID, Mode: unix.S_IFDIR | 0o111, Nlink: 2}
	out.SetTimeout(fs.longestTimeout())
}

// fillEntry describes n in the reply to a lookup, and counts the reference that the reply gives the guest.
func (fs *filesystem) fillEntry(n *node, st *unix.Statx_t, nameTimeout time.Duration, out *fuse.EntryOut) {
	n.lookups++
	out.NodeId, out.Generation, out.Attr = n.id, uint64(fs.generation), fs.attr(n, st)
	out.SetEntryTimeout(nameTimeout)
	out.SetAttrTimeout(fs.attrTimeout(n, st))
}

func (fs *filesystem) GetAttr(_ <-chan struct{}, in *fuse.GetAttrIn, out *fuse.AttrOut) fuse.Status {
	if in.NodeId == fuse.FUSE_ROOT_ID {
		fs.fillShareListAttr(out)
		return fuse.OK
	}
	return fs.withFD(in.NodeId, func(n *node, fd int) error {
		st, err := fs.stat(n, fd)
		if err == nil {
			fs.fillAttr(n, st, out)
		}
		return err
	})
}

// checkMode refuses set-ID files, which would grant privilege on the host. Host users cannot reach a container's root.
func (e *servedShare) checkMode(mode uint32) error {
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
		if err := fs.checkChange("setattr", n, fd); err != nil {
			return err
		}
		err := fs.setMetadata(n, fd, in)
		st, statErr := fs.noteGuestChange(n, fd)
		if err := cmp.Or(err, statErr); err != nil {
			return err
		}
		fs.fillAttr(n, st, out)
		return nil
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
		if err := fs.checkVisible("read", n, fd); err != nil {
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
