package fileserver

import (
	"bytes"
	"encoding/binary"
	"slices"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/fuselink"
	"github.com/agentvm/agentvm/internal/wire/stream"
)

// maxRecentNames exceeds the number of notices that can be in flight to the guest, since each is over 32 bytes long.
const maxRecentNames = stream.Window / 32

type expiredName struct {
	dir  uint64
	name string
}

// noteExpired remembers a name that the server has expired and dropped. A checkpoint can lose the notice, so a restore
// expires the most recent names again.
func (fs *filesystem) noteExpired(dir *node, name string) {
	fs.expired = append(fs.expired, expiredName{dir.id, name})
	if len(fs.expired) > maxRecentNames {
		fs.expired = fs.expired[1:]
	}
}

// notices is a batch of FUSE notifications, which invalidate parts of the guest's cache.
type notices struct {
	names  []byte
	inodes map[*node]bool
	events []byte
}

// expireName makes the guest look the name up again before its next use. Mounts below it stay.
func (b *notices) expireName(dir *node, name string) { b.name(dir.id, name, fuse.EXPIRE_ONLY) }

func (b *notices) name(dir uint64, name string, flags uint32) {
	b.names = fuselink.AppendHeader(b.names, 16+len(name)+1, -int32(fuse.NOTIFY_INVAL_ENTRY), 0)
	b.names = append(b.names, bytesOf(&fuse.NotifyInvalEntryOut{Parent: dir, NameLen: uint32(len(name)), Flags: flags})...)
	b.names = append(append(b.names, name...), 0)
}

// encode puts names first, because the guest handles a name only after any lookup in flight, and then knows the inode. Events
// come last, so that a watcher in the guest can see the change that it is told about.
func (b *notices) encode() []byte {
	buf := b.names
	for n := range b.inodes {
		buf = appendInodeNotice(buf, n.id)
	}
	return append(buf, b.events...)
}

func appendInodeNotice(buf []byte, id uint64) []byte {
	buf = fuselink.AppendHeader(buf, 24, -int32(fuse.NOTIFY_INVAL_INODE), 0)
	return append(buf, bytesOf(&fuse.NotifyInvalInodeOut{Ino: id})...) // A length of 0 invalidates all of the data.
}

// reportChanges turns inotify events into notices, until the watcher is closed.
func (fs *filesystem) reportChanges(send func([]byte)) {
	events, err := fs.watcher.events.SyscallConn() // This fails if there is no inotify instance.
	for err == nil {
		if err = events.Read(func(uintptr) bool { return fs.readEvents() }); err == nil {
			fs.noteWork()
			send(nil)
		}
	}
}

// readEvents posts the notices for all queued events, and reports whether there were any.
func (fs *filesystem) readEvents() (some bool) {
	fs.mu.Lock()
	defer fs.unlock()
	w := &fs.watcher
	raw, err := w.events.SyscallConn()
	if err != nil {
		return false
	}
	b := &notices{inodes: map[*node]bool{}}
	for count, more := 0, true; more && count <= maxQueuedEvents; {
		size := 0
		_ = raw.Control(func(fd uintptr) { size, _ = unix.Read(int(fd), w.buf) }) // Either call fails only if nothing is queued.
		more = size > len(w.buf)-maxEventSize
		for events := w.buf[:max(size, 0)]; len(events) > 0; count++ {
			wd, e := nextEvent(&events)
			fs.handleEvent(b, wd, e)
			some = true
		}
	}
	w.round++
	fs.outbox = append(fs.outbox, b.encode()...)
	return some
}

// hostEvent is an inotify event on the host.
type hostEvent struct {
	mask, cookie uint32
	name         string
}

func (fs *filesystem) handleEvent(b *notices, wd int32, e hostEvent) {
	if e.mask&unix.IN_Q_OVERFLOW != 0 {
		fs.invalidateAll(b)
	}
	for _, n := range slices.Clone(fs.watcher.nodes[wd]) {
		switch {
		case e.mask&unix.IN_IGNORED != 0:
			fs.unwatch(n)
			fs.unindex(n)
		case e.name == "":
			if fs.checkInode(b, n) {
				b.event(n, e)
				fs.reportRemoval(b, n)
			}
		default:
			if fs.checkName(b, n, e.name, e.mask) && n.guestWatches {
				if hidden, err := fs.isHiddenName(n, e.name); err == nil && !hidden {
					b.event(n, e)
				}
			}
			if e.mask&nameEvents != 0 {
				fs.checkInode(b, n)
			}
		}
	}
}

// nextEvent consumes a struct inotify_event: the watch, the mask, a cookie, the name's padded length and the name.
func nextEvent(events *[]byte) (wd int32, e hostEvent) {
	raw, order := *events, binary.NativeEndian
	end := unix.SizeofInotifyEvent + order.Uint32(raw[12:])
	*events = raw[end:]
	name := string(bytes.TrimRight(raw[unix.SizeofInotifyEvent:end], "\x00"))
	return int32(order.Uint32(raw)), hostEvent{mask: order.Uint32(raw[4:]), cookie: order.Uint32(raw[8:]), name: name}
}

// checkInode invalidates n, unless the guest itself made the change. It reports whether the change is new to the guest.
func (fs *filesystem) checkInode(b *notices, n *node) (isNews bool) {
	if !b.inodes[n] {
		if fs.changedByGuest(n) {
			return false
		}
		fs.invalidateInode(b, n)
	}
	return true
}

