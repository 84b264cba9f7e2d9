package fileserver

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"os"
	"slices"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

// The saved state of the image filesystem is encoded like that of the shares. Its header ends with the nodes' generation in place
// of the next device index. It has no inode numbers, which follow from the names, and no holds, which an image does not keep.
//
// The version also covers what the guest remembers about a server: the reply to INIT, the positions in listings, and imageNumber.
const (
	imageStateMagic   = "agentvm-fs images\n"
	imageStateVersion = 1
)

var imagesFormat = stateFormat{imageStateMagic, imageStateVersion}

// Each record starts with one of these kinds, or is recordEnd. It continues with a node's ID, kind, lookups and name. A directory
// comes before the nodes in it, so there can be no cycle.
const (
	imageRecordTop    = iota + 1 // and the share's target
	imageRecordNode              // and the ID of the directory
	imageRecordLinked            // and the ID of the directory, and the size of the file, which has several hard links
)

func (fs *filesystem) saveImages(to *os.File) error {
	fs.mu.Lock()
	defer fs.unlock()
	w, err := fs.startState(to, imagesFormat)
	if err != nil {
		return err
	}
	w.numbers(uint64(fs.generation))
	start := func(record uint64, n *node, name string) {
		w.numbers(record, n.id, uint64(n.key.kind), n.lookups)
		w.text(name)
	}
	var pending []*node
	for _, e := range fs.exports {
		start(imageRecordTop, e.top, e.guestName)
		w.text(e.Target)
		pending = append(pending, e.top)
	}
	for ; len(pending) > 0; pending = pending[1:] {
		dir := pending[0]
		if !dir.isDir() {
			continue
		}
		for name, n := range dir.dir.entries {
			if n.image.linked {
				start(imageRecordLinked, n, name)
				w.numbers(dir.id, n.image.size)
			} else {
				start(imageRecordNode, n, name)
				w.numbers(dir.id)
				pending = append(pending, n)
			}
		}
	}
	return w.finish()
}

// imageLoader restores the nodes of the image filesystem. It touches no file: a node is opened by name when it is first used.
type imageLoader struct {
	*stateReader
	fs        *filesystem
	unmatched []*servedShare
}

// savedImageNode is the start of a record.
type savedImageNode struct {
	id, lookups uint64
	kind        uint16
	name        string
}

// loadImages returns the guest's INIT request. The caller holds the lock.
func (fs *filesystem) loadImages(from *os.File) (initRequest []byte, err error) {
	if fs.initRequest != nil {
		return nil, errors.New("the server has had a guest already")
	}
	r, err := newStateReader(from, imagesFormat)
	if err != nil {
		return nil, err
	}
	initRequest, fs.generation = fs.readHeader(r), uint32(r.upTo(math.MaxUint32))
	clear(fs.byID)
	clear(fs.shares)
	l := &imageLoader{stateReader: r, fs: fs, unmatched: slices.Clone(fs.exports)}
	if err := l.records(); err != nil {
		return nil, err
	}
	if err := fs.serveAsNew(l.unmatched); err != nil {
		return nil, err
	}
	return initRequest, nil
}

func (l *imageLoader) records() (err error) {
	for err == nil && l.err == nil {
		switch l.number() {
		case recordEnd:
			return l.end()
		case imageRecordTop:
			err = l.top()
		case imageRecordNode:
			l.node()
		case imageRecordLinked:
			l.linked()
		default:
			l.require(false, "a record is of no known kind")
		}
	}
	return cmp.Or(l.err, err)
}

func (l *imageLoader) start() savedImageNode {
	saved := savedImageNode{
		id: l.upTo(l.fs.lastID), kind: uint16(l.upTo(unix.S_IFMT)), lookups: l.upTo(math.MaxInt64), name: l.text(unix.PathMax),
	}
	l.require(saved.id > fuse.FUSE_ROOT_ID && l.fs.byID[saved.id] == nil, "a node's ID is taken")
	l.require(validName(saved.name), "a name is not one entry")
	most := l.fs.limits.nodes + l.fs.limits.maxPinned() + len(l.fs.exports)
	l.require(len(l.fs.byID) < most, "it has more nodes than the guest has memory for")
	return saved
}

func (l *imageLoader) top() error {
	saved, target := l.start(), l.text(unix.PathMax)
	if l.err != nil {
		return nil
	}
	i := slices.IndexFunc(l.unmatched, func(e *servedShare) bool { return e.Target == target && e.top.key.kind == saved.kind })
	if i < 0 {
		return fmt.Errorf("the container had an image at %q, and now has none", target)
	}
	e := l.unmatched[i]
	l.unmatched = slices.Delete(l.unmatched, i, i+1)
	e.top.lookups, e.top.image.number = saved.lookups, imageNumber(fuse.FUSE_ROOT_ID, saved.name)
	e.unmatchedLinks = map[uint64][]uint64{}
	return l.fs.serveAs(e, saved.id, saved.name)
}

// node returns nil only if the reader has failed.
func (l *imageLoader) node() *node {
	saved := l.start()
	dir := l.fs.byID[l.number()]
	if !l.require(dir != nil && dir.isDir(), "a name is in no directory") ||
		!l.require(dir.dir.entries[saved.name] == nil, "a name has two nodes") {
		return nil
	}
	n := l.fs.addImageNode(saved.id, saved.kind, dir, saved.name)
	n.lookups = saved.lookups
	return n
}

func (l *imageLoader) linked() {
	n, size := l.node(), l.number()
	if n != nil && l.require(!n.isDir(), "a directory has hard links") {
		l.fs.markLinked(n, size)
		n.key.share.unmatchedLinks[size] = append(n.key.share.unmatchedLinks[size], n.id)
	}
}
