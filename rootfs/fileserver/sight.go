package fileserver

import (
	"cmp"
	"path"
	"strings"

	"golang.org/x/sys/unix"
)

// sight is a place in a share, and whether a covering mount or the policy hides it.
type sight struct {
	share *exported
	// hiding is nil unless the policy can hide something in the share.
	hiding *hiding
	// rest is the path in the share. It is empty for a file that has left the share.
	rest  string
	inode inode
	// paths are those that containers have for the place, through this share and others. Only hiding needs them.
	paths []string
	// rule hides the place, unless it is empty.
	rule string
	// uncovered leaves the share's covers out, since those hide nothing from other shares.
	uncovered bool
	// imagined marks the place that a rename would lead to. Nothing is remembered of it.
	imagined bool
}

// invisible reports whether the guest may not even find the place. It has to find what it mounts, and what it mounts on.
func (s sight) invisible() bool {
	return s.rule != "" && s.rest != "." && !s.share.covers.needs(s.rest)
}

// enter returns the sight of a name in s. st is nil if the name is missing or has not been looked at.
func (s sight) enter(name string, st *unix.Statx_t) sight {
	next := sight{share: s.share, hiding: s.hiding, rule: s.rule, uncovered: s.uncovered, imagined: s.imagined}
	if s.rest != "" {
		next.rest = path.Join(s.rest, name)
	}
	if st != nil {
		next.inode = inodeOf(st)
	}
	if next.rule == "" && !s.uncovered {
		next.rule = s.share.covers.ruleFor(next.rest, st)
	}
	if next.rule == "" && s.hiding != nil {
		next.paths, next.rule = s.hiding.enter(s, name, st)
	}
	return next
}

// descend returns the sight of a path in s. last is the state of the file there, if the caller has it.
func (s sight) descend(rest string, last *unix.Statx_t) sight {
	for more := rest != "."; more; {
		var name string
		name, rest, more = strings.Cut(rest, "/")
		var st *unix.Statx_t
		if !more && last != nil {
			st = last
		} else if s.hiding != nil && s.rule == "" {
			st = statOrNil(s.share.top.fd, path.Join(s.rest, name))
		}
		s = s.enter(name, st)
	}
	return s
}

func statOrNil(dirFD int, name string) *unix.Statx_t {
	st, err := statAt(dirFD, name)
	if err != nil {
		return nil
	}
	return st
}

func isLink(st *unix.Statx_t) bool    { return st != nil && st.Mode&unix.S_IFMT == unix.S_IFLNK }
func isRegular(st *unix.Statx_t) bool { return st != nil && st.Mode&unix.S_IFMT == unix.S_IFREG }
func isFolder(st *unix.Statx_t) bool  { return st != nil && st.Mode&unix.S_IFMT == unix.S_IFDIR }

// seeTop returns the sight of the top of a share, as the host is now.
func (fs *filesystem) seeTop(e *exported) (sight, error) {
	s := sight{share: e, rest: "."}
	if err := e.observeCovers(); err != nil {
		return s, err
	}
	if fs.hiding != nil && fs.hiding.mayApply(e) {
		if err := fs.hiding.refresh(); err != nil {
			return s, err
		}
		around := fs.hiding.aroundShare(e)
		s = fs.hiding.top(e)
		s.rule = cmp.Or(s.rule, around)
	}
	s.rule = cmp.Or(e.covers.ruleFor(".", nil), s.rule)
	return s, nil
}

// pathOf is locate, also for a mount point that the host has replaced.
func (fs *filesystem) pathOf(n *node, fd int) (string, error) {
	if n.isMountPoint() {
		return n.coveredPath, nil
	}
	return fs.locate(n, fd)
}

// findPath returns a path in its share that n has, or else the last that it had, or else nothing.
func (fs *filesystem) findPath(n *node, fd int) (rest string, current bool) {
	if rest, err := fs.pathOf(n, fd); err == nil {
		return rest, true
	}
	// The descriptor is from a name that has gone.
	for _, l := range n.links {
		dirFD, err := fs.descriptor(l.dir)
		if st := statOrNil(dirFD, l.name); err != nil || st == nil || !n.is(st) {
			continue
		}
		if dir, err := fs.pathOf(l.dir, dirFD); err == nil {
			return path.Join(dir, l.name), true
		}
	}
	if rest, ok := below(fs.lastPath(n, fd), n.key.share.Target); ok && rest != "." {
		return rest, false
	}
	return "", false
}

// see returns the sight of a node, and the node's state. It asks the host where the file is, since the guest may have got
// the node under a name that the file no longer has.
func (fs *filesystem) see(n *node, fd int) (sight, *unix.Statx_t, error) {
	st, err := fs.stat(n, fd)
	if err != nil {
		return sight{}, nil, err
	}
	s, err := fs.seeTop(n.key.share)
	if err != nil {
		return s, nil, err
	}
	rest, current := fs.findPath(n, fd)
	switch {
	case rest != "":
		s = s.descend(rest, st)
	case n.isDir() && s.hiding != nil: // Nothing can be said of what is in it.
		return s, nil, unix.ESTALE
	default:
		s.rest, s.paths = "", nil
		s = s.enter("", st)
	}
	if s.hiding != nil && s.rule == "" && isRegular(st) && (st.Nlink > 1 || st.Nlink == 1 && !current) {
		s.rule = s.hiding.byHardLink(n, st)
	}
	return s, st, s.failure()
}

// failure is set if something that bears on the sight could not be looked at.
func (s sight) failure() error {
	if s.hiding == nil {
		return nil
	}
	return s.hiding.failure
}

// seeEntry returns the sight of a name. st is what the caller has found there, or nil.
func (fs *filesystem) seeEntry(at end, st *unix.Statx_t) (sight, error) {
	dir, _, err := fs.see(at.dir, at.fd)
	if err != nil {
		return dir, err
	}
	return fs.seeIn(dir, at.name, st), dir.failure()
}

// seeIn is enter, and also looks at a file's other names.
func (fs *filesystem) seeIn(dir sight, name string, st *unix.Statx_t) sight {
	s := dir.enter(name, st)
	if s.hiding != nil && s.rule == "" && isRegular(st) && st.Nlink > 1 {
		s.rule = s.hiding.byHardLink(fs.byKey[s.share.identify(st)], st)
	}
	return s
}

// maxEverHidden bounds an everHidden. One that is full starts again.
const maxEverHidden = 16 << 10

// everHidden remembers the files that have been at a hidden path, so that they stay hidden if the host renames them, as
// an editor does to make its backup. Only a birth time tells a file from a later one with the same number.
type everHidden map[inode]hiddenFile

type hiddenFile struct {
	born int64
	rule string
}

func (e everHidden) add(st *unix.Statx_t, rule string) {
	if len(e) >= maxEverHidden {
		clear(e)
	}
	if st.Mask&unix.STATX_BTIME != 0 {
		e[inodeOf(st)] = hiddenFile{nanos(st.Btime), rule}
	}
}

func (e everHidden) ruleFor(st *unix.Statx_t) string {
	if file := e[inodeOf(st)]; file.born == nanos(st.Btime) {
		return file.rule
	}
	return ""
}
