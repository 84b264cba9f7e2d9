package layer

import (
	"io"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/treesync"
	"github.com/agentvm/agentvm/rootfs/share"
)

const (
	// quiet is how long the host must have left a layer alone before the guest is told, so that a file is rarely sent half written.
	quiet = 100 * time.Millisecond
	// maxQuietWaits bounds the wait for a host that keeps writing.
	maxQuietWaits = 30
)

// turn is the guest's part of one exchange.
type turn struct {
	*layer
	basis   share.Basis
	listing *listing
	wants   []treesync.Message
	// held is an estimate of the memory that the listing and the wants take.
	held int
}

// Serve answers a guest until its stream fails, or breaks the protocol.
func (s *Server) Serve(from io.Reader) error {
	in := treesync.NewDecoder(from)
	for {
		begin, err := in.Next()
		if err != nil {
			return err
		}
		t, err := s.begin(&begin)
		if err == nil {
			err = s.exchange(in, t)
		}
		if err != nil {
			return err
		}
	}
}

func (s *Server) begin(m *treesync.Message) (t *turn, err error) {
	s.locked(func() {
		l := s.layers[m.Target]
		if m.Op != treesync.Begin || l == nil {
			err = treesync.ErrMalformed
			return
		}
		t = &turn{layer: l, basis: l.Basis}
		if m.Has(treesync.Repair) {
			t.basis.Winner, l.failure, l.quota.exceeded = share.GuestWins, nil, false
		} else if m.Has(treesync.Fresh) {
			t.basis.Winner = share.HostWins
		}
	})
	return t, err
}

func (s *Server) exchange(in *treesync.Decoder, t *turn) error {
	defer s.locked(t.receiver.Reset)
	s.refresh(t.layer)
	for {
		m, err := in.Next()
		if err != nil {
			return err
		}
		s.noteProgress()
		if m.Op == treesync.Commit {
			return s.answer(in, t, m.Has(treesync.Pull))
		}
		s.locked(func() { err = s.handle(t, &m) })
		if err != nil {
			return err
		}
	}
}

func (s *Server) handle(t *turn, m *treesync.Message) error {
	if t.removed {
		return treesync.ErrMalformed
	}
	if m.Op == treesync.List || m.Op == treesync.Entry || m.Op == treesync.EndList {
		return s.list(t, m)
	}
	if err := t.admit(m); err != nil {
		t.fail(err)
		t.receiver.Discard()
		return nil
	}
	switch m.Op {
	case treesync.Data, treesync.Hole:
		s.watcher.read(nil)
		own := &ownChange{layer: t.layer, paths: []string{t.receiver.Receiving()}}
		t.fail(t.receiver.Apply(m))
		s.watcher.read(own)
	case treesync.Dir, treesync.File, treesync.End, treesync.Node, treesync.Link, treesync.Rename, treesync.Remove, treesync.Attrs:
		s.change(t.layer, m)
	default:
		return treesync.ErrMalformed
	}
	return nil
}

// change applies one of the guest's changes, unless it conflicts with one of the host's.
func (s *Server) change(l *layer, m *treesync.Message) {
	path := m.Path
	if m.Op == treesync.End {
		if path = l.receiver.Receiving(); path == "" {
			return
		}
	}
	s.watcher.read(nil)
	parentPath, name := treesync.Split(path)
	parent := l.top.find(parentPath, false)
	s.watcher.check(parent)
	if !l.resolveConflict(m, path) {
		l.receiver.Discard()
		return
	}
	s.extendLease(l)
	keepsDir := m.Op == treesync.Attrs || m.Op == treesync.Dir && !m.Has(treesync.Fresh)
	if old := parent.child(name); old != nil && !keepsDir {
		s.watcher.drop(old)
		s.watcher.read(nil) // This ends the watches, which would report each file that goes.
	}
	err := l.receiver.Apply(m)
	if !treesync.IsGone(err) || l.hasDir(parentPath) || !l.hasPendingParent(path) { // Otherwise the host has replaced the directory.
		l.fail(err)
	}
	own := &ownChange{layer: l, paths: []string{path}}
	own.underAnyName = m.Op == treesync.End || m.Op == treesync.Attrs && !m.Attr.Is(unix.S_IFDIR)
	if m.Op == treesync.Rename || m.Op == treesync.Link {
		own.paths = append(own.paths, m.Target)
	}
	if moved := l.top.find(m.Target, false); err == nil && m.Op == treesync.Rename && moved != nil {
		moved.moveTo(l.top.find(parentPath, true), name)
	}
	if err == nil && m.Op == treesync.Rename {
		l.movePending(m.Target, path)
	}
	s.watcher.read(own)
	if m.Op != treesync.Dir {
		path = parentPath
	}
	s.watcher.followPath(l.top, path) // The change may have copied directories up.
	s.watcher.restamp(l.top.find(parentPath, false))
}

