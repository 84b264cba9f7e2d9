package fileserver

import (
	"crypto/sha256"
	"encoding/binary"
	"math"
	"path"
	"slices"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/fuselink"
)

// This file has what is different about the filesystem that serves images, which are the lower layers of the guest's overlays.
//
// An image never changes, so a path identifies a file. The host's inode numbers do not: they differ from one mount of the image
// to the next, and overlayfs may renumber a directory at any time. They serve only to recognize hard links. Each node has exactly
// one name, and a directory's node lasts as long as the nodes in it, so every node can always be opened again.

// imageNumberBits leaves the upper bits of an inode number to the xino feature of the guest's overlay.
const imageNumberBits = 48

// imageNode is the part of a node that only an image's nodes use.
type imageNode struct {
	// number is the inode number that the guest sees. It is a hash of the node's path.
	number uint64
	// linked is set if the file has several hard links. size is then its size.
	linked bool
	size   uint64
	// pinned keeps a hard-linked node after the guest has forgotten it, because its number depends on which name was seen first.
	pinned bool
}

func (l limits) maxPinned() int { return l.nodes / 4 }

func newImageFilesystem(fdDir string, l limits) *filesystem {
	fs := newUnwatchedFilesystem(fdDir, l)
	fs.immutable = true
	// The guest's overlay stores node IDs on its disk, as the origins of the files that it copies up. A random generation keeps a
	// later guest from taking them for the nodes of a later server.
	fillRandom(bytesOf(&fs.generation))
	return fs
}

// exportImage adds a share, and takes over its descriptor.
func (fs *filesystem) exportImage(o pendingShare) error {
	fs.mu.Lock()
	defer fs.unlock()
	o.Root, o.ReadOnly, o.Covers = true, true, nil
	if err := fs.export(o); err != nil {
		return err
	}
	fs.shares[o.Name].image.number = imageNumber(fuse.FUSE_ROOT_ID, o.Name)
	return nil
}

// imageHandler returns the handler of a request for an image, or nil if the FUSE library handles the request.
func imageHandler(opcode fuselink.Opcode) requestHandler {
	switch opcode {
	case fuselink.Init, fuselink.Lookup, fuselink.Forget, fuselink.BatchForget, fuselink.GetAttr, fuselink.Statx, fuselink.Access,
		fuselink.Readlink, fuselink.GetXattr, fuselink.ListXattr, fuselink.StatFS, fuselink.Read, fuselink.Lseek,
		fuselink.ReadDir, fuselink.ReadDirPlus, fuselink.Open, fuselink.OpenDir, fuselink.Flush, fuselink.Release,
		fuselink.ReleaseDir, fuselink.Ioctl, fuselink.Poll:
		return nil
	case fuselink.Hold: // No file can lose its name, so none needs a descriptor, and the guest may count any number as held.
		return always(fuse.OK, math.MaxInt32)
	case fuselink.CountHolds, fuselink.Watch, fuselink.Fsync, fuselink.FsyncDir, fuselink.SyncFS:
		return always(fuse.OK)
	case fuselink.GetLock, fuselink.SetLock: // The guest's kernel keeps the locks of a file that is not fuselink.AttrLive.
		return always(fuse.Status(unix.ENOLCK))
	}
	return always(fuse.EROFS)
}

func always(status fuse.Status, numbers ...uint64) requestHandler {
	return func(*filesystem, uint64, []byte) ([]uint64, fuse.Status) { return numbers, status }
}

// imageNumber derives an inode number from a name and its directory's number. Guests remember these numbers, so a change to this
// function needs a new imageStateVersion. Two files that get the same number are still separate nodes.
func imageNumber(dir uint64, name string) uint64 {
	var buf [8 + unix.NAME_MAX]byte
	sum := sha256.Sum256(append(binary.LittleEndian.AppendUint64(buf[:0], dir), name...))
	return max(binary.LittleEndian.Uint64(sum[:])>>(64-imageNumberBits), fuse.FUSE_ROOT_ID+1)
}

// numberOf returns the inode number that the guest sees for a node.
func (fs *filesystem) numberOf(n *node, st *unix.Statx_t) uint64 {
	if fs.immutable {
		return n.image.number
	}
	return fs.numbers.of(inodeOf(st))
}

