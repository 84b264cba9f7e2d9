package fileserver

import (
	"maps"
	"path"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/rootfs/share"
)

// readOnlyRule starts the name of the rule for a read-only bind.
const readOnlyRule = "ro:"

// protect replaces the protected set. The caller holds the lock.
func (fs *filesystem) protect(entries []string) {
	fs.policy.close()
	if fs.policy = nil; len(entries) == 0 {
		return
	}
	fs.policy = newGuard(fs, nil, entries)
	if fs.policy.git {
		fs.policy.findRepositories()
	}
	_ = fs.policy.refresh() // Each request tries again, and fails if that does.
	for fs.writingProtected() {
		fs.unlock()
		time.Sleep(time.Millisecond)
		fs.mu.Lock()
	}
}

// writingProtected reports whether a write that would now be refused is still under way.
func (fs *filesystem) writingProtected() bool {
	for _, n := range fs.byID {
		if n.writing == 0 {
			continue
		}
		if fd, err := fs.descriptor(n); err == nil && fs.policy.refresh() == nil {
			if rule, _ := fs.policy.forNode(n, fd); rule != "" {
				return true
			}
		}
	}
	return false
}

// mount adds a share to the container's view, and guards what a writable share has below a read-only one.
func (fs *filesystem) mount(e *exported) {
	e.realTarget = (&walker{fs: fs, steps: map[spot]step{}}).resolve(e.spot(e.Target), nil).path
	fs.exports = append(fs.exports, e)
	for _, other := range fs.exports {
		fs.nest(other, e)
		fs.nest(e, other)
	}
	e.covers = newCovers(e.Covers)
	_ = e.observeCovers() // Each request tries again, and fails if that does.
	fs.sharesChanged()
}

func (fs *filesystem) sharesChanged() {
	if fs.policy != nil {
		fs.policy.stale = true
	}
	if fs.hiding != nil {
		fs.hiding.stale = true
	}
}

func (fs *filesystem) unmount(e *exported) {
	fs.exports = slices.DeleteFunc(fs.exports, func(other *exported) bool { return other == e })
	e.nested.close()
	if fs.policy != nil {
		maps.DeleteFunc(fs.policy.repositories, func(dir spot, _ bool) bool { return dir.via == e })
	}
	if fs.hiding != nil {
		maps.DeleteFunc(fs.hiding.links, func(link spot, _ string) bool { return link.via == e })
	}
	fs.sharesChanged()
}

// containers lists those that have a share.
func (fs *filesystem) containers() (names []string) {
	for _, e := range fs.exports {
		if !e.Common && !slices.Contains(names, e.Container) {
			names = append(names, e.Container)
		}
	}
	return names
}

func (fs *filesystem) nest(outer, inner *exported) {
	rest, ok := below(inner.realTarget, outer.realTarget)
	if !ok || outer.Container != inner.Container || outer.Common || inner.Common || outer.ReadOnly || !inner.ReadOnly {
		return
	}
	fd, err := openAt(outer.top.fd, rest, unix.O_PATH, 0)
	if err != nil {
		return
	}
	defer closeFD(fd)
	if st, err := statFD(fd); err != nil || inodeOf(st) != inner.top.inode() {
		return
	}
	if outer.nested == nil {
		outer.nested = newGuard(fs, outer, nil)
	}
	outer.nested.entries, outer.nested.stale = append(outer.nested.entries, inner.realTarget), true
}

func (fs *filesystem) guarded(n *node) bool { return fs.policy != nil || n.key.share.nested != nil }

// ask puts a question to the guards of a share, and reports and refuses the request if one of them names a rule.
func (fs *filesystem) ask(operation string, at end, question func(*guard) (rule string, err error)) error {
	from := at.dir.key.share
	for _, g := range []*guard{fs.policy, from.nested} {
		if g == nil {
			continue
		}
		if err := g.refresh(); err != nil {
			return err
		}
		rule, err := question(g)
		if err != nil {
			return err
		}
		if rule != "" {
			fs.report(at, share.Denial{Operation: operation, Rule: rule})
			return unix.EPERM
		}
		if g.failure != nil {
			return g.failure
		}
	}
	return nil
}

