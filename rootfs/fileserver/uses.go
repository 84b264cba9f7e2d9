package fileserver

import (
	"fmt"
	"math"
	"slices"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/fuselink"
)

// This file saves and restores what the guest's programs do with a node: they have it open, lock it or watch it.

func (s *saver) uses(n *node) {
	if n.holds > 0 {
		s.numbers(recordHolds, n.id, uint64(n.holds))
	}
	if n.followed {
		s.numbers(recordFollowed, n.id)
	}
	if n.locks == nil {
		return
	}
	lock := func(flags uint64, held span) {
		s.numbers(recordLock, n.id, flags, held.first, held.last, uint64(held.kind))
	}
	if n.locks.mapped || slices.ContainsFunc(n.locks.spans, func(held span) bool { return held.kind == unix.F_WRLCK }) {
		if st, err := statFD(n.locks.bytes.fd); err == nil && st.Nlink > 0 {
			s.numbers(recordUnchanged, n.id, st.Size, uint64(nanos(st.Mtime)))
			s.text(s.fs.lastPath(n, n.locks.bytes.fd))
		}
	}
	if n.locks.flockKind != unix.F_UNLCK {
		lock(fuse.LK_FLOCK, span{0, lastByte, n.locks.flockKind})
	}
	if n.locks.mapped {
		lock(fuselink.LockMapping, wholeFile)
	}
	for _, held := range n.locks.spans {
		lock(0, held)
	}
}

// used reads a reference to a node, which is nil if its file is gone.
func (l *loader) used() *node {
	if saved := l.earlier(); saved != nil {
		return l.fs.byID[saved.id]
	}
	return nil
}

func (l *loader) holds() {
	if n, count := l.used(), l.upTo(math.MaxInt64); n != nil {
		_ = l.fs.addHolds(n, int64(count)) // The guest hears of a file that is gone when it uses it.
	}
}

// followed tells the guest's watchers that they have missed events, so that they look again.
func (l *loader) followed() {
	if n := l.used(); n != nil && !n.followed {
		l.fs.watch(n)
		n.followed = true
		l.outdated.event(n, hostEvent{mask: unix.IN_Q_OVERFLOW})
	}
}

// unchanged fails the restore if a file that the guest was writing has changed. Nothing has held its lock meanwhile, and the
// guest's program would finish its transaction on top of the change.
func (l *loader) unchanged() error {
	n, size, modified, path := l.used(), l.number(), int64(l.number()), l.text(2*unix.PathMax)
	if n != nil {
		if fd, err := l.fs.descriptor(n); err == nil {
			if st, err := statFD(fd); err == nil && st.Size == size && nanos(st.Mtime) == modified {
				return nil
			}
		}
	}
	return fmt.Errorf("the container had %q locked or mapped for writing, and the file has changed since: going on could corrupt it", path)
}

// lock fails the restore if somebody else has the lock now, since the guest's program would go on as if it still held it.
func (l *loader) lock() error {
	n, flags := l.used(), uint32(l.upTo(math.MaxUint32))
	held := span{l.number(), l.number(), int16(l.upTo(math.MaxInt16))}
	if n == nil || l.err != nil {
		return nil
	}
	switch err := l.fs.setLock(n, flags, held); err {
	case nil:
		return nil
	case unix.EAGAIN:
		return fmt.Errorf("the container had locked or mapped %q, and another container or program has it now", l.fs.lastPath(n, n.fd))
	default:
		return fmt.Errorf("lock a file in the mount at %q again: %w", n.key.share.Target, err)
	}
}
