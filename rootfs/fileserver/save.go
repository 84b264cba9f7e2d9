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

	"golang.org/x/sys/unix"
)

// saver writes the nodes, each directory before what is in it. Then come their holds, locks and watches. The guest has
// no handles, and resumes a listing from a position that the seed decides.
type saver struct {
	*stateWriter
	fs       *filesystem
	written  map[*node]bool
	held     map[*node]bool // those that had a descriptor at the start
	nameless int
	carried  int64
}

func (fs *filesystem) save(to *os.File) error {
	fs.mu.Lock()
	defer fs.unlock()
	if fs.hello == nil {
		return errors.New("no guest has connected")
	}
	if _, err := to.Seek(0, io.SeekStart); err != nil {
		return err
	}
	if err := to.Truncate(0); err != nil {
		return err
	}
	s := &saver{stateWriter: newStateWriter(to), fs: fs, written: map[*node]bool{}, held: map[*node]bool{}}
	for _, n := range fs.byID {
		fs.numbers.of(n.inode()) // Each device needs its index before the header counts them.
		if n.fd >= 0 {
			s.held[n] = true
		}
	}
	s.bytes(fs.hello)
	s.bytes(fs.seed[:])
	s.numbers(fs.lastID, fs.numbers.nextIndex())
	for _, e := range fs.exports {
		s.share(e)
		s.tree(e.top)
	}
	if err := s.strays(); err != nil {
		return err
	}
	for _, recent := range fs.expired.names {
		s.expired(recent.dir, recent.name)
	}
	for _, n := range fs.byID {
		s.uses(n)
	}
	return s.finish()
}

func (s *saver) node(n *node) {
	if !s.written[n] {
		s.written[n] = true
		s.numbers(recordNode, n.id, n.key.share.top.id, uint64(n.key.kind), n.lookups, s.fs.numbers.of(n.inode()))
	}
}

func (s *saver) share(e *exported) {
	s.node(e.top)
	s.numbers(recordShare, e.top.id)
	s.text(e.known)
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

// tree writes all that has a name below a node.
func (s *saver) tree(top *node) {
	for pending := []*node{top}; len(pending) > 0; pending = pending[1:] {
		dir := pending[0]
		if !dir.isDir() {
			continue
		}
		for name, n := range dir.dir.entries {
			if n == nil || n.isDir() && s.written[n] || s.outlived(n, dir, name) {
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

// outlived reports whether only its descriptor leads to n, after a change on the host that has not been noticed.
func (s *saver) outlived(n, dir *node, name string) bool {
	if !s.held[n] || n.isMountPoint() {
		return false
	}
	defer s.release()
	dirFD, err := s.fs.descriptor(dir)
	if err != nil {
		return true
	}
	st, err := statAt(dirFD, name)
	return err != nil || !n.is(st)
}

// release brings the cache back within its limit, but spares the descriptors that were there before the save. One of
// those may be all that is left of a file.
func (s *saver) release() {
	for place := s.fs.cached.Back(); place != nil && s.fs.cached.Len() > s.fs.limits.descriptors; {
		n := place.Value.(*node)
		if place = place.Prev(); !s.held[n] {
			s.fs.closeDescriptor(n)
		}
	}
}

// strays writes the nodes that no name has led to. Directories go first, since they may have names for the rest.
func (s *saver) strays() error {
	ids := slices.Sorted(maps.Keys(s.fs.byID))
	for _, dirs := range []bool{true, false} {
		for _, id := range ids {
			if n := s.fs.byID[id]; !s.written[n] && s.held[n] && n.isDir() == dirs {
				if err := s.stray(n); err != nil {
					return fmt.Errorf("%q has lost its name and may be open: %w", s.fs.lastPath(n, n.fd), err)
				}
			}
		}
	}
	// These are stale already, but the guest may have them in its cache.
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

func (s *saver) stray(n *node) error {
	if s.fs.withholds(n, n.fd) { // A copy would no longer be known for a hidden file.
		return nil
	}
	rest, err := s.fs.locate(n, n.fd)
	moved := err == nil && rest != "."
	// The guest's cache keeps a directory that the host has removed, used or not.
	if !moved && (!canCarry(n.key.kind) || n.isDir() && n.hold != asOrphan) {
		return nil
	}
	if s.nameless++; s.nameless > s.fs.limits.descriptors {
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

// lastPath is where the container had a node, as far as the host's kernel remembers.
func (fs *filesystem) lastPath(n *node, fd int) string {
	from := n.key.share
	base, _ := readlink(unix.AT_FDCWD, fs.path(from.top.fd)) // Without these, the share is named.
	whole, _ := readlink(unix.AT_FDCWD, fs.path(fd))
	if rest, ok := below(strings.TrimSuffix(whole, " (deleted)"), base); ok {
		return path.Join(from.Target, rest)
	}
	return from.Target
}
