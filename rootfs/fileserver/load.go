package fileserver

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"os"
	"slices"
	"strings"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/fuselink"
)

// noticeBytes is a generous size for the notices about one name or node. It bounds the memory that a restore uses.
const noticeBytes = 512

// loader restores a saved state. A saved node whose file is gone is left out, so requests for it fail with ESTALE.
type loader struct {
	*stateReader
	fs           *filesystem
	saved        map[uint64]*savedNode
	unmatched    []*servedShare
	numbered     map[uint64]bool // the saved inode numbers that have been assigned to a file
	notices      notices
	unnamedBytes int64
}

type savedNode struct {
	id, lookups, number uint64
	share               *servedShare // nil for a share's top, until the share is matched
	kind                uint16
	placed              bool // a record has given its location
}

// load returns the guest's INIT request, and notices that invalidate the guest's whole cache. The caller holds the lock.
func (fs *filesystem) load(from *os.File) (initRequest, invalidations []byte, err error) {
	if fs.initRequest != nil || fs.numbers.restored != nil {
		return nil, nil, errors.New("the server has had a guest already")
	}
	r, err := newStateReader(from, sharesFormat)
	if err != nil {
		return nil, nil, err
	}
	l := &loader{stateReader: r, fs: fs, saved: map[uint64]*savedNode{}, unmatched: slices.Clone(fs.exports), numbered: map[uint64]bool{}}
	initRequest = l.header()
	if l.err != nil {
		return nil, nil, l.err
	}
	clear(fs.byID)
	clear(fs.shares)
	if err := l.records(); err != nil {
		return nil, nil, err
	}
	if err := fs.serveAsNew(l.unmatched); err != nil {
		return nil, nil, err
	}
	invalidations = l.notices.encode()
	for id := range l.saved {
		invalidations = appendInodeNotice(invalidations, id)
	}
	return initRequest, invalidations, nil
}

// serveAsNew gives new node IDs to the shares that a saved state does not mention.
func (fs *filesystem) serveAsNew(shares []*servedShare) error {
	for _, e := range shares {
		fs.lastID++
		if err := fs.serveAs(e, fs.lastID, e.Name); err != nil {
			return err
		}
	}
	return nil
}

// readHeader reads what startState wrote.
func (fs *filesystem) readHeader(r *stateReader) (initRequest []byte) {
	initRequest = r.bytes(fuselink.MaxMessage)
	r.require(len(initRequest) >= fuselink.RequestHeader && fuselink.Request(initRequest).Opcode() == fuselink.Init, "it has no INIT")
	r.require(copy(fs.seed[:], r.bytes(uint64(len(fs.seed)))) == len(fs.seed), "its seed is short")
	fs.lastID = max(r.upTo(math.MaxInt64), fuse.FUSE_ROOT_ID)
	return initRequest
}

func (l *loader) header() (initRequest []byte) {
	initRequest = l.fs.readHeader(l.stateReader)
	l.fs.numbers = inodeNumbers{devices: map[uint64]uint64{}, firstIndex: l.upTo(math.MaxUint64 >> deviceShift), restored: map[inode]uint64{}}
	return initRequest
}

func (l *loader) records() (err error) {
	for err == nil && l.err == nil {
		switch l.number() {
		case recordEnd:
			return l.end()
		case recordNode:
			l.node()
		case recordShare:
			err = l.share()
		case recordName:
			err = l.name()
		case recordPath:
			err = l.loadNameless(l.loadMoved)
		case recordUnnamed:
			err = l.loadNameless(l.loadUnnamed)
		case recordExpired:
			l.expire(l.number())
		case recordHolds:
			l.holds()
		case recordLock:
			err = l.lock()
		case recordUnchanged:
			err = l.unchanged()
		case recordWatched:
			l.watched()
		default:
			l.require(false, "a record is of no known kind")
		}
		l.fs.trimDescriptors()
	}
	return cmp.Or(l.err, err)
}

