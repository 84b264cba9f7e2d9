package fileserver

import (
	"slices"
	"strings"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/fuselink"
)

// maxRangeLocks bounds the byte-range locks of one guest, each of which uses memory in the host's kernel.
const maxRangeLocks = 8192

// maxLockFiles is how many descriptors locks may use. They count against the limit on cached descriptors.
func (l limits) maxLockFiles() int { return l.descriptors / 4 }

// locks is what the server has locked on the host for one file. The guest's kernel arbitrates between its processes and sends the
// union of their locks, so the whole guest is one owner here. No request waits for a lock: the guest retries.
//
// The locks belong to open files, so they are released when the server exits.
type locks struct {
	flock, bytes lockFile
	flockKind    int16
	ranges       rangeLocks
	// mapped is set while the guest may have the file mapped for writing.
	mapped bool
	// whole is set while the lock on the host covers every byte, regardless of ranges.
	whole bool
}

// lockFile is an open file that holds locks. It is opened for writing only when a lock needs that, because the host cannot
// execute a file that is open for writing.
type lockFile struct {
	fd       int // or -1
	writable bool
}

func (fs *filesystem) SetLk(_ <-chan struct{}, in *fuse.LkIn) fuse.Status {
	return fs.with(in.NodeId, func(n *node) error {
		return fs.setLock(n, in.LkFlags, rangeLock{in.Lk.Start, in.Lk.End, int16(in.Lk.Typ)})
	})
}

// setLock takes, changes or releases one lock. flags selects flock, the mapping lock or a byte-range lock.
func (fs *filesystem) setLock(n *node, flags uint32, change rangeLock) (err error) {
	if !change.valid() || n.key.kind != unix.S_IFREG && (!n.isDir() || flags != fuse.LK_FLOCK) {
		return unix.EINVAL
	}
	if n.locks == nil {
		n.locks = &locks{flock: lockFile{fd: -1}, bytes: lockFile{fd: -1}, flockKind: unix.F_UNLCK}
	}
	l := n.locks
	defer fs.closeUnusedLockFiles(n)
	if l.bytes.writable && change.kind == unix.F_UNLCK {
		// Closing the file raises an event, which the guest need not hear. Note that first: the next holder may write at once.
		_, _ = fs.noteGuestChange(n, l.bytes.fd)
	}
	switch flags {
	case fuse.LK_FLOCK:
		err = fs.setFlock(n, change.kind)
	case fuselink.LockMapping:
		err = fs.setMapped(n, change.kind != unix.F_UNLCK)
	default:
		err = fs.setBytes(n, change)
	}
	if err == nil && change.kind != unix.F_UNLCK {
		fs.revoke(n) // The previous holder may have written through a mapping, which raises no event.
	}
	return err
}

func (fs *filesystem) setFlock(n *node, kind int16) error {
	l, how := n.locks, unix.LOCK_SH
	switch kind {
	case unix.F_UNLCK:
		l.flockKind = kind // Closing the file releases the lock.
		return nil
	case unix.F_WRLCK:
		how = unix.LOCK_EX
	}
	err := fs.openLockFile(n, &l.flock, false)
	if err == nil {
		err = unix.Flock(l.flock.fd, how|unix.LOCK_NB)
	}
	if err == unix.EBADF { // NFS emulates flock with a byte-range lock, and an exclusive lock then needs a writable file.
		fs.closeLockFile(&l.flock)
		if err = fs.openLockFile(n, &l.flock, true); err == nil {
			err = unix.Flock(l.flock.fd, how|unix.LOCK_NB)
		}
	}
	l.flockKind = kind
	if err != nil {
		l.flockKind = unix.F_UNLCK // As in flock(2), a change of type that fails loses the lock.
	}
	return err
}

