package fileserver

import (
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

// noticeBytes is a generous size for the notices about one name or node. It bounds the memory that a load takes.
const noticeBytes = 512

// loader finds saved nodes again. One that it does not find gets no node, so the guest's requests for it are stale.
type loader struct {
	*stateReader
	fs        *filesystem
	saved     map[uint64]*savedNode
	unmatched []*exported
	numbered  map[uint64]bool // the saved inode numbers that have been given to a file
	outdated  notices
	carried   int64
}

type savedNode struct {
	id, lookups, number uint64
	share               *exported // nil for a share's top, until it is matched
	kind                uint16
	placed              bool // a record has said where it is
}

// load returns the guest's INIT, and the notices that outdate all that it has cached. The caller holds the lock.
func (fs *filesystem) load(from *os.File) (hello, outdated []byte, err error) {
	if fs.hello != nil || fs.numbers.kept != nil {
		return nil, nil, errors.New("the server has had a guest already")
	}
	r, err := newStateReader(from)
	if err != nil {
		return nil, nil, err
	}
	l := &loader{stateReader: r, fs: fs, saved: map[uint64]*savedNode{}, unmatched: slices.Clone(fs.exports), numbered: map[uint64]bool{}}
	if hello = l.header(); l.err != nil {
		return nil, nil, l.err
	}
	clear(fs.byID)
	clear(fs.shares)
	if err := l.records(); err != nil {
		return nil, nil, err
	}
	for _, e := range l.unmatched {
		fs.lastID++
		if err := l.serve(e, fs.lastID, e.Name); err != nil {
			return nil, nil, err
		}
	}
	outdated = l.outdated.encode()
	for id := range l.saved {
		outdated = appendInodeNotice(outdated, id)
	}
	return hello, outdated, nil
}

func (l *loader) header() (hello []byte) {
	hello = l.bytes(fuselink.MaxMessage)
	l.require(len(hello) >= fuselink.RequestHeader && fuselink.Request(hello).Opcode() == fuselink.Init, "it has no INIT")
	l.require(copy(l.fs.seed[:], l.bytes(uint64(len(l.fs.seed)))) == len(l.fs.seed), "its seed is short")
	l.fs.lastID = max(l.upTo(math.MaxInt64), fuse.FUSE_ROOT_ID)
	l.fs.numbers = numbering{devices: map[uint64]uint64{}, earlier: l.upTo(math.MaxUint64 >> deviceShift), kept: map[inode]uint64{}}
	return hello
}

func (l *loader) records() (err error) {
	for err == nil && l.err == nil {
		switch l.number() {
		case recordEnd:
			_, err := l.in.ReadByte()
			l.require(err != nil, "it goes on after its end")
			return l.err
		case recordNode:
			l.node()
		case recordShare:
			err = l.share()
		case recordName:
			err = l.name()
		case recordPath:
			err = l.stray(l.loadMoved)
		case recordUnnamed:
			err = l.stray(l.loadUnnamed)
		case recordExpired:
			l.expire(l.number())
		case recordHolds:
			l.holds()
		case recordLock:
			err = l.lock()
		case recordUnchanged:
			err = l.unchanged()
		case recordFollowed:
			l.followed()
		default:
			l.require(false, "a record is of no known kind")
		}
		l.fs.trimDescriptors()
	}
	if l.err != nil {
		return l.err
	}
	return err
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

// earlier reads a reference to a node in a share. It is nil only if the reader has failed.
func (l *loader) earlier() *savedNode {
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
	// Mounts over one another have the same target, and come in the same order.
	i := slices.IndexFunc(l.unmatched, func(e *exported) bool { return e.Target == target && e.Root == root })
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
	return l.serve(e, saved.id, name)
}

func (l *loader) serve(e *exported, id uint64, name string) error {
	if l.fs.shares[name] != nil {
		return fmt.Errorf("the mount at %q has the name %q, which the guest knows for another", e.Target, name)
	}
	e.top.id, e.known = id, name
	l.fs.byID[id], l.fs.shares[name] = e.top, e.top
	return nil
}

// inherit gives a node the guest's references, and its number unless another file has taken that.
func (l *loader) inherit(n *node, saved *savedNode) {
	n.lookups = saved.lookups
	if _, has := l.fs.numbers.kept[n.inode()]; !has && !l.numbered[saved.number] {
		l.fs.numbers.kept[n.inode()], l.numbered[saved.number] = saved.number, true
	}
}

func (l *loader) revive(saved *savedNode, st *unix.Statx_t) *node {
	key := saved.share.identify(st)
	// If two files have become one, each name must still lead to its own node, or the guest drops the mounts on it.
	if saved.share.mayPart(st) || l.fs.byKey[key] != nil {
		key.alias = saved.id
	}
	n := l.fs.addNode(saved.id, key)
	l.inherit(n, saved)
	return n
}

// expire reads a name, which the guest will have to look up again.
func (l *loader) expire(dir uint64) string {
	name := l.text(unix.PathMax)
	l.require(validName(name), "a name is not one entry")
	if l.require(len(l.outdated.names) < (l.fs.limits.nodes+maxAbsent+maxRecentNames)*noticeBytes, "it has too many names") {
		l.outdated.name(dir, name, fuse.EXPIRE_ONLY)
	}
	return name
}

func (l *loader) name() error {
	saved, parent := l.earlier(), l.earlier()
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
	n, err = l.fs.restoreEntry(end{dir, dirFD, name}, st, func() *node {
		if n != nil {
			return n
		}
		return l.revive(saved, st)
	})
	if n != nil && n.isDir() {
		l.fs.watch(n)
	}
	return err
}

// isGone reports whether an error says that the guest could not reach a file either.
func isGone(err error) bool {
	return slices.Contains([]error{unix.ENOENT, unix.ENOTDIR, unix.ELOOP, unix.ESTALE, unix.ENAMETOOLONG, unix.EACCES}, err)
}

// stray restores a node that has no name, and so lives by its descriptor. That is -1 if the file is gone.
func (l *loader) stray(open func(*savedNode) (int, error)) error {
	saved := l.earlier()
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
	n := l.revive(saved, st)
	l.fs.cache(n, fd)
	l.fs.orphan(n)
	if n.isDir() {
		l.fs.watch(n)
	}
	return nil
}

// loadMoved opens a file that the host had moved to where the guest has not looked.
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
