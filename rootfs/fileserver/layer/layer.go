// Package layer is the host's side of the write-back. It applies a guest's changes to the host's copy of a root or a volume, and
// sends the guest what users of the host change there. It runs in the confined file server, and trusts no message.
package layer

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
	"github.com/agentvm/agentvm/rootfs/share"
)

const (
	// lease is how far ahead of the clock a layer's record is set, so that it need not be touched for every change.
	lease = 100 * time.Millisecond
	// patience is how long Status waits for a change that is being applied.
	patience = 100 * time.Millisecond
)

// Options connects a Server to its process.
type Options struct {
	Descriptors treesync.Descriptors
	// SetMode is as in treesync.Receiver.
	SetMode func(mode uint32, call func() error) error
	// NoteWork is called for each message and each batch of events.
	NoteWork func()
	// Refresh, if it is set, returns once the overlay of the named layer has dropped its cached names.
	Refresh func(layer string)
}

// Server holds the layers of one guest.
type Server struct {
	options  Options
	guest    *lockedWriter
	progress atomic.Uint64
	failure  atomic.Pointer[string]

	// lock holds a token while the fields below, or any layer's files, are in use. It is never held while waiting for the guest.
	lock    chan struct{}
	layers  map[string]*layer
	watcher watcher
}

// layer is one tree.
type layer struct {
	share.Layer
	receiver treesync.Receiver
	// record is a descriptor of Layer.Record, or -1. leased is the time that it was last given.
	record int
	leased time.Time
	top    *dir
	quota  quota
	// pending holds the directories that have names to send, and topPending is set if the top's attributes must be sent.
	pending    map[*dir]struct{}
	topPending bool
	announced  bool
	// mayBeStale is set by each change of the host's, which need not have been made through the same mount.
	mayBeStale bool
	// failure is the first error since the last repair began.
	failure error
	removed bool
}

type lockedWriter struct {
	mu      sync.Mutex
	to      io.Writer
	onWrite func()
}

func (w *lockedWriter) Write(p []byte) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	defer w.onWrite()
	return w.to.Write(p)
}

// New returns a server with no layers, which answers through guest.
func New(guest io.Writer, o Options) *Server {
	s := &Server{options: o, lock: make(chan struct{}, 1), layers: map[string]*layer{}}
	s.guest = &lockedWriter{to: guest, onWrite: s.noteProgress}
	s.watcher.start(o.Descriptors)
	go s.readEvents()
	go s.announce()
	return s
}

func (s *Server) noteProgress() {
	s.progress.Add(1)
	s.options.NoteWork()
}

func (s *Server) locked(do func()) {
	s.lock <- struct{}{}
	defer func() { <-s.lock }()
	do()
}

// Add takes over the descriptors that share.Server.AddLayer has sent.
func (s *Server) Add(spec share.Layer, fds []int) error {
	if len(fds) == 0 || spec.Upper != "" && len(fds) == 1 {
		return errors.New("a layer came without its descriptors")
	}
	l := &layer{Layer: spec, record: -1, pending: map[*dir]struct{}{}, receiver: treesync.Receiver{
		Descriptors: s.options.Descriptors, Top: fds[0], Upper: fds[0], Unprivileged: spec.Upper == "", SetMode: s.options.SetMode,
	}}
	if spec.Upper != "" {
		fds = fds[1:]
		l.receiver.Upper = fds[0]
	}
	if len(fds) > 1 {
		l.record = fds[1]
	}
	l.top = &dir{layer: l}
	s.locked(func() {
		s.layers[l.Name] = l
		s.watcher.follow(l.top, !l.Compare)
	})
	return nil
}

// Remove closes a layer, if there is one of that name.
func (s *Server) Remove(name string) {
	s.locked(func() {
		l := s.layers[name]
		if l == nil {
			return
		}
		delete(s.layers, name)
		l.removed = true
		s.watcher.drop(l.top)
		s.watcher.read(nil)
		l.receiver.Reset()
		treesync.Close(l.receiver.Top)
		treesync.Close(l.record)
		if l.receiver.Upper != l.receiver.Top {
			treesync.Close(l.receiver.Upper)
		}
		s.noteFailures()
	})
}

// Status does not wait long for a change that is being applied, which then counts as progress.
func (s *Server) Status() (status share.LayerStatus) {
	select {
	case s.lock <- struct{}{}:
		s.watcher.catchUp()
		status.Pending = s.hasPending()
		<-s.lock
	case <-time.After(patience):
		status.Pending = true
		s.progress.Add(1)
	}
	if failure := s.failure.Load(); failure != nil {
		status.Failure = *failure
	}
	status.Progress = s.progress.Load()
	return status
}

// refresh makes a layer's overlay show all that the host has changed so far.
func (s *Server) refresh(l *layer) {
	var stale bool
	s.locked(func() {
		s.watcher.read(nil)
		if stale, l.mayBeStale = l.mayBeStale && l.Upper != "", false; stale {
			l.receiver.Reset()
		}
	})
	if stale && s.options.Refresh != nil {
		s.options.Refresh(l.Name)
	}
}

func (l *layer) hasPending() bool { return len(l.pending) > 0 || l.topPending }

func (s *Server) hasPending() bool {
	for _, l := range s.layers {
		if l.hasPending() {
			return true
		}
	}
	return false
}

func (l *layer) fail(err error) {
	if err != nil && l.Upper == "" {
		err = fmt.Errorf("%w (in a volume)", err)
	}
	l.failure = cmp.Or(l.failure, err)
}

// failureText is short enough for a message, however long a path the guest has chosen.
func (l *layer) failureText() string {
	const most = 1000
	if l.failure == nil {
		return ""
	}
	text := l.failure.Error()
	if len(text) > most {
		text = text[:most/2] + "…" + text[len(text)-most/2:]
	}
	return text
}

func (s *Server) noteFailures() {
	var text string
	for _, l := range s.layers {
		text = cmp.Or(text, l.failureText())
	}
	s.failure.Store(&text)
}

// extendLease is called before each change. While the guest lacks a change of the host's, the record stays behind that change, so
// that the next start after a crash recognizes it.
func (s *Server) extendLease(l *layer) {
	now := time.Now()
	if l.record < 0 || now.Before(l.leased.Add(-lease/2)) || s.hasPending() {
		return
	}
	l.leased = now.Add(lease)
	at := unix.NsecToTimespec(l.leased.UnixNano())
	// A record that stays behind only makes the host's copy win more often.
	_ = unix.UtimesNanoAt(unix.AT_FDCWD, s.options.Descriptors.Path(l.record), []unix.Timespec{at, at}, 0)
}