func (fs *filesystem) setBytes(n *node, change rangeLock) (err error) {
	l := n.locks
	next := l.ranges.with(change)
	if len(next) > len(l.ranges) && fs.rangeLocks+len(next)-len(l.ranges) > maxRangeLocks {
		return unix.ENOLCK
	}
	if change.kind == unix.F_WRLCK && !l.bytes.writable {
		if err := fs.openForWriteLock(n, change); err != nil {
			return err
		}
	}
	switch {
	case !l.whole && len(next) > 0 && n.isSQLiteMemory():
		err = fs.claimSQLiteMemory(n)
	case !l.whole && len(next) > 0:
		if err = fs.openLockFile(n, &l.bytes, false); err == nil {
			err = l.bytes.set(change)
		}
	}
	if err == nil {
		l.ranges, fs.rangeLocks = next, fs.rangeLocks+len(next)-len(l.ranges)
	}
	return err
}

func (f lockFile) set(changes ...rangeLock) error {
	for _, s := range changes {
		if err := unix.FcntlFlock(uintptr(f.fd), unix.F_OFD_SETLK, s.fcntl()); err == unix.EACCES {
			return unix.EAGAIN
		} else if err != nil {
			return err
		}
	}
	return nil
}

// conflict returns another owner's lock that conflicts with wanted, or else a range of type F_UNLCK.
func (f lockFile) conflict(wanted rangeLock) (found rangeLock, pid int32, err error) {
	lock := wanted.fcntl()
	err = unix.FcntlFlock(uintptr(f.fd), unix.F_OFD_GETLK, lock)
	return rangeLockOf(lock), lock.Pid, err
}

// openForWriteLock moves a file's byte-range locks to a descriptor that can take a write lock. They are all read locks, so both
// descriptors can hold them for a moment.
func (fs *filesystem) openForWriteLock(n *node, wanted rangeLock) error {
	l, next := n.locks, lockFile{fd: -1}
	if l.whole {
		return unix.EROFS // The file would already be open for writing if that were possible.
	}
	// Test for a conflict first: closing a writable file looks like a save to watchers, and a waiting process retries often.
	if err := fs.openLockFile(n, &l.bytes, false); err != nil {
		return err
	}
	if other, _, err := l.bytes.conflict(wanted); err == nil && other.kind != unix.F_UNLCK {
		return unix.EAGAIN
	}
	if err := fs.openLockFile(n, &next, true); err != nil {
		return err
	}
	if err := next.set(l.ranges...); err != nil {
		fs.closeLockFile(&next)
		return err
	}
	fs.closeLockFile(&l.bytes)
	l.bytes = next
	_, _ = fs.noteGuestChange(n, next.fd) // A refused lock closes the file again, and the guest need not hear that event.
	return nil
}

// setMapped grants or ends the guest's right to map a file for writing. Two kernels cannot share memory, so the right is a write
// lock on every byte. It keeps out other guests, and any host program that locks what it maps.
func (fs *filesystem) setMapped(n *node, mapped bool) error {
	l := n.locks
	if !mapped {
		l.mapped = false
		if !l.whole || n.isSQLiteMemory() {
			return nil
		}
		l.whole = false
		return l.bytes.set(l.ranges.withGaps()...)
	}
	if !l.bytes.writable {
		if n.writing == 0 && fs.hasOtherWriters(n) {
			return unix.EAGAIN
		}
		if err := fs.openForWriteLock(n, wholeFile); err != nil {
			return err
		}
	}
	if err := l.bytes.set(wholeFile); err != nil {
		return err
	}
	l.mapped, l.whole = true, true
	return nil
}

// hasOtherWriters reports whether a host program may have mapped the file without a lock. It probes with a read lease, which the
// kernel grants only to the owner of a file that nobody has open for writing. Closing the file ends the lease.
func (fs *filesystem) hasOtherWriters(n *node) bool {
	probe := lockFile{fd: -1}
	if fs.openLockFile(n, &probe, false) != nil {
		return false
	}
	defer fs.closeLockFile(&probe)
	st, err := statFD(probe.fd)
	// A network filesystem refuses a lease for other reasons too.
	return err == nil && raisesEvents(probe.fd) && unix.EAGAIN == createAs(fuse.Owner{Uid: st.Uid, Gid: st.Gid}, 0, func() error {
		_, err := unix.FcntlInt(uintptr(probe.fd), unix.F_SETLEASE, unix.F_RDLCK)
		return err
	})
}