// entryNumber returns the inode number of an entry in a listing. In an image it is the number that a lookup would return.
func (fs *filesystem) entryNumber(dir *node, dirFD int, e fuse.DirEntry) uint64 {
	switch known := dir.dir.entries[e.Name]; {
	case !fs.immutable:
		return e.Ino
	case known != nil:
		return known.image.number
	case e.Name == ".":
		return dir.image.number
	case e.Name == ".." && len(dir.links) == 0:
		return fuse.FUSE_ROOT_ID
	case e.Name == "..":
		return dir.links[0].dir.image.number
	case e.Mode != unix.S_IFDIR:
		if st := statOrNil(dirFD, e.Name); st != nil && isHardLinked(st) {
			if n, err := fs.imageNodeAt(dir, e.Name, st); err == nil {
				if n.lookups == 0 && !n.image.pinned {
					fs.removeImageNode(n)
				}
				return n.image.number
			}
		}
	}
	return imageNumber(dir.image.number, e.Name)
}

func isHardLinked(st *unix.Statx_t) bool { return st.Nlink > 1 && !isDirectory(st) }

// imageNodeAt returns the node for a name that was just looked up, and creates the node if it is new.
func (fs *filesystem) imageNodeAt(dir *node, name string, st *unix.Statx_t) (*node, error) {
	if n := dir.dir.entries[name]; n != nil {
		if !n.is(st) { // A restore was given a different image.
			return nil, unix.ESTALE
		}
		return n, nil
	}
	key := dir.key.share.keyOf(st)
	if isHardLinked(st) {
		if err := fs.matchLinks(key.share, st.Size); err != nil {
			return nil, err
		}
		if n := fs.byKey[key]; n != nil {
			return n, nil
		}
	}
	if len(fs.byID)-fs.pinned >= fs.limits.nodes {
		return nil, unix.ENFILE
	}
	fs.lastID++
	n := fs.addImageNode(fs.lastID, key.kind, dir, name)
	if isHardLinked(st) {
		n.key, fs.byKey[key] = key, n
		fs.markLinked(n, st.Size)
	}
	return n, nil
}

func (fs *filesystem) addImageNode(id uint64, kind uint16, dir *node, name string) *node {
	n := &node{id: id, key: nodeKey{share: dir.key.share, kind: kind}, fd: -1, links: []link{{dir, name}}}
	n.image.number = imageNumber(dir.image.number, name)
	if kind == unix.S_IFDIR {
		n.dir = &dirState{entries: map[string]*node{}}
	}
	fs.byID[id], dir.dir.entries[name] = n, n
	return n
}

// markLinked records that a node has several hard links, and pins it if the limit allows.
func (fs *filesystem) markLinked(n *node, size uint64) {
	n.image.linked, n.image.size = true, size
	if fs.pinned < fs.limits.maxPinned() {
		n.image.pinned = true
		fs.pinned++
	}
}

func (fs *filesystem) unpin(n *node) {
	if n.image.pinned {
		n.image.pinned = false
		fs.pinned--
	}
}

// matchLinks finds the host's inodes of the restored hard-linked nodes of one size, so that their other names lead to them too.
func (fs *filesystem) matchLinks(e *servedShare, size uint64) error {
	for _, id := range e.unmatchedLinks[size] {
		n := fs.byID[id]
		if n == nil {
			continue
		}
		// The directories get no descriptors, because none can be evicted until the request ends.
		st, err := e.statBelow(n.pathInImage())
		if err != nil && !isGone(err) {
			return err
		}
		if err == nil && n.is(st) && fs.byKey[e.keyOf(st)] == nil {
			n.key = e.keyOf(st)
			fs.byKey[n.key] = n
		}
	}
	delete(e.unmatchedLinks, size)
	return nil
}

func (n *node) pathInImage() string {
	var names []string
	for ; len(n.links) > 0; n = n.links[0].dir {
		names = append(names, n.links[0].name)
	}
	slices.Reverse(names)
	return path.Join(names...)
}

// releaseImageNode frees what a node holds for the guest, which has no reference to it. It then removes the node and the
// directories above it, as far as nothing else needs them.
func (fs *filesystem) releaseImageNode(n *node) {
	if n.isDir() {
		fs.dropListing(n)
		fs.revokeNames(n)
		n.dir.prefetch = prefetch{}
	}
	fs.revoke(n)
	n.advance = advanceState{}
	fs.closeDescriptor(n)
	if n.image.pinned || n.isDir() && len(n.dir.entries) > 0 {
		return
	}
	if dir := fs.removeImageNode(n); dir != nil {
		fs.freeIfUnused(dir)
	}
}

// removeImageNode returns the directory that the node was in, or nil for a share's top.
func (fs *filesystem) removeImageNode(n *node) (dir *node) {
	fs.unindex(n)
	delete(fs.byID, n.id)
	if len(n.links) > 0 {
		dir = n.links[0].dir
		fs.dropEntry(dir, n.links[0].name)
	}
	return dir
}