// report passes a refusal on to the audit log.
func (fs *filesystem) report(at end, d share.Denial) {
	rest, _ := fs.pathOf(at.dir, at.fd) // Without it, the share is named.
	d.Path = path.Join(at.dir.key.share.Target, rest, at.name[:min(len(at.name), unix.NAME_MAX)])
	select {
	case fs.denials <- d:
	default:
	}
}

// mayChange refuses a change to the data or attributes of a protected or hidden file.
func (fs *filesystem) mayChange(operation string, n *node, fd int) error {
	if n.hold == asOrphan && n.key.share.ReadOnly { // A restore puts such a file on a writable mount.
		return unix.EROFS
	}
	if err := fs.mayUse(operation, n, fd); err != nil {
		return err
	}
	if !fs.guarded(n) {
		return nil
	}
	return fs.ask(operation, end{n, fd, ""}, func(g *guard) (string, error) { return g.forNode(n, fd) })
}

// naming is a change to one name in a directory.
type naming struct {
	operation, name string
	leaves          bool   // what is there goes away
	arrives         uint16 // the kind of file that comes, or 0
	// foreign marks a directory that comes from outside any git directory.
	foreign bool
}

func creation(name string, mode uint32) naming {
	c := naming{operation: "create", name: name, arrives: uint16(mode & unix.S_IFMT)}
	switch c.arrives {
	case unix.S_IFDIR:
		c.operation = "mkdir"
	case unix.S_IFLNK:
		c.operation = "symlink"
	}
	return c
}

// mayName refuses a change to a name that is protected or hidden, or leads to one that is.
func (fs *filesystem) mayName(dir *node, dirFD int, c naming) error {
	if err := fs.spareHidden(end{dir, dirFD, c.name}, c); err != nil {
		return err
	}
	if !fs.guarded(dir) {
		return nil
	}
	return fs.ask(c.operation, end{dir, dirFD, c.name}, func(g *guard) (string, error) { return g.forName(dir, dirFD, c) })
}

// end is where a request acts: a name in a directory, or without a name the node itself.
type end struct {
	dir  *node
	fd   int
	name string
}

func (fs *filesystem) mayRename(from, to end, exchange bool) error {
	if !fs.guarded(from.dir) && !fs.mayHide(from.dir, from.name) && !fs.mayHide(to.dir, to.name) {
		return nil
	}
	if err := fs.mayMove(from, to); err != nil || !exchange {
		return err
	}
	return fs.mayMove(to, from)
}

func (fs *filesystem) mayMove(from, to end) error {
	st, err := statAt(from.fd, from.name)
	if err != nil {
		return err
	}
	if err := fs.mayName(from.dir, from.fd, naming{operation: "rename", name: from.name, leaves: true}); err != nil {
		return err
	}
	c := naming{operation: "rename", name: to.name, arrives: st.Mode & unix.S_IFMT}
	if c.arrives == unix.S_IFDIR && fs.policy != nil && fs.policy.git {
		source, err := fs.policy.examine(from.dir, from.fd)
		if err != nil {
			return err
		}
		c.foreign = !source.inGit
	}
	if err := fs.mayName(to.dir, to.fd, c); err != nil || c.arrives != unix.S_IFDIR {
		return err
	}
	return fs.spareHiddenBelow(from, to)
}

// locate returns the path that n has at this moment below the top of its share. It asks the host's kernel, because
// the guest decides which names a node keeps.
func (fs *filesystem) locate(n *node, fd int) (string, error) {
	top := n.key.share.top
	if n == top {
		return ".", nil
	}
	base, err := readlink(unix.AT_FDCWD, fs.path(top.fd))
	if err != nil {
		return "", err
	}
	whole, err := readlink(unix.AT_FDCWD, fs.path(fd))
	if err != nil {
		return "", err
	}
	if rest, ok := below(whole, base); ok {
		if st, err := statAt(top.fd, rest); err == nil && n.is(st) {
			return rest, nil
		}
	}
	return "", unix.ESTALE
}