// answer is the host's turn.
func (s *Server) answer(in *treesync.Decoder, t *turn, pull bool) error {
	out := &treesync.Sender{Encoder: treesync.NewEncoder(s.guest), Descriptors: s.options.Descriptors, Omit: t.isMasked}
	for _, want := range t.wants {
		out.Send(want)
	}
	var changes []hostChange
	var failure string
	top := -1
	s.locked(func() {
		s.noteFailures()
		failure = t.failureText()
		// The host's files wait for the last pass of a comparison, so that all the names of a file are sent together.
		if pull && !t.removed && len(t.wants) == 0 {
			s.watcher.catchUp()
			changes = t.takePending()
			top, _ = unix.FcntlInt(uintptr(t.receiver.Top), unix.F_DUPFD_CLOEXEC, 0) // The layer may be removed during the turn.
		}
	})
	defer treesync.Close(top)
	s.refresh(t.layer)
	unsent := sendChanges(out, top, changes)
	if failure == "" && unsent != nil {
		failure = unsent.Error()
	}
	out.Send(treesync.Message{Op: treesync.Ack, Target: failure})
	if err := out.Flush(); err != nil || !pull {
		return err
	}
	ack, err := in.Next()
	if err == nil && ack.Op != treesync.Ack {
		err = treesync.ErrMalformed
	}
	if ack.Target != "" || unsent != nil {
		s.locked(func() { t.restorePending(changes) })
	}
	return err
}

// hostChange is a path to send to the guest.
type hostChange struct {
	path string
	deep bool
}

// takePending returns the paths to send, with each directory before its content.
func (l *layer) takePending() (changes []hostChange) {
	if l.topPending {
		changes = append(changes, hostChange{})
	}
	for d := range l.pending {
		path := d.path()
		for name, deep := range d.pending {
			changes = append(changes, hostChange{treesync.Join(path, name), deep})
		}
		d.pending = nil
	}
	l.pending, l.topPending, l.announced = map[*dir]struct{}{}, false, false
	slices.SortFunc(changes, func(a, b hostChange) int { return strings.Compare(a.path, b.path) })
	return changes
}

// restorePending keeps changes that the guest could not apply for the next barrier. They are not announced again.
func (l *layer) restorePending(changes []hostChange) {
	for _, c := range changes {
		l.markPending(c.path, c.deep)
	}
	l.announced = true
}

func sendChanges(out *treesync.Sender, top int, changes []hostChange) error {
	parents := map[string]bool{}
	for _, c := range changes {
		parent, _ := treesync.Split(c.path)
		parents[parent] = true
		if c.path == "" {
			continue
		}
		if err := out.Path(top, c.path, c.deep); err != nil {
			return err
		}
	}
	for parent := range parents {
		if err := out.DirAttrs(top, parent); err != nil {
			return err
		}
	}
	return nil
}

// readEvents keeps the kernel's queue short. It pauses, because most events are the server's own and are read as they are caused.
func (s *Server) readEvents() {
	for s.watcher.wait() {
		s.options.NoteWork()
		s.locked(func() { s.watcher.read(nil) })
		time.Sleep(quiet / 5)
	}
}

// announce tells the guest of each layer that the host has changed.
func (s *Server) announce() {
	for range s.watcher.noticed {
		for range maxQuietWaits {
			if time.Sleep(quiet); len(s.watcher.noticed) == 0 {
				break
			}
			<-s.watcher.noticed
		}
		var names []string
		s.locked(func() {
			for _, l := range s.layers {
				if l.hasPending() && !l.announced {
					l.announced, names = true, append(names, l.Name)
				}
			}
		})
		out := treesync.NewEncoder(s.guest)
		for _, name := range names {
			out.Send(treesync.Message{Op: treesync.Pending, Target: name})
		}
		if out.Flush() != nil {
			return
		}
	}
}
