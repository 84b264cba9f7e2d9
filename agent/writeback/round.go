package writeback

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/treesync"
)

// largeFile is the size from which a file is remembered, so that it is not sent again when it is renamed or changed in part.
const largeFile = 1 << 20

// round sends the changed names of one tree.
type round struct {
	*Set
	tree    *tree
	out     *treesync.Sender
	urgency Urgency
	// removals are sent last, because the host's file may turn out to have been renamed.
	removals []place
	// touched holds the directories whose attributes are sent at the end, when the host has stopped changing their times.
	touched map[*dir]treesync.Attr
	err     error
}

func (s *Set) sendChanges(t *tree, out *treesync.Sender, urgency Urgency) error {
	r := &round{Set: s, tree: t, out: out, urgency: urgency, touched: map[*dir]treesync.Attr{}}
	t.onlyAttributes = [2]map[string]place{nil, t.onlyAttributes[0]}
	s.rounds++
	// Directories move first, before a new file at a directory's old name can replace it.
	for _, only := range []change{movedDir, ^change(0)} {
		for _, d := range slices.Collect(maps.Keys(t.dirty)) {
			r.visitDirty(d, only)
		}
	}
	for len(t.dirty) > 0 { // Sending a file has released its other names.
		for d := range t.dirty {
			r.visitDirty(d, ^change(0))
		}
	}
	for _, p := range r.removals {
		if !p.dir.dropped {
			out.Send(treesync.Message{Op: treesync.Remove, Path: p.path()})
			s.vacate(p)
		}
	}
	for d, attr := range r.touched {
		if !d.dropped {
			out.Send(treesync.Message{Op: treesync.Attrs, Path: d.path(), Attr: attr})
		}
	}
	return r.err
}

func (r *round) fail(path string, err error) {
	if err != nil {
		r.err = cmp.Or(r.err, fmt.Errorf("read /%s: %w", path, err))
	}
}

// visitDirty visits the names of a directory that have any of the changes in only.
func (r *round) visitDirty(d *dir, only change) {
	names := map[string]change{}
	maps.DeleteFunc(d.dirty, func(name string, c change) bool {
		if c&only != 0 {
			names[name] = c
		}
		return c&only != 0
	})
	if len(d.dirty) == 0 {
		d.dirty = nil
		delete(r.tree.dirty, d)
	}
	if len(names) == 0 || d.dropped {
		return
	}
	path := d.path()
	fd, err := d.open()
	if treesync.IsGone(err) {
		return // Its parent's entry has changed too.
	}
	self := &treesync.Opened{FD: fd}
	defer self.Close()
	if err := cmp.Or(err, descriptors.Describe(self)); err != nil {
		r.fail(path, err)
		return
	}
	if d.parent == nil && !d.scanned {
		r.scan(d, path, self)
		return
	}
	r.touched[d] = self.Attr
	for name, c := range names {
		if name != "." && !d.dropped {
			r.visit(place{d, name}, fd, treesync.Join(path, name), c)
		}
	}
}

// scan sends all the entries of a directory.
func (r *round) scan(d *dir, path string, self *treesync.Opened) {
	d.scanned, r.touched[d] = true, self.Attr
	names, err := treesync.Names(self.FD)
	if !treesync.IsGone(err) {
		r.fail(path, err)
	}
	for _, name := range names {
		delete(d.dirty, name) // The other changed names have been removed, and the host may still have them.
	}
	for _, name := range names {
		if !d.dropped {
			r.visit(place{d, name}, self.FD, treesync.Join(path, name), created)
		}
	}
}

func (r *round) visit(p place, dirFD int, path string, c change) {
	if len(path) > treesync.MaxPath {
		return
	}
	o, err := descriptors.Open(dirFD, p.name)
	if treesync.IsGone(err) {
		r.removals = append(r.removals, p)
		return
	} else if err != nil {
		r.fail(path, err)
		return
	}
	defer o.Close()
	switch {
	case o.IsDevice(): // Most are overlayfs's marks for the removed files of the image.
		r.removals = append(r.removals, p)
	case o.Is(unix.S_IFDIR):
		r.fail(path, r.visitDir(p, path, o))
	default:
		r.fail(path, r.visitFile(p, path, o, c))
	}
}