// standing is what follows for a directory from where it lies.
type standing struct {
	rest  string // its path in its share
	rule  string
	inGit bool
	dir   inode
}

func (g *guard) examine(dir *node, fd int) (standing, error) {
	rest, err := g.fs.locate(dir, fd)
	if err != nil {
		return standing{}, err
	}
	return g.descend(dir.key.share, rest)
}

// descend visits each directory from the top of a share down to rest.
func (g *guard) descend(e *exported, rest string) (standing, error) {
	var s standing
	for name := range strings.SplitSeq(strings.TrimSuffix("./"+rest, "/."), "/") {
		s.rest = path.Join(s.rest, name)
		st, err := statAt(e.top.fd, s.rest)
		if err != nil {
			return s, err
		}
		g.discover(e, s.rest)
		s.dir = inodeOf(st)
		_, workTree := g.pins[place{s.dir, ".git"}] // A bare repository may have its work trees inside it.
		s.inGit = s.inGit && !workTree || g.gitDirs[s.dir]
		if s.rule = g.sealed[s.dir]; s.rule != "" {
			return s, nil
		}
	}
	s.rule = g.aroundShare(e)
	return s, nil
}

// forNode returns the rule that protects n, if any does.
func (g *guard) forNode(n *node, fd int) (string, error) {
	st, err := g.fs.stat(n, fd)
	if err != nil || st.Nlink == 0 {
		return "", err
	}
	if n.isDir() {
		s, err := g.examine(n, fd)
		return s.rule, err
	}
	rest, err := g.fs.locate(n, fd)
	named := err == nil && rest != "."
	if named {
		s, err := g.descend(n.key.share, path.Dir(rest))
		if err != nil || s.rule != "" {
			return s.rule, err
		}
		if p := g.pins[place{s.dir, path.Base(rest)}]; p.last {
			return p.rule, nil
		}
		if g.closed[s.dir] {
			return share.Git, nil
		}
		if rule, err := g.forDraft(n.key.share, place{s.dir, path.Base(rest)}, n, st); rule != "" || err != nil {
			return rule, err
		}
	}
	if rule := g.sealed[inodeOf(st)]; rule != "" || named && st.Nlink == 1 {
		return rule, nil
	}
	return g.byOtherName(n, st), nil
}

// forName returns the rule that forbids a change to a name, if any does.
func (g *guard) forName(dir *node, dirFD int, c naming) (string, error) {
	s, err := g.examine(dir, dirFD)
	if err != nil || s.rule != "" {
		return s.rule, err
	}
	// This finds what is there by any spelling that the filesystem accepts.
	if st, err := statAt(dirFD, c.name); err == nil {
		if st.Mode&unix.S_IFMT == unix.S_IFDIR {
			g.discover(dir.key.share, path.Join(s.rest, c.name))
		}
		if rule := g.held[inodeOf(st)]; rule != "" {
			return rule, nil
		}
		from := dir.key.share
		if rule, err := g.forDraft(from, place{s.dir, c.name}, g.fs.byKey[from.identify(st)], st); rule != "" || err != nil {
			return rule, err
		}
	}
	if g.git && g.gitForbids(dir, dirFD, s, c) {
		return share.Git, nil
	}
	if p, ok := g.pins[place{s.dir, c.name}]; ok {
		return p.rule, nil
	}
	p, ok := g.absent[place{s.dir, fold(c.name)}]
	if ok && !p.last && c.operation == "mkdir" { // An empty directory brings nothing with it.
		g.stale = true
		return "", nil
	}
	return p.rule, nil
}
