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

// encode puts names first. The guest handles one only after a lookup in flight, whose inode it then knows.
func (b *notices) encode() []byte {
	buf := b.names
	for n := range b.inodes {
		buf = appendInodeNotice(buf, n.id)
	}
	return buf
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
	buf := make([]byte, 16<<10)
	for {
		n, err := fs.watcher.events.Read(buf)
		if err != nil {
			return
		}
		fs.stir()
		if messages := fs.digest(buf[:n]); len(messages) > 0 {
			send(messages)
		}
	}
}

func (fs *filesystem) digest(events []byte) []byte {
	fs.mu.Lock()
	defer fs.unlock()
	b := &notices{inodes: map[*node]bool{}}
	for len(events) > 0 {
		wd, mask, name := nextEvent(&events)
		if mask&unix.IN_Q_OVERFLOW != 0 {
			fs.distrustAll(b)
		}
		for _, n := range slices.Clone(fs.watcher.nodes[wd]) {
			if mask&unix.IN_IGNORED != 0 {
				fs.unwatch(n)
				fs.retire(n)
				continue
			}
			if name != "" {
				fs.checkName(b, n, name, mask)
			}
			if name == "" || mask&nameEvents != 0 {
				fs.checkInode(b, n)
			}
		}
	}
	return b.encode()
}

// nextEvent takes a struct inotify_event: the watch, the mask, a cookie, the name's padded length and the name.
func nextEvent(events *[]byte) (wd int32, mask uint32, name string) {
	e := *events
	end := unix.SizeofInotifyEvent + binary.NativeEndian.Uint32(e[12:])
	*events = e[end:]
	name = string(bytes.TrimRight(e[unix.SizeofInotifyEvent:end], "\x00"))
	return int32(binary.NativeEndian.Uint32(e)), binary.NativeEndian.Uint32(e[4:]), name
}

// checkInode announces a change to n, unless it is as the guest left it.
func (fs *filesystem) checkInode(b *notices, n *node) {
	if n.writing > 0 || b.inodes[n] {
		return
	}
	if fd, err := fs.descriptor(n); err == nil {
		if st, err := fs.stat(n, fd); err == nil && stampOf(st) == n.ours {
			return
		}
	}
	fs.announce(b, n)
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

// checkName compares a name on the host with what the guest was told about it.
func (fs *filesystem) checkName(b *notices, dir *node, name string, mask uint32) {
	told, known := dir.dir.entries[name]
	fs.noteDraft(dir, name, mask)
	if fs.keepsQuiet(dir, name, mask) {
		return
	}
	if !known && mask&nameEvents == 0 {
		return
	}
	var st *unix.Statx_t
	if dirFD, err := fs.descriptor(dir); err == nil {
		if found, err := statAt(dirFD, name); err == nil {
			st = found
		}
	}
	switch {
	case told == nil && st == nil && mask&unix.IN_DELETE == 0:
	case told == nil && st == nil:
		// The guest may know a file by more names than its node keeps.
		if own, err := fs.descriptor(dir); err == nil {
			if now, err := statFD(own); err == nil && stampOf(now) != dir.ours {
				b.expireName(dir, name)
				fs.expired.add(dir, name)
			}
		}
	case told != nil && st != nil && told.is(st):
		if told.writing == 0 && stampOf(st) != told.ours && !b.inodes[told] {
			b.expireName(dir, name)
			fs.announce(b, told)
			dir.dir.changed = time.Now()
			fs.revokeNames(dir) // The name may be new, and have been listed before its event was read.
		}
	case told != nil && told.writing > 0 && mask&nameEvents == 0: // Its number changes as overlayfs copies it up.
	default:
		fs.replaced(b, dir, name, told, st)
	}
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
		fs.announce(b, told)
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
		if n.isDir() {
			for name := range n.dir.entries {
				b.expireName(n, name)
			}
		}
	}
}