func (l *loader) node() {
	id, top := l.upTo(l.fs.lastID), l.number()
	saved := &savedNode{id: id, kind: uint16(l.upTo(unix.S_IFMT)), lookups: l.upTo(math.MaxInt64), number: l.number()}
	if other := l.saved[top]; other != nil {
		saved.share = other.share
	}
	l.require(id > fuse.FUSE_ROOT_ID && l.saved[id] == nil, "a node's ID is taken")
	l.require(top == id || saved.share != nil, "a node is in no share")
	l.require(len(l.saved) < l.fs.limits.nodes+len(l.fs.exports), "it has more nodes than the guest has memory for")
	l.saved[id] = saved
}

// readNodeRef reads a reference to a node from an earlier record. It returns nil only if the reader has failed.
func (l *loader) readNodeRef() *savedNode {
	saved := l.saved[l.number()]
	if !l.require(saved != nil && saved.share != nil, "it refers to an unknown node") {
		return nil
	}
	return saved
}

func (l *loader) share() error {
	saved, name, target, root := l.saved[l.number()], l.text(unix.PathMax), l.text(unix.PathMax), l.upTo(1) == 1
	if !l.require(saved != nil && saved.share == nil && validName(name), "a share is not valid") {
		return nil
	}
	// Stacked mounts have the same target, and are matched in order.
	i := slices.IndexFunc(l.unmatched, func(e *servedShare) bool { return e.Target == target && e.Root == root })
	if i < 0 {
		return fmt.Errorf("the container had a mount at %q, and now has none", target)
	}
	e := l.unmatched[i]
	if e.top.key.kind != saved.kind {
		return fmt.Errorf("the mount at %q has changed between a file and a directory", target)
	}
	l.unmatched = slices.Delete(l.unmatched, i, i+1)
	saved.share, saved.placed = e, true
	l.inherit(e.top, saved)
	return l.fs.serveAs(e, saved.id, name)
}

// serveAs gives a share the node ID and the name by which a restored guest knows it.
func (fs *filesystem) serveAs(e *servedShare, id uint64, name string) error {
	if fs.shares[name] != nil {
		return fmt.Errorf("the mount at %q has the name %q, which the guest knows for another", e.Target, name)
	}
	e.top.id, e.guestName = id, name
	fs.byID[id], fs.shares[name] = e.top, e.top
	return nil
}

// inherit restores a node's lookup count, and its inode number unless another file has taken that number.
func (l *loader) inherit(n *node, saved *savedNode) {
	n.lookups = saved.lookups
	if _, has := l.fs.numbers.restored[n.inode()]; !has && !l.numbered[saved.number] {
		l.fs.numbers.restored[n.inode()], l.numbered[saved.number] = saved.number, true
	}
}

func (l *loader) recreateNode(saved *savedNode, st *unix.Statx_t) *node {
	key := saved.share.keyOf(st)
	// If two files have become one inode, each name must keep its node, or the guest would drop the mounts on that name.
	if saved.share.maySplit(st) || l.fs.byKey[key] != nil {
		key.alias = saved.id
	}
	n := l.fs.addNode(saved.id, key)
	l.inherit(n, saved)
	return n
}

// expire reads a name, and tells the guest to look it up again.
func (l *loader) expire(dir uint64) string {
	name := l.text(unix.PathMax)
	l.require(validName(name), "a name is not one entry")
	if l.require(len(l.notices.names) < (l.fs.limits.nodes+maxAbsent+maxRecentNames)*noticeBytes, "it has too many names") {
		l.notices.name(dir, name, fuse.EXPIRE_ONLY)
	}
	return name
}

func (l *loader) name() error {
	saved, parent := l.readNodeRef(), l.readNodeRef()
	if l.err != nil {
		return nil
	}
	name := l.expire(parent.id)
	l.require(parent.kind == unix.S_IFDIR && parent.placed && parent.share == saved.share, "a name is in no directory of its share")
	if !l.require(!saved.placed || saved.kind != unix.S_IFDIR, "a directory has two places") {
		return nil
	}
	saved.placed = true
	dir := l.fs.byID[parent.id]
	if dir == nil {
		return nil
	}
	var st *unix.Statx_t
	dirFD, err := l.fs.descriptor(dir)
	if err == nil {
		st, err = statAt(dirFD, name)
	}
	if err != nil && !isGone(err) {
		return fmt.Errorf("look for %q in the mount at %q: %w", name, saved.share.Target, err)
	}
	n := l.fs.byID[saved.id]
	if err != nil || st.Mode&unix.S_IFMT != saved.kind || n != nil && !n.is(st) {
		return nil
	}
	n, err = l.fs.restoreEntry(entryRef{dir, dirFD, name}, st, func() *node {
		if n != nil {
			return n
		}
		return l.recreateNode(saved, st)
	})
	if n != nil && n.isDir() {
		l.fs.watch(n)
	}
	return err
}