func (fs *filesystem) changedByGuest(n *node) bool {
	if n.writing > 0 || n.guestRound != fs.watcher.round {
		return n.writing > 0
	}
	fd, err := fs.descriptor(n)
	if err != nil {
		return false
	}
	st, err := fs.stat(n, fd)
	return err == nil && fs.isEcho(n, st)
}

func (fs *filesystem) invalidateInode(b *notices, n *node) {
	b.inodes[n] = true
	fs.revoke(n)
	if n.isDir() {
		n.dir.changed = time.Now()
		fs.dropListing(n)
		fs.revokeNames(n)
	}
}

func (fs *filesystem) invalidateWithNames(b *notices, n *node) {
	fs.invalidateInode(b, n)
	if n.isDir() {
		for name := range n.dir.entries {
			b.expireName(n, name)
		}
	}
}

// checkName compares a name on the host with what the guest was told, and reports whether the event is new to the guest.
func (fs *filesystem) checkName(b *notices, dir *node, name string, mask uint32) (isNews bool) {
	cached, known := dir.dir.entries[name]
	fs.noteDraft(dir, name, mask)
	if fs.suppressesEvent(dir, name, mask) {
		return false
	}
	if !known && mask&nameEvents == 0 {
		return true
	}
	st := fs.statEntry(dir, name)
	switch {
	case cached == nil && st == nil:
		isNews = mask&nameEvents == 0 || !fs.changedByGuest(dir)
		// The guest may know a file by more names than its node records.
		if isNews && mask&unix.IN_DELETE != 0 {
			b.expireName(dir, name)
			fs.noteExpired(dir, name)
		}
		return isNews
	case cached != nil && st != nil && cached.is(st):
		if fs.isEcho(cached, st) {
			return false
		}
		if !b.inodes[cached] {
			b.expireName(dir, name)
			fs.invalidateInode(b, cached)
			dir.dir.changed = time.Now()
			fs.revokeNames(dir) // The name may be new, and may have been listed before its event was read.
		}
	case cached != nil && cached.writing > 0 && mask&nameEvents == 0: // The inode number changes during a copy-up by overlayfs.
		return false
	default:
		fs.handleReplaced(b, dir, name, cached, st)
	}
	return true
}

// handleReplaced handles a name that the host has created, removed, or pointed at another inode.
func (fs *filesystem) handleReplaced(b *notices, dir *node, name string, cached *node, now *unix.Statx_t) {
	if cached != nil && !cached.isDir() && cached.fd >= 0 {
		b.name(dir.id, name, 0) // The guest then forgets the file once it is unused, which frees its space.
	} else {
		b.expireName(dir, name)
	}
	fs.invalidateInode(b, dir)
	fs.dropEntry(dir, name)
	fs.noteExpired(dir, name)
	if cached != nil {
		fs.invalidateInode(b, cached)
		if cached.isDir() { // A regular file gets this event from its own watch.
			fs.reportRemoval(b, cached)
		}
	}
	if now == nil {
		return
	}
	// A known inode has moved here. The guest may be using it as a working directory or an open file.
	if n := fs.byKey[dir.key.share.keyOf(now)]; n != nil {
		fs.setEntry(dir, name, n)
		fs.invalidateInode(b, n)
	}
}

// invalidateAll invalidates the guest's whole cache, after inotify has lost events.
func (fs *filesystem) invalidateAll(b *notices) {
	fs.watcher.overflowed = time.Now()
	for _, n := range fs.byID {
		fs.invalidateWithNames(b, n)
		b.event(n, hostEvent{mask: unix.IN_Q_OVERFLOW})
	}
}

// forwardEvents starts sending a node's inotify events to the guest, where a program is about to watch the node.
func (fs *filesystem) forwardEvents(id uint64, _ []byte) ([]uint64, fuse.Status) {
	return nil, fs.withFD(id, func(n *node, fd int) error {
		if n.watch == unwatchable {
			n.watch = 0 // The limit on watches may have room again.
		}
		fs.watch(n)
		// A missing watch is no error on a network filesystem, which raises no events anyway, or in a root, which rarely changes.
		if n.watch == unwatchable && raisesEvents(fd) && !n.key.share.Root {
			return unix.ENOSPC // inotify returns this when it has no watch left.
		}
		n.guestWatches = true
		return nil
	})
}

// event forwards an event that the guest did not cause, if the guest watches the node.
func (b *notices) event(n *node, e hostEvent) {
	if !n.guestWatches {
		return
	}
	b.events = fuselink.AppendHeader(b.events, 16+len(e.name)+1, fuselink.Event, 0)
	b.events = binary.NativeEndian.AppendUint64(b.events, n.id)
	b.events = binary.NativeEndian.AppendUint32(b.events, e.mask)
	b.events = binary.NativeEndian.AppendUint32(b.events, e.cookie)
	b.events = append(append(b.events, e.name...), 0)
}

// reportRemoval ends the guest's watches on a file that has lost its last name. The host raises IN_DELETE_SELF only when the
// server closes its descriptor, which would be too late.
func (fs *filesystem) reportRemoval(b *notices, n *node) {
	if !n.guestWatches || n.fd < 0 {
		return
	}
	if st, err := statFD(n.fd); err == nil && st.Nlink == 0 {
		b.event(n, hostEvent{mask: unix.IN_DELETE_SELF})
		n.guestWatches = false
	}
}
