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

// readOnlyRule is the prefix of the rule name for a read-only bind mount.
const readOnlyRule = "ro:"

// protect replaces the protected set. The caller holds the lock.
func (fs *filesystem) protect(entries []string) {
	fs.policy.close()
	fs.policy = nil
	if len(entries) == 0 {
		return
	}
	fs.policy = newGuard(fs, nil, entries)
	if fs.policy.git {
		fs.policy.findRepositories()
	}
	_ = fs.policy.refresh() // After a failure, each request retries the refresh and fails with it.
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
			if rule, _ := fs.policy.ruleForNode(n, fd); rule != "" {
				return true
			}
		}
	}
	return false
}

// mount adds a share to its container's view. If a read-only share overlaps a writable share, the overlap is guarded.
func (fs *filesystem) mount(e *servedShare) {
	e.realTarget = (&resolver{fs: fs, infos: map[scopedPath]pathInfo{}}).resolve(e.containerPath(e.Target), nil).path
	fs.exports = append(fs.exports, e)
	for _, other := range fs.exports {
		fs.guardOverlap(other, e)
		fs.guardOverlap(e, other)
	}
	e.covers = newCovers(e.Covers)
	_ = e.observeCovers() // After a failure, each request retries and fails with it.
	fs.sharesChanged()
}

func (fs *filesystem) sharesChanged() {
	if fs.policy != nil {
		fs.policy.stale = true
	}
	if fs.hider != nil {
		fs.hider.stale = true
	}
}

func (fs *filesystem) unmount(e *servedShare) {
	fs.exports = slices.DeleteFunc(fs.exports, func(other *servedShare) bool { return other == e })
	e.overlap.close()
	if fs.policy != nil {
		maps.DeleteFunc(fs.policy.repositories, func(dir scopedPath, _ bool) bool { return dir.via == e })
	}
	if fs.hider != nil {
		maps.DeleteFunc(fs.hider.links, func(link scopedPath, _ string) bool { return link.via == e })
	}
	fs.sharesChanged()
}

// containers lists the containers that have a share.
func (fs *filesystem) containers() (names []string) {
	for _, e := range fs.exports {
		if !e.Common {
			names = union(names, e.Container)
		}
	}
	return names
}

// guardOverlap protects inner's files in outer, if inner is a read-only mount of the same files inside writable outer.
func (fs *filesystem) guardOverlap(outer, inner *servedShare) {
	rest, ok := below(inner.realTarget, outer.realTarget)
	if !ok || outer.Container != inner.Container || outer.Common || inner.Common || outer.ReadOnly || !inner.ReadOnly {
		return
	}
	if st, err := outer.statBelow(rest); err != nil || inodeOf(st) != inner.top.inode() {
		return
	}
	if outer.overlap == nil {
		outer.overlap = newGuard(fs, outer, nil)
	}
	outer.overlap.entries, outer.overlap.stale = append(outer.overlap.entries, inner.realTarget), true
}

func (fs *filesystem) guarded(n *node) bool { return fs.policy != nil || n.key.share.overlap != nil }