// isGone reports whether an error means that the guest could not reach the file either.
func isGone(err error) bool {
	return slices.Contains([]error{unix.ENOENT, unix.ENOTDIR, unix.ELOOP, unix.ESTALE, unix.ENAMETOOLONG, unix.EACCES}, err)
}

// loadNameless restores a node that only a descriptor leads to. open returns -1 if the file is gone.
func (l *loader) loadNameless(open func(*savedNode) (int, error)) error {
	saved := l.readNodeRef()
	if saved == nil || !l.require(!saved.placed, "a node has two places") {
		return nil
	}
	saved.placed = true
	if l.fs.orphans >= l.fs.limits.descriptors {
		return fmt.Errorf("more than %d open files have no name", l.fs.limits.descriptors)
	}
	fd, err := open(saved)
	if err != nil {
		return fmt.Errorf("bring back a file without a name in the mount at %q: %w", saved.share.Target, err)
	}
	if fd < 0 {
		return nil
	}
	st, err := statFD(fd)
	if err != nil || st.Mode&unix.S_IFMT != saved.kind {
		closeFD(fd)
		return err
	}
	n := l.recreateNode(saved, st)
	l.fs.cache(n, fd)
	l.fs.orphan(n)
	if n.isDir() {
		l.fs.watch(n)
	}
	return nil
}

// loadMoved opens a file that the host had moved to a path that the guest has not looked up.
func (l *loader) loadMoved(saved *savedNode) (int, error) {
	rest := l.text(unix.PathMax)
	for name := range strings.SplitSeq(rest, "/") {
		if !l.require(validName(name), "a path is not plain") {
			return -1, l.err
		}
	}
	fd, err := openAt(saved.share.top.fd, rest, unix.O_PATH, 0)
	if isGone(err) {
		return -1, nil
	}
	return fd, err
}

// readLiveNode reads a reference to a node, and returns nil if the node's file is gone.
func (l *loader) readLiveNode() *node {
	if saved := l.readNodeRef(); saved != nil {
		return l.fs.byID[saved.id]
	}
	return nil
}

func (l *loader) holds() {
	if n, count := l.readLiveNode(), l.upTo(math.MaxInt64); n != nil {
		_ = l.fs.addHolds(n, int64(count)) // If the file is gone, the guest finds out when it uses the file.
	}
}

// watched restores a watch, and tells the guest's watchers that they have missed events, so that they rescan.
func (l *loader) watched() {
	if n := l.readLiveNode(); n != nil && !n.guestWatches {
		l.fs.watch(n)
		n.guestWatches = true
		l.notices.event(n, hostEvent{mask: unix.IN_Q_OVERFLOW})
	}
}

// unchanged fails the restore if a file that the guest was writing has changed. Nothing held the file's lock meanwhile, and the
// guest's program would finish its transaction on top of the change.
func (l *loader) unchanged() error {
	n, size, modified, path := l.readLiveNode(), l.number(), int64(l.number()), l.text(2*unix.PathMax)
	if n != nil {
		if fd, err := l.fs.descriptor(n); err == nil {
			if st, err := statFD(fd); err == nil && st.Size == size && nanos(st.Mtime) == modified {
				return nil
			}
		}
	}
	return fmt.Errorf("the container had %q locked or mapped for writing, and the file has changed since: going on could corrupt it", path)
}

// lock restores a lock. It fails if another owner now holds the lock, which the guest's program believes it still holds.
func (l *loader) lock() error {
	n, flags := l.readLiveNode(), uint32(l.upTo(math.MaxUint32))
	held := rangeLock{l.number(), l.number(), int16(l.upTo(math.MaxInt16))}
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
