// Package writeback keeps the host's copy of a root or a volume in step with the guest's disk.
//
// fanotify says which names have changed. A round then looks at what each of those names is now, and sends that, so a file that
// came and went between two rounds is never sent. To recognize a renamed directory, a hard link or a change to part of a large file,
// the package remembers where the host has each directory and each such file. It remembers no other file. See docs/write-back.md.
package writeback

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/treesync"
)

const descriptors = treesync.OwnDescriptors

// Urgency says which files a round sends although they are open for writing.
type Urgency int

const (
	// Background sends such a file only once it has waited for some seconds.
	Background Urgency = iota
	// Closed also sends the files that have been closed since they were last sent.
	Closed
	// All sends every file.
	All
)

// Tree describes a directory to keep in step.
type Tree struct {
	// Name is the host's name for the tree.
	Name string
	// View is the directory. If it is an overlay, Upper is its upper directory, and otherwise Upper is empty.
	View, Upper string
	// WriteBack is false for a tree that only takes the host's files, once.
	WriteBack bool
	// Compare is true if the host may have files. Fresh is true if the guest's directory has just been made.
	Compare, Fresh bool
}

// tree is an open Tree.
type tree struct {
	Tree
	view, upper int
	fsid        unix.Fsid
	top         *dir
	// dirty holds the directories that have changed names, and waiting the files that wait to be closed.
	dirty   map[*dir]struct{}
	waiting map[*file]struct{}
	// onlyAttributes holds, by file handle, the names whose attributes alone have changed: first those for the next round, and then
	// those of the last round, whose later events may not have been read.
	onlyAttributes [2]map[string]place
	// failure is not nil while the host lacks changes that will not be reported again. Then only a comparison helps.
	failure error
	retryAt time.Time
	// starting is true during the first comparison, when a restored process may have the files open that the host replaces.
	starting bool
}

// Set is all the trees that are kept in step with one host.
type Set struct {
	stream io.ReadWriteCloser
	kernel kernel
	// replies carries all of the host's messages but Pending, and is closed when the stream ends.
	replies chan treesync.Message
	// hostChanged is set when the host has announced changes.
	hostChanged atomic.Bool
	// inUse is true while any tree is written back.
	inUse atomic.Bool
	// events is the fanotify group, and wake is an eventfd that interrupts the wait for it.
	events, wake int

	// mu is held for a whole round, and guards the fields below and all that they lead to.
	mu    sync.Mutex
	trees map[string]*tree
	// dirs and files are by file handle.
	dirs   map[string]*dir
	files  map[string]*file
	closed bool
	// rounds counts the rounds that have begun.
	rounds uint64
	// eventsUntil is a ctime before which every change has had its event read.
	eventsUntil int64
}

// New returns a set with no trees, which owns the stream to the host.
func New(stream io.ReadWriteCloser) (*Set, error) {
	s := &Set{
		stream: stream, kernel: guestKernel{}, replies: make(chan treesync.Message),
		trees: map[string]*tree{}, dirs: map[string]*dir{}, files: map[string]*file{},
	}
	var err error
	if s.events, err = openEvents(); err != nil {
		return nil, fmt.Errorf("start fanotify: %w", err)
	}
	if s.wake, err = unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK); err != nil {
		treesync.Close(s.events)
		return nil, err
	}
	var users sync.WaitGroup
	users.Go(s.readReplies)
	users.Go(s.workInBackground)
	go func() {
		users.Wait()
		treesync.Close(s.events)
		treesync.Close(s.wake)
	}()
	return s, nil
}

// Close ends any exchange, and forgets every tree. It sends nothing more.
func (s *Set) Close() {
	_ = s.stream.Close() // It never fails.
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, t := range s.trees {
		s.forgetTree(t)
	}
	s.closed = true
	s.interrupt()
}

