package fileserver

import (
	"container/list"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// maxLinks bounds the names recorded for one file. Any one name is enough to reopen the file.
const maxLinks = 8

// node is an inode that the guest knows.
type node struct {
	id      uint64
	key     nodeKey
	lookups uint64 // the guest's references
	links   []link

	fd         int // opened with O_PATH, or -1
	fdReason   fdReason
	lruElement *list.Element // its element in filesystem.cached

	watch      int32     // the inotify watch; 0 before the first attempt, and unwatchable after a failure
	writing    int       // writes in progress
	guestStamp stamp     // the file's stamp after the guest's last change
	guestRound uint64    // the watcher's round at that change
	dir        *dirState // nil unless the node is a directory

	holds         int64  // see fuselink.CountHolds
	locks         *locks // nil unless the guest holds a lock
	pendingAppend []byte // the buffered pieces of an unfinished append
	guestWatches  bool   // the guest has an inotify watch on the node

	image       imageNode
	advance     advanceState
	coveredPath string // the path in the share, if the node is a mount point
}

// link is one name of a node.
type link struct {
	dir  *node
	name string
}

// dirState is what the guest has been told about a directory's entries. A nil node means that the name is absent.
type dirState struct {
	entries map[string]*node
	changed time.Time // when the host last changed something here

	prefetch prefetch
}

// nodeKey identifies an inode, and distinguishes it from a later inode with the same number.
type nodeKey struct {
	share         *servedShare
	mount         uint64
	device, inode uint64
	birthTime     int64
	kind          uint16
	// alias separates the hard links in an image's layer, because overlayfs splits a link off at its first change.
	alias uint64
}

// stamp changes whenever an inode does.
type stamp struct {
	ctime int64
	size  uint64
}

func stampOf(st *unix.Statx_t) stamp { return stamp{nanos(st.Ctime), st.Size} }

func nanos(t unix.StatxTimestamp) int64 { return t.Sec*1e9 + int64(t.Nsec) }

func (e *servedShare) keyOf(st *unix.Statx_t) nodeKey {
	key := nodeKey{
		share: e, mount: st.Mnt_id, device: unix.Mkdev(st.Dev_major, st.Dev_minor), inode: st.Ino, kind: st.Mode & unix.S_IFMT,
	}
	// On overlayfs, the birth time changes when a file is copied up.
	if !e.overlay && st.Mask&unix.STATX_BTIME != 0 {
		key.birthTime = nanos(st.Btime)
	}
	return key
}

func (n *node) isDir() bool { return n.dir != nil }

// is reports whether st describes n.
func (n *node) is(st *unix.Statx_t) bool {
	if n.key.share.Image { // A name in an image never leads to another file, but overlayfs may renumber the file.
		return st.Mode&unix.S_IFMT == n.key.kind
	}
	key := n.key.share.keyOf(st)
	key.alias = n.key.alias
	return key == n.key
}

// maySplit reports whether a file may be a hard link in an image's layer, which a copy-up would split off.
func (e *servedShare) maySplit(st *unix.Statx_t) bool {
	return e.overlay && st.Mode&unix.S_IFMT == unix.S_IFREG && st.Nlink > 1 && nanos(st.Ctime) < e.since.UnixNano()
}

func (fs *filesystem) newNode(key nodeKey) *node {
	fs.lastID++
	return fs.addNode(fs.lastID, key)
}

func (fs *filesystem) addNode(id uint64, key nodeKey) *node {
	n := &node{id: id, key: key, fd: -1}
	if key.kind == unix.S_IFDIR {
		n.dir = &dirState{entries: map[string]*node{}}
	}
	fs.byID[n.id], fs.byKey[key] = n, n
	return n
}

// nodeAt returns the node for a name that was just looked up, and creates the node if it is new.
func (fs *filesystem) nodeAt(dir *node, name string, st *unix.Statx_t) (*node, error) {
	if fs.immutable {
		return fs.imageNodeAt(dir, name, st)
	}
	if n := dir.dir.entries[name]; n != nil && n.is(st) && fs.byKey[n.key] == n {
		return n, nil
	}
	from := dir.key.share
	key := from.keyOf(st)
	if from.maySplit(st) {
		key.alias = fs.lastID + 1
	}
	n := fs.byKey[key]
	if n == nil {
		if len(fs.byID) >= fs.limits.nodes {
			return nil, unix.ENFILE
		}
		n = fs.newNode(key)
	}
	fs.setEntry(dir, name, n)
	return n, nil
}

// setEntry records that a name leads to n.
func (fs *filesystem) setEntry(dir *node, name string, n *node) {
	fs.dropEntry(dir, name)
	if len(n.links) == maxLinks || n.isDir() && len(n.links) > 0 {
		fs.dropEntry(n.links[0].dir, n.links[0].name)
	}
	if n.fdReason == asOrphan {
		fs.orphans--
		fs.cache(n, n.fd)
	}
	dir.dir.entries[name] = n
	n.links = append(n.links, link{dir, name})
}

func (fs *filesystem) dropEntry(dir *node, name string) {
	n, known := dir.dir.entries[name]
	delete(dir.dir.entries, name)
	if n != nil {
		n.links = slices.DeleteFunc(n.links, func(l link) bool { return l == link{dir, name} })
	} else if known {
		fs.watcher.absent--
	}
}

// rekey updates a node whose inode number has changed while its descriptor was open.
func (fs *filesystem) rekey(n *node, st *unix.Statx_t) {
	fs.unindex(n)
	n.key = n.key.share.keyOf(st)
	if fs.byKey[n.key] == nil {
		fs.byKey[n.key] = n
	}
}

// unindex removes n from byKey, so that a later inode with the same number is not mistaken for n.
func (fs *filesystem) unindex(n *node) {
	if fs.byKey[n.key] == n {
		delete(fs.byKey, n.key)
	}
}

func (fs *filesystem) Forget(id, lookups uint64) {
	fs.with(id, func(n *node) error {
		n.lookups -= min(lookups, n.lookups)
		fs.freeIfUnused(n)
		return nil
	})
}

// freeIfUnused frees a node if the guest has no reference to it.
func (fs *filesystem) freeIfUnused(n *node) {
	if n.lookups > 0 || n.fdReason == forShare {
		return
	}
	if fs.immutable {
		fs.releaseImageNode(n)
		return
	}
	for len(n.links) > 0 {
		fs.dropEntry(n.links[0].dir, n.links[0].name)
	}
	if n.isDir() {
		for name := range n.dir.entries {
			fs.dropEntry(n, name)
		}
		fs.dropListing(n)
		fs.revokeNames(n)
	}
	fs.revoke(n)
	fs.unwatch(n)
	fs.dropLocks(n)
	fs.pendingBytes -= len(n.pendingAppend)
	fs.closeDescriptor(n)
	fs.unindex(n)
	delete(fs.byID, n.id)
}
