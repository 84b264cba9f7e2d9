package writeback

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/treesync"
)

// dir is a directory of the upper directory, at the place where the host has it.
type dir struct {
	tree   *tree
	key    string
	parent *dir
	name   string
	dirs   map[string]*dir
	files  map[string]*file
	// dirty holds the changed names. The directory's own attributes are ".".
	dirty map[string]change
	// scanned is false while the directory may have entries that the host lacks, and that no event will report.
	scanned bool
	dropped bool
}

// place is a name in a directory.
type place struct {
	dir  *dir
	name string
}

func (p place) path() string { return treesync.Join(p.dir.path(), p.name) }

// file is a file that is large, has several names, is open for writing, or is reported under a name that it has lost.
type file struct {
	tree *tree
	key  string
	// names are the places at which the host has the file.
	names []place
	// changed is true if the host's content is out of date. patchable is true if the kernel's record of changes starts from it.
	changed, patchable bool
	// attributesMarked is true from noteAttributes until a round looks at the file.
	attributesMarked bool
	// waiting are the places that are not sent until the file has been closed, or until due. since is when the wait began, and
	// wasClosed is true if one of the file's writers has closed it meanwhile.
	waiting   []place
	since     time.Time
	wasClosed bool
	// The fields below describe the last time that the content was sent.
	cost     time.Duration
	sentSize int64
	sentTime unix.Timespec
	sentOpen bool
	sentIn   uint64 // the round
}

// mayDiffer reports whether the file may have been written to since it was sent, in a way whose event is still to be read.
func (f *file) mayDiffer(o *treesync.Opened, p place) bool {
	return o.Size != f.sentSize || o.Modified != f.sentTime || f.sentOpen && !f.isAt(p)
}

// due is later for a file that is closed and opened again, since it may be caught between two complete versions.
func (f *file) due() time.Time {
	if f.wasClosed {
		return f.since.Add(3 * backOff(f.cost))
	}
	return f.since.Add(backOff(f.cost))
}

func (f *file) isOverdue(urgency Urgency) bool {
	return urgency == All || urgency == Closed && f.wasClosed || !f.since.IsZero() && !time.Now().Before(f.due())
}

// note takes an event for the file under any name, and returns what is left to note for that name.
func (f *file) note(c change) change {
	if len(f.waiting) > 0 {
		if c&closed != 0 {
			f.wasClosed = true
			f.release()
		}
		return c &^ modified
	}
	if c&modified != 0 && !f.changed {
		f.changed = true
		for _, p := range f.names {
			p.dir.mark(p.name, modified)
		}
	}
	f.wasClosed = f.wasClosed || f.changed && c&closed != 0
	return c
}

// noteAttributes marks every name, because the one in the event may be stale, or may be gone by the next round.
func (f *file) noteAttributes() {
	if !f.attributesMarked {
		for _, p := range f.names {
			p.dir.mark(p.name, attributes)
		}
	}
	f.attributesMarked = true
}

func (f *file) wait(p place) {
	if f.since.IsZero() {
		f.since = time.Now()
	}
	if !slices.Contains(f.waiting, p) {
		f.waiting = append(f.waiting, p)
	}
	f.tree.waiting[f] = struct{}{}
	if p.dir.files == nil {
		p.dir.files = map[string]*file{}
	}
	p.dir.files[p.name] = f
}

// release hands the waiting places to the next round.
func (f *file) release() {
	for _, p := range f.waiting {
		p.dir.mark(p.name, modified)
	}
	f.waiting = nil
	delete(f.tree.waiting, f)
}

func (t *tree) releaseWaiting(urgency Urgency) {
	for f := range t.waiting {
		if f.isOverdue(urgency) {
			f.release()
		}
	}
}

func (d *dir) mark(name string, c change) {
	if d.dirty == nil {
		d.dirty = map[string]change{}
	}
	d.dirty[name] |= c
	d.tree.dirty[d] = struct{}{}
}

func (d *dir) path() string {
	var names []string
	for ; d.parent != nil; d = d.parent {
		names = append(names, d.name)
	}
	slices.Reverse(names)
	return strings.Join(names, "/")
}

// contains reports whether other is d or is inside d. d may be nil.
func (d *dir) contains(other *dir) bool {
	for other != nil && other != d {
		other = other.parent
	}
	return other != nil
}

func (d *dir) moveTo(p place) {
	if d.parent != nil {
		delete(d.parent.dirs, d.name)
	}
	if p.dir.dirs == nil {
		p.dir.dirs = map[string]*dir{}
	}
	d.parent, d.name, p.dir.dirs[p.name] = p.dir, p.name, d
}

// newDir remembers an open directory, which has no place yet. It returns a directory even if it fails.
func (s *Set) newDir(t *tree, fd int) (d *dir, err error) {
	d = &dir{tree: t}
	if !t.WriteBack {
		return d, nil
	}
	if d.key, err = t.keyOf(fd); err != nil {
		return d, err
	}
	markSeen(fd)
	if moved := s.dirs[d.key]; moved != nil {
		s.drop(moved)
	}
	s.dirs[d.key] = d
	return d, nil
}

// drop forgets a directory and all that is in it.
func (s *Set) drop(d *dir) {
	for _, child := range d.dirs {
		s.drop(child)
	}
	for name := range d.files {
		s.vacate(place{d, name})
	}
	if d.parent != nil && d.parent.dirs[d.name] == d {
		delete(d.parent.dirs, d.name)
	}
	d.dropped = true
	if s.dirs[d.key] == d {
		delete(s.dirs, d.key)
	}
	delete(d.tree.dirty, d)
}

// vacate forgets whatever is at a place.
func (s *Set) vacate(p place) {
	if d := p.dir.dirs[p.name]; d != nil {
		s.drop(d)
	}
	f := p.dir.files[p.name]
	if f == nil {
		return
	}
	delete(p.dir.files, p.name)
	isHere := func(other place) bool { return other == p }
	f.names, f.waiting = slices.DeleteFunc(f.names, isHere), slices.DeleteFunc(f.waiting, isHere)
	if len(f.names) == 0 {
		f.changed, f.patchable = true, false
	}
	if len(f.waiting) == 0 {
		delete(f.tree.waiting, f)
	}
	if len(f.names)+len(f.waiting) == 0 && s.files[f.key] == f {
		delete(s.files, f.key)
	}
}

// track returns what is remembered of an open file at a place, and forgets any other file there.
func (s *Set) track(p place, fd int) (*file, error) {
	key, err := p.dir.tree.keyOf(fd)
	if err != nil {
		return nil, err
	}
	if there := p.dir.files[p.name]; there == nil || there.key != key {
		s.vacate(p)
	}
	f := cmp.Or(s.files[key], p.dir.files[p.name])
	if f == nil {
		f = &file{tree: p.dir.tree, key: key, changed: true}
	}
	s.files[key] = f
	return f, nil
}

// attach notes that the host has the file at a place.
func (f *file) attach(p place) {
	if f.isAt(p) {
		return
	}
	if p.dir.files == nil {
		p.dir.files = map[string]*file{}
	}
	f.names, p.dir.files[p.name] = append(f.names, p), f
}

func (f *file) isAt(p place) bool { return p.dir.files[p.name] == f && slices.Contains(f.names, p) }
