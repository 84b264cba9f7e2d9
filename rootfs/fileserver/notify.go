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

// maxRecentNames is more than the notices that can be on their way to the guest, each of which has over 32 bytes.
const maxRecentNames = stream.Window / 32

// recentNames are the last that the server has expired and dropped. A checkpoint can lose those notices, and the
// guest then still trusts the names.
type recentNames struct {
	names []guestName
	next  int
}

type guestName struct {
	dir  uint64
	name string
}

func (r *recentNames) add(dir *node, name string) {
	if len(r.names) < maxRecentNames {
		r.names = append(r.names, guestName{})
	}
	r.names[r.next] = guestName{dir.id, name}
	r.next = (r.next + 1) % maxRecentNames
}

// notices is a batch of messages that tell the guest what to stop trusting.
type notices struct {
	names  []byte
	inodes map[*node]bool
	events []byte
}

// expireName makes the guest look the name up again before its next use. Mounts below it stay.
func (b *notices) expireName(dir *node, name string) { b.name(dir.id, name, fuse.EXPIRE_ONLY) }

func (b *notices) name(dir uint64, name string, flags uint32) {
	b.names = fuselink.AppendHeader(b.names, 16+len(name)+1, -int32(fuse.NOTIFY_INVAL_ENTRY), 0)
	b.names = binary.NativeEndian.AppendUint64(b.names, dir)
	b.names = binary.NativeEndian.AppendUint32(b.names, uint32(len(name)))
	b.names = binary.NativeEndian.AppendUint32(b.names, flags)
	b.names = append(append(b.names, name...), 0)
}

// encode puts names first. The guest handles one only after a lookup in flight, whose inode it then knows. Events come
// last, so that a watcher finds the change that it hears of.
func (b *notices) encode() []byte {
	buf := b.names
	for n := range b.inodes {
		buf = appendInodeNotice(buf, n.id)
	}
	return append(buf, b.events...)
}

func appendInodeNotice(buf []byte, id uint64) []byte {
	buf = fuselink.AppendHeader(buf, 24, -int32(fuse.NOTIFY_INVAL_INODE), 0)
	buf = binary.NativeEndian.AppendUint64(buf, id)
	return append(buf, make([]byte, 16)...) // all of its data
}

// reportChanges turns inotify's events into notices, until the watcher is closed.
func (fs *filesystem) reportChanges(send func([]byte)) {
	if fs.watcher.events == nil {
		return
	}
	events, err := fs.watcher.events.SyscallConn()
	for err == nil {
		if err = events.Read(func(uintptr) bool { return fs.readEvents() }); err == nil {
			fs.stir()
			send(nil)
		}
	}
}

// readEvents posts the notices for all events that are waiting, and reports whether there were any.
func (fs *filesystem) readEvents() (some bool) {
	fs.mu.Lock()
	defer fs.unlock()
	w := &fs.watcher
	if w.events == nil {
		return false
	}
	raw, err := w.events.SyscallConn()
	if err != nil {
		return false
	}
	b := &notices{inodes: map[*node]bool{}}
	for count, more := 0, true; more && count <= maxQueuedEvents; {
		size := 0
		_ = raw.Control(func(fd uintptr) { size, _ = unix.Read(int(fd), w.buf) }) // Both fail only if nothing is waiting.
		more = size > len(w.buf)-maxEventSize
		for events := w.buf[:max(size, 0)]; len(events) > 0; count++ {
			cookie := binary.NativeEndian.Uint32(events[8:])
			wd, mask, name := nextEvent(&events)
			fs.digest(b, wd, hostEvent{mask, cookie, name})
			some = true
		}
	}
	w.round++
	fs.outbox = append(fs.outbox, b.encode()...)
	return some
}

// hostEvent is one of inotify's.
type hostEvent struct {
	mask, cookie uint32
	name         string
}

func (fs *filesystem) digest(b *notices, wd int32, e hostEvent) {
	if e.mask&unix.IN_Q_OVERFLOW != 0 {
		fs.distrustAll(b)
	}
	for _, n := range slices.Clone(fs.watcher.nodes[wd]) {
		switch {
		case e.mask&unix.IN_IGNORED != 0:
			fs.unwatch(n)
			fs.retire(n)
		case e.name == "":
			if fs.checkInode(b, n) {
				b.event(n, e)
				fs.reportRemoval(b, n)
			}
		default:
			if fs.checkName(b, n, e.name, e.mask) && n.followed && !fs.hidesName(n, e.name) {
				b.event(n, e)
			}
			if e.mask&nameEvents != 0 {
				fs.checkInode(b, n)
			}
		}
	}
}