// Add starts to keep a tree in step, unless it is kept already. It returns once the guest has the host's files.
func (s *Set) Add(spec Tree) (err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.trees[spec.Name] != nil {
		return nil
	}
	t := &tree{Tree: spec, upper: -1, dirty: map[*dir]struct{}{}, waiting: map[*file]struct{}{}}
	s.trees[t.Name] = t
	defer func() {
		if err != nil || !t.WriteBack {
			s.forgetTree(t)
		}
	}()
	const flags = unix.O_RDONLY | unix.O_DIRECTORY | unix.O_CLOEXEC
	if t.view, err = unix.Open(t.View, flags, 0); err != nil {
		return err
	}
	if t.upper, err = unix.Open(cmp.Or(t.Upper, t.View), flags, 0); err != nil {
		return err
	}
	if t.WriteBack {
		if err := s.watch(t); err != nil {
			return fmt.Errorf("watch the disk: %w", err)
		}
		s.inUse.Store(true)
	}
	if t.Compare {
		return s.startWithComparison(t)
	}
	if t.top, err = s.newDir(t, t.upper); err == nil && !t.Fresh {
		t.top.mark(".", created) // The disk is a template's, and the host has none of its files.
		s.interrupt()
	}
	t.top.scanned = t.Fresh
	return err
}

// startWithComparison succeeds if only the host's copy is incomplete, so that a container can start and free some space.
func (s *Set) startWithComparison(t *tree) error {
	var flags treesync.Flags
	if t.Fresh {
		flags = treesync.Fresh
	}
	t.starting = true
	err := s.compare(t, flags)
	t.starting = false
	if _, onHost := errors.AsType[hostError](err); onHost && t.WriteBack {
		t.failure = err
		s.interrupt()
		return nil
	}
	return err
}

// Remove stops keeping a tree in step, if it is kept. It does not send what is left.
func (s *Set) Remove(name string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if t := s.trees[name]; t != nil {
		s.forgetTree(t)
	}
}

func (s *Set) forgetTree(t *tree) {
	if t.top != nil {
		s.drop(t.top)
	}
	treesync.Close(t.view)
	treesync.Close(t.upper)
	delete(s.trees, t.Name)
	s.inUse.Store(len(s.trees) > 0)
}

// InUse reports whether any tree is written back.
func (s *Set) InUse() bool { return s.inUse.Load() }

// Settled reports whether Sync(Closed) would have nothing to send. It does not wait for a round, and then returns false.
func (s *Set) Settled() bool {
	if !s.mu.TryLock() {
		return false
	}
	defer s.mu.Unlock()
	if s.readEvents(0) > 0 {
		defer s.interrupt() // The background's wait has missed those events.
	}
	for _, t := range s.trees {
		if t.releaseWaiting(Closed); len(t.dirty) > 0 && t.failure == nil {
			return false
		}
	}
	return true
}

// Sync returns once the host has the changes that were made before the call. With pull, the guest then has the host's too.
func (s *Set) Sync(urgency Urgency, pull bool) (err error) {
	if !s.InUse() {
		return nil
	}
	defer s.interrupt() // Files may have begun to wait.
	return s.sync(urgency, pull)
}

func (s *Set) sync(urgency Urgency, pull bool) (err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.readEvents(0)
	for _, t := range s.trees {
		err = cmp.Or(err, s.syncTree(t, urgency, pull))
	}
	return err
}

func (s *Set) syncTree(t *tree, urgency Urgency, pull bool) error {
	var importErr error
	send := func(out *treesync.Sender) error { return s.sendChanges(t, out, urgency) }
	if t.failure == nil {
		if t.releaseWaiting(urgency); len(t.dirty) == 0 && !pull {
			return nil
		}
		_, err := s.exchange(t, 0, pull, send)
		if err == nil || isImportError(err) {
			return err
		}
		t.failure = err
	} else if urgency != All && !pull && time.Now().Before(t.retryAt) {
		return t.failure
	}
	began := time.Now()
	if t.failure = s.compare(t, treesync.Repair); t.failure == nil && len(t.dirty) > 0 {
		_, t.failure = s.exchange(t, 0, false, send)
	}
	if isImportError(t.failure) {
		importErr, t.failure = t.failure, nil
	}
	t.retryAt = time.Now().Add(backOff(time.Since(began)))
	return cmp.Or(t.failure, importErr)
}

// Backlog estimates the bytes that the host has yet to find room for, in the files that are open. It does not wait for a round.
func (s *Set) Backlog() (bytes int64) {
	if !s.mu.TryLock() {
		return 0
	}
	defer s.mu.Unlock()
	for _, t := range s.trees {
		for f := range t.waiting {
			var st unix.Stat_t
			at := f.waiting[0]
			if fd, err := at.dir.open(); err == nil {
				if unix.Fstatat(fd, at.name, &st, unix.AT_SYMLINK_NOFOLLOW) == nil {
					bytes += max(min(st.Size, st.Blocks*512)-f.sentSize, 0)
				}
				treesync.Close(fd)
			}
		}
	}
	return bytes
}
