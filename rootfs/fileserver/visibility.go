package fileserver

import (
	"cmp"
	"path"
	"strings"

	"golang.org/x/sys/unix"
)

// visibility describes a path in a share, and whether a covering mount or the policy hides it.
type visibility struct {
	share *servedShare
	// hider is nil unless the policy can hide something in the share.
	hider *hider
	// rest is the path in the share. It is empty for a file that has left the share.
	rest  string
	inode inode
	// paths lists the container paths of the file, through this share and others. It is set only if hider is.
	paths []string
	// rule is the rule that hides the file, or "".
	rule string
	// ignoresCovers skips the share's covers, which hide nothing from other shares.
	ignoresCovers bool
	// hypothetical marks the path that a rename would lead to. Matches at such a path are not remembered.
	hypothetical bool
}

// invisible reports whether even a lookup must fail. The guest must be able to find mount sources and mount points.
func (v visibility) invisible() bool {
	return v.rule != "" && v.rest != "." && !v.share.covers.leadsToMount(v.rest)
}

// enter returns the visibility of a name in directory v. st is nil if the file is missing or unknown.
func (v visibility) enter(name string, st *unix.Statx_t) visibility {
	next := visibility{share: v.share, hider: v.hider, rule: v.rule, ignoresCovers: v.ignoresCovers, hypothetical: v.hypothetical}
	if v.rest != "" {
		next.rest = path.Join(v.rest, name)
	}
	if st != nil {
		next.inode = inodeOf(st)
	}
	if next.rule == "" && !v.ignoresCovers {
		next.rule = v.share.covers.ruleFor(next.rest, st)
	}
	if next.rule == "" && v.hider != nil {
		next.paths, next.rule = v.hider.enter(v, name, st)
	}
	return next
}

// descend returns the visibility of a path below v. last is the attributes of the file there, or nil.
func (v visibility) descend(rest string, last *unix.Statx_t) visibility {
	for more := rest != "."; more; {
		var name string
		name, rest, more = strings.Cut(rest, "/")
		var st *unix.Statx_t
		if !more && last != nil {
			st = last
		} else if v.hider != nil && v.rule == "" {
			st = statOrNil(v.share.top.fd, path.Join(v.rest, name))
		}
		v = v.enter(name, st)
	}
	return v
}

// topVisibility returns the current visibility of a share's top.
func (fs *filesystem) topVisibility(e *servedShare) (visibility, error) {
	v := visibility{share: e, rest: "."}
	if err := e.observeCovers(); err != nil {
		return v, err
	}
	if fs.hider != nil && fs.hider.mayApply(e) {
		if err := fs.hider.refresh(); err != nil {
			return v, err
		}
		around := fs.hider.ruleAroundShare(e)
		v = fs.hider.top(e)
		v.rule = cmp.Or(v.rule, around)
	}
	v.rule = cmp.Or(e.covers.ruleFor(".", nil), v.rule)
	return v, nil
}

// pathOf is like locate, but also works for a mount point that the host has replaced.
func (fs *filesystem) pathOf(n *node, fd int) (string, error) {
	if n.isMountPoint() {
		return n.coveredPath, nil
	}
	return fs.locate(n, fd)
}

// findPath returns a current path of n in its share, or else its last path, or else "".
func (fs *filesystem) findPath(n *node, fd int) (rest string, current bool) {
	if rest, err := fs.pathOf(n, fd); err == nil {
		return rest, true
	}
	// The name that the descriptor was opened by is gone, so try the node's other names.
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

// nodeVisibility returns the visibility and attributes of a node. It asks the host where the file is, because the guest may have
// obtained the node under a name that the file no longer has.
func (fs *filesystem) nodeVisibility(n *node, fd int) (visibility, *unix.Statx_t, error) {
	st, err := fs.stat(n, fd)
	if err != nil {
		return visibility{}, nil, err
	}
	v, err := fs.topVisibility(n.key.share)
	if err != nil {
		return v, nil, err
	}
	rest, current := fs.findPath(n, fd)
	switch {
	case rest != "":
		v = v.descend(rest, st)
	case n.isDir() && v.hider != nil: // Without a path, no pattern can be matched against the directory's entries.
		return v, nil, unix.ESTALE
	default:
		v.rest, v.paths = "", nil
		v = v.enter("", st)
	}
	if v.hider != nil && v.rule == "" && isRegular(st) && (st.Nlink > 1 || st.Nlink == 1 && !current) {
		v.rule = v.hider.ruleByOtherName(n, st)
	}
	return v, st, v.failure()
}

// failure returns an error if a file that affects the visibility could not be examined.
func (v visibility) failure() error {
	if v.hider == nil {
		return nil
	}
	return v.hider.failure
}

// entryVisibility returns the visibility of a name. st is the attributes of the file there, or nil.
func (fs *filesystem) entryVisibility(at entryRef, st *unix.Statx_t) (visibility, error) {
	dir, _, err := fs.nodeVisibility(at.dir, at.fd)
	if err != nil {
		return dir, err
	}
	return fs.childVisibility(dir, at.name, st), dir.failure()
}

// childVisibility is like dir.enter, but also checks the file's other hard links.
func (fs *filesystem) childVisibility(dir visibility, name string, st *unix.Statx_t) visibility {
	v := dir.enter(name, st)
	if v.hider != nil && v.rule == "" && isRegular(st) && st.Nlink > 1 {
		v.rule = v.hider.ruleByOtherName(fs.byKey[v.share.keyOf(st)], st)
	}
	return v
}

// maxEverHidden bounds the size of an everHidden, which is cleared when it is full.
const maxEverHidden = 16 << 10

// everHidden remembers the files that have been at a hidden path, so that they stay hidden if the host renames them, as an editor
// does to make a backup. The birth time distinguishes a file from a later file with the same inode number.
type everHidden map[inode]hiddenFile

type hiddenFile struct {
	birthTime int64
	rule      string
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
	if file := e[inodeOf(st)]; file.birthTime == nanos(st.Btime) {
		return file.rule
	}
	return ""
}