// checkGuards calls ruleOf for each guard of a share. If a rule applies, it reports the request and refuses it.
func (fs *filesystem) checkGuards(operation string, at entryRef, ruleOf func(*guard) (rule string, err error)) error {
	from := at.dir.key.share
	for _, g := range []*guard{fs.policy, from.overlap} {
		if g == nil {
			continue
		}
		if err := g.refresh(); err != nil {
			return err
		}
		rule, err := ruleOf(g)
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

// report sends a denial to the audit log.
func (fs *filesystem) report(at entryRef, d share.Denial) {
	rest, _ := fs.pathOf(at.dir, at.fd) // If this fails, the denial names the share.
	d.Path = path.Join(at.dir.key.share.Target, rest, at.name[:min(len(at.name), unix.NAME_MAX)])
	select {
	case fs.denials <- d:
	default:
	}
}

// checkChange refuses a change to the data or attributes of a protected or hidden file.
func (fs *filesystem) checkChange(operation string, n *node, fd int) error {
	if n.fdReason == asOrphan && n.key.share.ReadOnly { // A restore recreates such a file on a writable mount.
		return unix.EROFS
	}
	if err := fs.checkVisible(operation, n, fd); err != nil {
		return err
	}
	return fs.checkGuards(operation, entryRef{n, fd, ""}, func(g *guard) (string, error) { return g.ruleForNode(n, fd) })
}

// nameChange is a change to one name in a directory.
type nameChange struct {
	operation, name string
	removes         bool   // the file at the name is removed or moved away
	newKind         uint16 // the type of the file that arrives, or 0
	// fromOutsideGit marks a directory that is moved from outside any git directory.
	fromOutsideGit bool
}

func creation(name string, mode uint32) nameChange {
	c := nameChange{operation: "create", name: name, newKind: uint16(mode & unix.S_IFMT)}
	switch c.newKind {
	case unix.S_IFDIR:
		c.operation = "mkdir"
	case unix.S_IFLNK:
		c.operation = "symlink"
	}
	return c
}

// checkNameChange refuses a change to a name that is protected or hidden, or that leads to such a name.
func (fs *filesystem) checkNameChange(dir *node, dirFD int, c nameChange) error {
	if err := fs.checkHiddenName(entryRef{dir, dirFD, c.name}, c); err != nil {
		return err
	}
	return fs.checkGuards(c.operation, entryRef{dir, dirFD, c.name}, func(g *guard) (string, error) { return g.ruleForName(dir, dirFD, c) })
}

// entryRef is what a request acts on: a name in a directory or, if name is empty, the node itself.
type entryRef struct {
	dir  *node
	fd   int
	name string
}

func (fs *filesystem) checkRename(from, to entryRef, exchange bool) error {
	if !fs.guarded(from.dir) && !fs.mayHide(from.dir, from.name) && !fs.mayHide(to.dir, to.name) {
		return nil
	}
	if err := fs.checkMove(from, to); err != nil || !exchange {
		return err
	}
	return fs.checkMove(to, from)
}

func (fs *filesystem) checkMove(from, to entryRef) error {
	st, err := statAt(from.fd, from.name)
	if err != nil {
		return err
	}
	if err := fs.checkNameChange(from.dir, from.fd, nameChange{operation: "rename", name: from.name, removes: true}); err != nil {
		return err
	}
	c := nameChange{operation: "rename", name: to.name, newKind: st.Mode & unix.S_IFMT}
	if c.newKind == unix.S_IFDIR && fs.policy != nil && fs.policy.git {
		source, err := fs.policy.protectionOf(from.dir, from.fd)
		if err != nil {
			return err
		}
		c.fromOutsideGit = !source.inGit
	}
	if err := fs.checkNameChange(to.dir, to.fd, c); err != nil || c.newKind != unix.S_IFDIR {
		return err
	}
	return fs.checkHiddenBelow(from, to)
}

// locate returns the current path of n in its share. It asks the host's kernel, because the guest controls which names a node
// records.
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

// dirProtection is the protection that a directory gets from its location.
type dirProtection struct {
	rest  string // the directory's path in its share
	rule  string
	inGit bool
	dir   inode
}

func (g *guard) protectionOf(dir *node, fd int) (dirProtection, error) {
	rest, err := g.fs.locate(dir, fd)
	if err != nil {
		return dirProtection{}, err
	}
	return g.descend(dir.key.share, rest)
}

// descend visits each directory from the top of a share down to rest, and stops at a sealed directory.
func (g *guard) descend(e *servedShare, rest string) (dirProtection, error) {
	var s dirProtection
	for name := range strings.SplitSeq(strings.TrimSuffix("./"+rest, "/."), "/") {
		s.rest = path.Join(s.rest, name)
		st, err := statAt(e.top.fd, s.rest)
		if err != nil {
			return s, err
		}
		g.discover(e, s.rest)
		s.dir = inodeOf(st)
		_, workTree := g.pins[inodeName{s.dir, ".git"}] // A bare repository may contain its work trees.
		s.inGit = s.inGit && !workTree || g.gitDirs[s.dir]
		s.rule = g.sealed[s.dir]
		if s.rule != "" {
			return s, nil
		}
	}
	s.rule = g.ruleAroundShare(e)
	return s, nil
}

// ruleForNode returns the rule that protects n, or "".
func (g *guard) ruleForNode(n *node, fd int) (string, error) {
	st, err := g.fs.stat(n, fd)
	if err != nil || st.Nlink == 0 {
		return "", err
	}
	if n.isDir() {
		s, err := g.protectionOf(n, fd)
		return s.rule, err
	}
	rest, err := g.fs.locate(n, fd)
	named := err == nil && rest != "."
	if named {
		s, err := g.descend(n.key.share, path.Dir(rest))
		if err != nil || s.rule != "" {
			return s.rule, err
		}
		if p := g.pins[inodeName{s.dir, path.Base(rest)}]; p.last {
			return p.rule, nil
		}
		if g.frozenDirs[s.dir] {
			return share.Git, nil
		}
		if rule, err := g.ruleForDraft(n.key.share, inodeName{s.dir, path.Base(rest)}, n, st); rule != "" || err != nil {
			return rule, err
		}
	}
	if rule := g.sealed[inodeOf(st)]; rule != "" || named && st.Nlink == 1 {
		return rule, nil
	}
	return g.ruleByHardLink(n, st), nil
}

// ruleForName returns the rule that forbids a name change, or "".
func (g *guard) ruleForName(dir *node, dirFD int, c nameChange) (string, error) {
	s, err := g.protectionOf(dir, dirFD)
	if err != nil || s.rule != "" {
		return s.rule, err
	}
	// statAt finds the existing file under any spelling that the filesystem accepts.
	if st, err := statAt(dirFD, c.name); err == nil {
		if isDirectory(st) {
			g.discover(dir.key.share, path.Join(s.rest, c.name))
		}
		if rule := g.pinned[inodeOf(st)]; rule != "" {
			return rule, nil
		}
		from := dir.key.share
		if rule, err := g.ruleForDraft(from, inodeName{s.dir, c.name}, g.fs.byKey[from.keyOf(st)], st); rule != "" || err != nil {
			return rule, err
		}
	}
	if g.git && g.gitForbids(dir, dirFD, s, c) {
		return share.Git, nil
	}
	if p, ok := g.pins[inodeName{s.dir, c.name}]; ok {
		return p.rule, nil
	}
	p, ok := g.absent[inodeName{s.dir, fold(c.name)}]
	if ok && !p.last && c.operation == "mkdir" { // An empty directory cannot contain the protected file.
		g.stale = true
		return "", nil
	}
	return p.rule, nil
}
