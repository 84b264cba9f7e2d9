package fileserver

import (
	"container/list"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// maxLinks bounds the names kept for one file. Any of them serves to reopen it.
const maxLinks = 8

// node is an inode that the guest knows.
type node struct {
	id      uint64
	key     identity
	lookups uint64 // the guest's references
	links   []link

	fd    int // opened with O_PATH, or -1
	hold  holding
	place *list.Element // in the cache of descriptors

	watch     int32     // 0 if changes to it go unseen
	writing   int       // writes in progress
	ours      stamp     // its state after the guest's last change
	oursRound uint64    // the watcher's round at that change
	dir       *contents // nil unless it is a directory

	holds    int64  // see fuselink.CountHolds
	locks    *locks // nil unless the guest has any
	gathered []byte // the start of an append
	followed bool   // the guest watches it

	advanced    advanced
	coveredPath string // in its share, if it is held forMount
}

// link is one name of a node.
type link struct {
	dir  *node
	name string
}

// contents is what the guest has been told about a directory's names. A nil node means that the name is absent.
type contents struct {
	entries map[string]*node
	changed time.Time // when the host last changed something here

	prefetch prefetch
}

// identity tells one inode from another, also from a later one with the same number.
type identity struct {
	share         *exported
	mount         uint64
	device, inode uint64
	born          int64
	kind          uint16
	// alias is set for a hard link from an image's layer. Overlayfs parts it from the others at its first change.
	alias uint64
}

// stamp changes whenever an inode does.
type stamp struct {
	ctime int64
	size  uint64
}

func stampOf(st *unix.Statx_t) stamp { return stamp{nanos(st.Ctime), st.Size} }

func nanos(t unix.StatxTimestamp) int64 { return t.Sec*1e9 + int64(t.Nsec) }

func (e *exported) identify(st *unix.Statx_t) identity {
	key := identity{
		share: e, mount: st.Mnt_id, device: unix.Mkdev(st.Dev_major, st.Dev_minor), inode: st.Ino, kind: st.Mode & unix.S_IFMT,
	}
	// On overlayfs a file is born again when it is copied up.
	if !e.overlay && st.Mask&unix.STATX_BTIME != 0 {
		key.born = nanos(st.Btime)
	}
	return key
}

func (n *node) isDir() bool { return n.dir != nil }

// is reports whether st describes n.
func (n *node) is(st *unix.Statx_t) bool {
	key := n.key.share.identify(st)
	key.alias = n.key.alias
	return key == n.key
}

// mayPart reports whether st may be a hard link from an image's layer.
func (e *exported) mayPart(st *unix.Statx_t) bool {
	return e.overlay && st.Mode&unix.S_IFMT == unix.S_IFREG && st.Nlink > 1 && nanos(st.Ctime) < e.since.UnixNano()
}

func (fs *filesystem) newNode(key identity) *node {
	fs.lastID++
	return fs.addNode(fs.lastID, key)
}

func (fs *filesystem) addNode(id uint64, key identity) *node {
	n := &node{id: id, key: key, fd: -1}
	if key.kind == unix.S_IFDIR {
		n.dir = &contents{entries: map[string]*node{}}
	}
	fs.byID[n.id], fs.byKey[key] = n, n
	return n
}

// nodeAt returns the node for a name that was just found, and makes it if it is new.
func (fs *filesystem) nodeAt(dir *node, name string, st *unix.Statx_t) (*node, error) {
	if n := dir.dir.entries[name]; n != nil && n.is(st) && fs.byKey[n.key] == n {
		return n, nil
	}
	from := dir.key.share
	key := from.identify(st)
	if from.mayPart(st) {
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
	if n.hold == asOrphan {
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

// rekey follows a node whose number changed under its descriptor.
func (fs *filesystem) rekey(n *node, st *unix.Statx_t) {
	fs.retire(n)
	n.key = n.key.share.identify(st)
	if fs.byKey[n.key] == nil {
		fs.byKey[n.key] = n
	}
}

// retire keeps a later inode with the same number from being taken for n.
func (fs *filesystem) retire(n *node) {
	if fs.byKey[n.key] == n {
		delete(fs.byKey, n.key)
	}
}

func (fs *filesystem) Forget(id, lookups uint64) {
	fs.with(id, func(n *node) error {
		n.lookups -= min(lookups, n.lookups)
		fs.collect(n)
		return nil
	})
}

// collect drops a node if the guest has no reference to it.
func (fs *filesystem) collect(n *node) {
	if n.lookups > 0 || n.hold == forShare {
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
	fs.gathered -= len(n.gathered)
	fs.closeDescriptor(n)
	fs.retire(n)
	delete(fs.byID, n.id)
}