func (r *round) visitDir(p place, path string, o *treesync.Opened) error {
	key, err := r.tree.keyOf(o.FD)
	if err != nil {
		return err
	}
	d, occupant := r.dirs[key], p.dir.dirs[p.name]
	if d != nil && d.contains(p.dir) {
		// The two directories have changed places. The host's copy goes, and both are sent anew when their new parent is visited.
		r.out.Send(treesync.Message{Op: treesync.Remove, Path: d.path()})
		r.drop(d)
		return nil
	}
	if d == nil || d != occupant {
		r.vacate(p)
	}
	switch {
	case d == nil || d.dropped || d.tree != r.tree:
		m := treesync.Message{Op: treesync.Dir, Path: path, Attr: o.Attr}
		if occupant != nil || r.tree.isOpaque(o.FD) {
			m.Flags = treesync.Fresh
		}
		r.out.Send(m)
		if d, err = r.newDir(r.tree, o.FD); err != nil {
			return err
		}
		d.moveTo(p)
		if err := descriptors.Describe(o); err != nil { // No event has reported a change since the directory was opened.
			return err
		}
	case d != occupant:
		r.out.Send(treesync.Message{Op: treesync.Rename, Path: path, Target: d.path()})
		d.moveTo(p)
	}
	if !d.scanned {
		r.scan(d, path, o)
	}
	return nil
}

// isOpaque reports whether a directory hides the image's directory of the same name, if there is one.
func (t *tree) isOpaque(fd int) bool {
	if t.Upper == "" {
		return false
	}
	var value [1]byte
	n, _ := unix.Fgetxattr(fd, "trusted.overlay.opaque", value[:])
	return n == 1 && value[0] == 'y'
}

func (r *round) visitFile(p place, path string, o *treesync.Opened, c change) error {
	u := r.kernel.useOf(o)
	isPlain := o.Links == 1 && !u.hasStaleName
	if isPlain && c&(created|modified) == 0 && p.dir.files[p.name] == nil && o.Changed < r.eventsUntil {
		r.out.Send(treesync.Message{Op: treesync.Attrs, Path: path, Attr: o.Attr})
		return nil
	}
	if isPlain && !u.isOpen && o.Size < largeFile {
		r.vacate(p)
		err := r.out.NonDir(path, o, treesync.Content{Steady: r.urgency == Background})
		if errors.Is(err, treesync.ErrChanged) {
			err = r.postpone(p, o)
		}
		return err
	}
	f, err := r.track(p, o.FD)
	if err != nil {
		return err
	}
	f.attributesMarked = false
	if f.changed = f.changed || f.sentIn != r.rounds && f.mayDiffer(o, p); !f.changed {
		r.link(f, p, path)
		r.out.Send(treesync.Message{Op: treesync.Attrs, Path: path, Attr: o.Attr})
		return nil
	}
	f.wasClosed = f.wasClosed || u.wasClosed
	overdue := f.isOverdue(r.urgency)
	if u.isOpen && !overdue {
		f.wait(p)
		return nil
	}
	if err = r.sendContent(f, p, path, o, !overdue); errors.Is(err, treesync.ErrChanged) {
		return r.postpone(p, o)
	}
	f.sentOpen, f.sentIn = u.isOpen, r.rounds
	return err
}

// postpone makes a file wait that was opened for writing while it was being read.
func (r *round) postpone(p place, o *treesync.Opened) error {
	f, err := r.track(p, o.FD)
	if err == nil {
		f.changed, f.wasClosed = true, true
		f.wait(p)
	}
	return err
}

// link gives the host's copy of a file another name, unless it has that name.
func (r *round) link(f *file, p place, path string) {
	if !f.isAt(p) {
		r.out.Send(treesync.Message{Op: treesync.Link, Path: path, Target: f.names[0].path()})
		f.attach(p)
	}
}

func (r *round) sendContent(f *file, p place, path string, o *treesync.Opened, steady bool) error {
	began, content := time.Now(), treesync.Content{Steady: steady}
	isLarge := o.Size >= largeFile
	if isLarge {
		var known bool
		content.Changes, known = r.kernel.takeChanges(o.FD)
		var total int64
		for _, part := range content.Changes {
			total += part.End - part.Start
		}
		content.Patch = known && f.patchable && total < o.Size/2
		// A write that came before the record was taken may have made the file longer.
		if err := descriptors.Describe(o); err != nil {
			return err
		}
	}
	first := p
	if content.Patch && !f.isAt(p) { // The new name must never have the old content.
		first = f.names[0]
		path = first.path()
		first.dir.mark(".", attributes)
	}
	f.patchable = false
	if err := r.out.NonDir(path, o, content); err != nil {
		return err
	}
	f.attach(p)
	for _, other := range f.names { // The host has made a new file.
		if other != first {
			r.out.Send(treesync.Message{Op: treesync.Link, Path: other.path(), Target: path})
			other.dir.mark(".", attributes)
		}
	}
	f.changed, f.patchable, f.wasClosed, f.since = false, isLarge, false, time.Time{}
	f.cost, f.sentSize, f.sentTime = time.Since(began), o.Size, o.Modified
	f.release()
	return nil
}