// isSQLiteMemory reports whether a file is named like SQLite's WAL index, which SQLite locks before it maps the file.
func (n *node) isSQLiteMemory() bool {
	return slices.ContainsFunc(n.links, func(l link) bool { return strings.HasSuffix(l.name, "-shm") })
}

// claimSQLiteMemory locks the whole file at the guest's first lock, so that SQLite elsewhere sees a busy database and retries. If
// two kernels both got as far as the mapping, each would be refused because of the other's lock.
func (fs *filesystem) claimSQLiteMemory(n *node) error {
	l, all := n.locks, wholeFile
	if !l.bytes.writable && fs.openForWriteLock(n, all) != nil {
		// The file is locked elsewhere, or this guest can only read it. A reader may join other readers, but never a writer.
		if err := fs.openLockFile(n, &l.bytes, false); err != nil {
			return err
		}
		other, _, err := l.bytes.conflict(all)
		if err != nil {
			return err
		}
		all.kind = unix.F_RDLCK
		if other.kind != unix.F_UNLCK && other != all || !n.key.share.ReadOnly && fs.prepareOpen(n, unix.O_RDWR) == nil {
			return unix.EAGAIN
		}
	}
	err := l.bytes.set(all)
	l.whole = err == nil
	return err
}

func (fs *filesystem) GetLk(_ <-chan struct{}, in *fuse.LkIn, out *fuse.LkOut) fuse.Status {
	return fs.with(in.NodeId, func(n *node) error {
		wanted, asker := rangeLock{in.Lk.Start, in.Lk.End, int16(in.Lk.Typ)}, lockFile{fd: -1}
		if !wanted.valid() || wanted.kind == unix.F_UNLCK || n.key.kind != unix.S_IFREG {
			return unix.EINVAL
		}
		if n.locks != nil && n.locks.bytes.fd >= 0 {
			asker = n.locks.bytes
		} else if err := fs.openLockFile(n, &asker, false); err != nil {
			return err
		} else {
			defer fs.closeLockFile(&asker)
		}
		found, pid, err := asker.conflict(wanted)
		out.Lk = fuse.FileLock{Start: found.first, End: found.last, Typ: uint32(found.kind), Pid: uint32(min(pid, 0))}
		return err
	})
}

// openLockFile opens f, unless it is already open.
func (fs *filesystem) openLockFile(n *node, f *lockFile, writable bool) error {
	if f.fd >= 0 {
		return nil
	}
	if fs.lockFiles >= fs.limits.maxLockFiles() {
		return unix.ENOLCK
	}
	access := unix.O_RDONLY
	if writable {
		access = unix.O_RDWR
	}
	if err := fs.prepareOpen(n, access); err != nil {
		return err
	}
	fd, err := fs.reopen(n.fd, access)
	if err == nil {
		*f = lockFile{fd, writable}
		fs.lockFiles++
	}
	return err
}

func (fs *filesystem) closeLockFile(f *lockFile) {
	if f.fd >= 0 {
		closeFD(f.fd)
		*f = lockFile{fd: -1}
		fs.lockFiles--
	}
}

func (fs *filesystem) closeUnusedLockFiles(n *node) {
	l := n.locks
	if l.flockKind == unix.F_UNLCK {
		fs.closeLockFile(&l.flock)
	}
	if len(l.ranges) == 0 && !l.mapped {
		fs.closeLockFile(&l.bytes)
		l.whole = false
	}
	if l.flock.fd < 0 && l.bytes.fd < 0 {
		n.locks = nil
	}
}

// dropLocks releases all of the guest's locks on a file.
func (fs *filesystem) dropLocks(n *node) {
	if l := n.locks; l != nil {
		fs.rangeLocks -= len(l.ranges)
		l.flockKind, l.ranges, l.mapped = unix.F_UNLCK, nil, false
		fs.closeUnusedLockFiles(n)
	}
}