// nextEvent takes a struct inotify_event: the watch, the mask, a cookie, the name's padded length and the name.
func nextEvent(events *[]byte) (wd int32, mask uint32, name string) {
	e := *events
	end := unix.SizeofInotifyEvent + binary.NativeEndian.Uint32(e[12:])
	*events = e[end:]
	name = string(bytes.TrimRight(e[unix.SizeofInotifyEvent:end], "\x00"))
	return int32(binary.NativeEndian.Uint32(e)), binary.NativeEndian.Uint32(e[4:]), name
}

// checkInode announces a change to n, unless it is as the guest has just left it. It reports whether the change is news.
func (fs *filesystem) checkInode(b *notices, n *node) (news bool) {
	if !b.inodes[n] {
		if fs.changedByGuest(n) {
			return false
		}
		fs.announce(b, n)
	}
	return true
}

func (fs *filesystem) changedByGuest(n *node) bool {
	if n.writing > 0 || n.oursRound != fs.watcher.round {
		return n.writing > 0
	}
	fd, err := fs.descriptor(n)
	if err != nil {
		return false
	}
	st, err := fs.stat(n, fd)
	return err == nil && fs.isEcho(n, st)
}

func (fs *filesystem) announce(b *notices, n *node) {
	b.inodes[n] = true
	fs.revoke(n)
	if n.isDir() {
		n.dir.changed = time.Now()
		fs.dropListing(n)
		fs.revokeNames(n)
	}
}

// checkName compares a name on the host with what the guest was told about it. It reports whether the event is news.
func (fs *filesystem) checkName(b *notices, dir *node, name string, mask uint32) (news bool) {
	told, known := dir.dir.entries[name]
	fs.noteDraft(dir, name, mask)
	if fs.keepsQuiet(dir, name, mask) {
		return false
	}
	if !known && mask&nameEvents == 0 {
		return true
	}
	var st *unix.Statx_t
	if dirFD, err := fs.descriptor(dir); err == nil {
		st = statOrNil(dirFD, name)
	}
	switch {
	case told == nil && st == nil:
		news = mask&nameEvents == 0 || !fs.changedByGuest(dir)
		// The guest may know a file by more names than its node keeps.
		if news && mask&unix.IN_DELETE != 0 {
			b.expireName(dir, name)
			fs.expired.add(dir, name)
		}
		return news
	case told != nil && st != nil && told.is(st):
		if fs.isEcho(told, st) {
			return false
		}
		if !b.inodes[told] {
			b.expireName(dir, name)
			fs.announce(b, told)
			dir.dir.changed = time.Now()
			fs.revokeNames(dir) // The name may be new, and have been listed before its event was read.
		}
	case told != nil && told.writing > 0 && mask&nameEvents == 0: // Its number changes as overlayfs copies it up.
		return false
	default:
		fs.replaced(b, dir, name, told, st)
	}
	return true
}

// replaced handles a name that the host has made, removed, or pointed at another inode.
func (fs *filesystem) replaced(b *notices, dir *node, name string, told *node, now *unix.Statx_t) {
	if told != nil && !told.isDir() && told.fd >= 0 {
		b.name(dir.id, name, 0) // The guest then forgets the file once it is unused, which frees its space.
	} else {
		b.expireName(dir, name)
	}
	fs.announce(b, dir)
	fs.dropEntry(dir, name)
	fs.expired.add(dir, name)
	if told != nil {
		if fs.announce(b, told); told.isDir() { // A file's own watch has an event for this.
			fs.reportRemoval(b, told)
		}
	}
	if now == nil {
		return
	}
	// A known inode has moved here, and may be a working directory or an open file.
	if n := fs.byKey[dir.key.share.identify(now)]; n != nil {
		fs.setEntry(dir, name, n)
		fs.announce(b, n)
	}
}

// distrustAll is the answer to events that were lost.
func (fs *filesystem) distrustAll(b *notices) {
	fs.watcher.overflowed = time.Now()
	for _, n := range fs.byID {
		fs.announce(b, n)
		b.event(n, hostEvent{mask: unix.IN_Q_OVERFLOW})
		if n.isDir() {
			for name := range n.dir.entries {
				b.expireName(n, name)
			}
		}
	}
}
