package fileserver

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path"
	"slices"
	"strings"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/fuselink"
)

// saver writes the nodes, each directory before its entries, and then their holds, locks and watches. Nothing else is needed: the
// guest has no file handles, and positions in listings follow from the seed.
type saver struct {
	*stateWriter
	fs            *filesystem
	written       map[*node]bool
	hadDescriptor map[*node]bool // the nodes that had a descriptor when the save began
	nameless      int
	unnamedBytes  int64
}

// startState empties a file, and writes the part of the header that both formats have. The caller holds the lock.
func (fs *filesystem) startState(to *os.File, format stateFormat) (*stateWriter, error) {
	if fs.initRequest == nil {
		return nil, errors.New("no guest has connected")
	}
	if _, err := to.Seek(0, io.SeekStart); err != nil {
		return nil, err
	}
	if err := to.Truncate(0); err != nil {
		return nil, err
	}
	w := newStateWriter(to, format)
	w.bytes(fs.initRequest)
	w.bytes(fs.seed[:])
	w.numbers(fs.lastID)
	return w, nil
}

func (fs *filesystem) save(to *os.File) error {
	fs.mu.Lock()
	defer fs.unlock()
	w, err := fs.startState(to, sharesFormat)
	if err != nil {
		return err
	}
	s := &saver{stateWriter: w, fs: fs, written: map[*node]bool{}, hadDescriptor: map[*node]bool{}}
	for _, n := range fs.byID {
		fs.numbers.of(n.inode()) // Each device needs its index before the header counts them.
		if n.fd >= 0 {
			s.hadDescriptor[n] = true
		}
	}
	s.numbers(fs.numbers.nextIndex())
	for _, e := range fs.exports {
		s.share(e)
		s.tree(e.top)
	}
	if err := s.saveAllNameless(); err != nil {
		return err
	}
	for _, recent := range fs.expired {
		s.expired(recent.dir, recent.name)
	}
	for _, n := range fs.byID {
		s.usage(n)
	}
	return s.finish()
}

func (s *saver) node(n *node) {
	if !s.written[n] {
		s.written[n] = true
		s.numbers(recordNode, n.id, n.key.share.top.id, uint64(n.key.kind), n.lookups, s.fs.numbers.of(n.inode()))
	}
}

func (s *saver) share(e *servedShare) {
	s.node(e.top)
	s.numbers(recordShare, e.top.id)
	s.text(e.guestName)
	s.text(e.Target)
	if e.Root {
		s.numbers(1)
	} else {
		s.numbers(0)
	}
}

func (s *saver) expired(dir uint64, name string) {
	s.numbers(recordExpired, dir)
	s.text(name)
}

// tree writes all named nodes below top.
func (s *saver) tree(top *node) {
	for pending := []*node{top}; len(pending) > 0; pending = pending[1:] {
		dir := pending[0]
		if !dir.isDir() {
			continue
		}
		for name, n := range dir.dir.entries {
			if n == nil || n.isDir() && s.written[n] || s.lostName(n, dir, name) {
				s.expired(dir.id, name)
				continue
			}
			s.node(n)
			s.numbers(recordName, n.id, dir.id)
			s.text(name)
			pending = append(pending, n)
		}
	}
}

// lostName reports whether the host has removed or replaced a name of n, and the server has not yet read the event.
func (s *saver) lostName(n, dir *node, name string) bool {
	if !s.hadDescriptor[n] || n.isMountPoint() {
		return false
	}
	defer s.trimDescriptors()
	st := s.fs.statEntry(dir, name)
	return st == nil || !n.is(st)
}

// trimDescriptors brings the cache back within its limit. It keeps the descriptors from before the save, because such a
// descriptor may be the only way to reach a file.
func (s *saver) trimDescriptors() {
	for place := s.fs.cached.Back(); place != nil && s.fs.cached.Len() > s.fs.limits.descriptors; {
		n := place.Value.(*node)
		place = place.Prev()
		if !s.hadDescriptor[n] {
			s.fs.closeDescriptor(n)
		}
	}
}

// saveAllNameless writes the nodes that no name leads to. Directories go first, because they may contain the others.
func (s *saver) saveAllNameless() error {
	ids := slices.Sorted(maps.Keys(s.fs.byID))
	for _, dirs := range []bool{true, false} {
		for _, id := range ids {
			if n := s.fs.byID[id]; !s.written[n] && s.hadDescriptor[n] && n.isDir() == dirs {
				if err := s.saveNameless(n); err != nil {
					return fmt.Errorf("%q has lost its name and may be open: %w", s.fs.lastPath(n, n.fd), err)
				}
			}
		}
	}
	// The remaining nodes are already stale, but the guest may have cached them.
	for _, id := range ids {
		if n := s.fs.byID[id]; !s.written[n] {
			s.node(n)
			if n.isDir() {
				for name := range n.dir.entries {
					s.expired(id, name)
				}
			}
		}
	}
	return nil
}

func (s *saver) saveNameless(n *node) error {
	if s.fs.isWithheld(n, n.fd) { // A restored copy would not be recognized as a hidden file.
		return nil
	}
	rest, err := s.fs.locate(n, n.fd)
	moved := err == nil && rest != "."
	// A directory that the host has removed stays in the guest's cache even if nothing uses it, so it is not recreated.
	if !moved && (!canRecreate(n.key.kind) || n.isDir() && n.fdReason != asOrphan) {
		return nil
	}
	s.nameless++
	if s.nameless > s.fs.limits.descriptors {
		return fmt.Errorf("there are more than %d such files", s.fs.limits.descriptors)
	}
	s.node(n)
	if moved {
		s.numbers(recordPath, n.id)
		s.text(rest)
	} else if err := s.saveUnnamed(n); err != nil {
		return err
	}
	s.tree(n)
	return nil
}

// usage writes whether the guest has a node open, locked or watched.
func (s *saver) usage(n *node) {
	if n.holds > 0 {
		s.numbers(recordHolds, n.id, uint64(n.holds))
	}
	if n.guestWatches {
		s.numbers(recordWatched, n.id)
	}
	if n.locks == nil {
		return
	}
	lock := func(flags uint64, held rangeLock) {
		s.numbers(recordLock, n.id, flags, held.first, held.last, uint64(held.kind))
	}
	if n.locks.mapped || slices.ContainsFunc(n.locks.ranges, func(held rangeLock) bool { return held.kind == unix.F_WRLCK }) {
		if st, err := statFD(n.locks.bytes.fd); err == nil && st.Nlink > 0 {
			s.numbers(recordUnchanged, n.id, st.Size, uint64(nanos(st.Mtime)))
			s.text(s.fs.lastPath(n, n.locks.bytes.fd))
		}
	}
	if n.locks.flockKind != unix.F_UNLCK {
		lock(fuse.LK_FLOCK, rangeLock{0, lastByte, n.locks.flockKind})
	}
	if n.locks.mapped {
		lock(fuselink.LockMapping, wholeFile)
	}
	for _, held := range n.locks.ranges {
		lock(0, held)
	}
}

// lastPath returns the last container path of a node, as far as the host's kernel remembers it.
func (fs *filesystem) lastPath(n *node, fd int) string {
	from := n.key.share
	base, _ := readlink(unix.AT_FDCWD, fs.path(from.top.fd)) // If these fail, the share's target is returned.
	whole, _ := readlink(unix.AT_FDCWD, fs.path(fd))
	if rest, ok := below(strings.TrimSuffix(whole, " (deleted)"), base); ok {
		return path.Join(from.Target, rest)
	}
	return from.Target
}
