package writeback

import (
	"cmp"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/treesync"
)

// compare makes the two copies of a tree equal, whatever has been lost. The guest lists its directories. The host decides which
// side is right about each difference, and either sends its file or asks for the guest's.
func (s *Set) compare(t *tree, flags treesync.Flags) error {
	if t.top != nil {
		s.drop(t.top)
	}
	s.readEvents(0) // The listing covers what has happened so far.
	var err error
	if t.top, err = s.newDir(t, t.upper); err != nil {
		return err
	}
	wants, err := s.exchange(t, flags, true, func(out *treesync.Sender) error { return s.list(t, out, "", t.top, t.Upper != "") })
	// The passes continue after a failure, because a repair would let the guest's copy win over what the host has yet to send.
	for len(wants) > 0 {
		var passErr error
		wants, passErr = s.exchange(t, flags, true, func(out *treesync.Sender) error { return s.sendWanted(t, out, wants) })
		if err == nil || isImportError(err) && !t.starting {
			err = passErr
		}
	}
	// Files were sent by their paths, so the host may lack those of a directory that the workload has moved meanwhile.
	s.readEvents(0)
	for d := range t.dirty {
		for name, c := range d.dirty {
			if moved := d.dirs[name]; c&created != 0 && moved != nil {
				s.forgetMoved(moved)
			}
		}
	}
	return err
}

// forgetMoved has the next round send all the entries of a directory.
func (s *Set) forgetMoved(d *dir) {
	for _, child := range d.dirs {
		s.forgetMoved(child)
	}
	d.scanned = false
}

// list sends the listing of a directory. If d is not nil, it also lists and remembers the directories of the upper directory below
// it. merged is true if the image may add to the directory.
func (s *Set) list(t *tree, out *treesync.Sender, path string, d *dir, merged bool) error {
	view, err := openPath(t.view, path)
	if treesync.IsGone(err) {
		return nil
	} else if err != nil {
		return fmt.Errorf("read /%s: %w", path, err)
	}
	defer view.Close()
	out.Send(treesync.Message{Op: treesync.List, Path: path, Attr: view.Attr})
	var subdirs []subdir
	if view.Is(unix.S_IFDIR) {
		subdirs, err = s.sendEntries(t, out, path, d, view.FD, merged)
	}
	end := treesync.Message{Op: treesync.EndList}
	if err != nil {
		end.Flags = treesync.Abort // The host must not take the missing names for removals.
	}
	out.Send(end)
	if err != nil && !treesync.IsGone(err) {
		return fmt.Errorf("read /%s: %w", path, err)
	}
	for _, sub := range subdirs {
		if err := s.list(t, out, treesync.Join(path, sub.name), sub.dir, sub.merged); err != nil {
			return err
		}
	}
	return nil
}

type subdir struct {
	*dir
	merged bool
}

func openPath(top int, path string) (*treesync.Opened, error) {
	parent, name := treesync.Split(path)
	fd, err := treesync.OpenDir(top, parent)
	if err != nil {
		return nil, err
	}
	defer treesync.Close(fd)
	return descriptors.Open(fd, cmp.Or(name, "."))
}

func (s *Set) sendEntries(t *tree, out *treesync.Sender, path string, d *dir, view int, merged bool) (subdirs []subdir, err error) {
	var names, fromImage []string
	upper, err := treesync.OpenDir(t.upper, path)
	if err == nil {
		defer treesync.Close(upper)
		names, err = treesync.Names(upper)
	} else if treesync.IsGone(err) && merged {
		err = nil
	}
	if err == nil && merged {
		fromImage, err = treesync.Names(view)
	}
	if err != nil {
		return nil, err
	}
	written := make(map[string]bool, len(names))
	for _, name := range names {
		if written[name] = true; len(path)+len(name) >= treesync.MaxPath {
			continue
		}
		o, err := descriptors.Open(upper, name)
		if treesync.IsGone(err) {
			continue
		} else if err != nil {
			return nil, err
		}
		entry := treesync.Message{Op: treesync.Entry, Path: name, Attr: o.Attr}
		switch {
		case o.IsDevice():
			entry.Flags = treesync.Removed
		case d == nil:
		case o.Is(unix.S_IFDIR):
			sub := subdir{merged: merged && !t.isOpaque(o.FD)}
			sub.dir, err = s.newDir(t, o.FD)
			sub.moveTo(place{d, name})
			subdirs = append(subdirs, sub)
		default:
			s.rememberLinked(place{d, name}, o)
		}
		if o.Close(); err != nil {
			return nil, err
		}
		out.Send(entry)
	}
	for _, name := range fromImage {
		if !written[name] {
			out.Send(treesync.Message{Op: treesync.Entry, Flags: treesync.Lower, Path: name})
		}
	}
	if d != nil {
		d.scanned = true
	}
	return subdirs, nil
}

func (s *Set) sendWanted(t *tree, out *treesync.Sender, wants []treesync.Message) (err error) {
	parents := map[string]bool{}
	for _, want := range wants {
		if want.Op == treesync.WantList {
			err = cmp.Or(err, s.list(t, out, want.Path, nil, true))
			continue
		}
		parent, _ := treesync.Split(want.Path)
		parents[parent] = true
		err = cmp.Or(err, out.Path(t.view, want.Path, true))
	}
	for parent := range parents {
		err = cmp.Or(err, out.DirAttrs(t.view, parent))
	}
	// The host's copy of such a file has lost the names that were not sent, so the next round sends it with all of them.
	for _, path := range out.PartlyLinked() {
		if o, err := openPath(t.upper, path); err == nil {
			key, _ := t.keyOf(o.FD)
			if f := s.files[key]; f != nil {
				f.note(modified)
			}
			o.Close()
		}
	}
	return err
}
