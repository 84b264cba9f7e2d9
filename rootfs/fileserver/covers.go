package fileserver

import (
	"path"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/rootfs/share"
)

// mountRule starts the name of the rule for a covering mount.
const mountRule = "mount:"

// covers are the places in one share that its container mounts other things over.
type covers struct {
	all []share.Cover
	// hiding are those that are not share.Harmless.
	hiding []share.Cover
	// names has each name in their paths.
	names map[string]bool
	// now is what is at their paths, as of the last call of observeCovers. before is all that has been.
	now    map[inode]string
	before everHidden
}

func newCovers(all []share.Cover) covers {
	c := covers{all: all, names: map[string]bool{}, now: map[inode]string{}, before: everHidden{}}
	for _, cover := range all {
		if cover.Kind == share.Harmless {
			continue
		}
		c.hiding = append(c.hiding, cover)
		for way := cover.Path; way != "."; way = path.Dir(way) {
			c.names[path.Base(way)] = true
		}
	}
	return c
}

// statBelow returns what is at a path in a share, and follows no link on the way.
func (e *exported) statBelow(rest string) (*unix.Statx_t, error) {
	fd, err := openAt(e.top.fd, rest, unix.O_PATH, 0)
	if err != nil {
		return nil, err
	}
	defer closeFD(fd)
	return statFD(fd)
}

// observeCovers notes which files are covered, so that they are known under any other name or spelling. A root is left
// out: in an image, one inode can be hundreds of programs, of which a mount replaces only one.
func (e *exported) observeCovers() error {
	if e.Root {
		return nil
	}
	clear(e.covers.now)
	for _, cover := range e.covers.hiding {
		st, err := e.statBelow(cover.Path)
		switch {
		case err != nil && !isGone(err):
			return err
		case err == nil && !isLink(st):
			e.covers.now[inodeOf(st)] = mountRule + cover.Target
			e.covers.before.add(st, mountRule+cover.Target)
		}
	}
	return nil
}

// ruleFor returns the rule that hides a path or the file at it. st is nil for a name that is missing or not looked at.
func (c *covers) ruleFor(rest string, st *unix.Statx_t) string {
	for _, cover := range c.hiding {
		if cover.Path == rest && (cover.Kind != share.Linked || !isLink(st)) {
			return mountRule + cover.Target
		}
	}
	if st == nil {
		return ""
	}
	if rule := c.now[inodeOf(st)]; rule != "" {
		return rule
	}
	return c.before.ruleFor(st)
}

// needs reports whether a path is a mount point, or a directory on the way to one.
func (c *covers) needs(rest string) bool {
	return slices.ContainsFunc(c.all, func(cover share.Cover) bool {
		_, inside := below(cover.Path, rest)
		return inside && cover.Kind != share.Linked
	})
}

// has reports whether a path is at or below a mount point that hides it.
func (c *covers) has(rest string) bool {
	return slices.ContainsFunc(c.hiding, func(cover share.Cover) bool {
		_, inside := below(rest, cover.Path)
		return cover.Kind == share.Hiding && (inside || cover.Path == ".")
	})
}

// wayRule returns the rule of a cover that a name leads to. Were that name moved, the container's next start would
// mount over nothing, and show the file at its new path.
func (e *exported) wayRule(rest string, st *unix.Statx_t) string {
	for _, cover := range e.covers.hiding {
		for way := cover.Path; way != "."; way = path.Dir(way) {
			if way == rest {
				return mountRule + cover.Target
			}
			// The filesystem may accept another spelling.
			if st != nil && !e.Root && fold(path.Base(way)) == fold(path.Base(rest)) {
				if found, err := e.statBelow(way); err == nil && inodeOf(found) == inodeOf(st) {
					return mountRule + cover.Target
				}
			}
		}
	}
	return ""
}

// isMountPoint reports whether n is the node that the guest has for a covered path.
func (n *node) isMountPoint() bool { return n != nil && n.hold == forMount }

// keepAsMountPoint ties n to a name for as long as the guest remembers it, whatever the host puts there. The guest's
// kernel would drop a mount whose name led to another node.
func (fs *filesystem) keepAsMountPoint(n *node, fd int, rest string) {
	fs.closeDescriptor(n)
	fs.retire(n)
	n.fd, n.hold, n.coveredPath = fd, forMount, rest
	fs.orphans++
}

// newMountPoint makes the node for a covered name.
func (fs *filesystem) newMountPoint(at end, rest string) (*node, *unix.Statx_t, error) {
	if len(fs.byID) >= fs.limits.nodes || fs.orphans >= fs.limits.descriptors {
		return nil, nil, unix.ENFILE
	}
	fd, err := openAt(at.fd, at.name, unix.O_PATH, 0)
	if err != nil {
		return nil, nil, err
	}
	st, err := statFD(fd)
	if err != nil {
		closeFD(fd)
		return nil, nil, err
	}
	key := at.dir.key.share.identify(st)
	key.alias = fs.lastID + 1
	n := fs.newNode(key)
	fs.setEntry(at.dir, at.name, n)
	fs.keepAsMountPoint(n, fd, rest)
	return n, st, nil
}

// restoreEntry gives a restored node its name, unless the name is hidden now.
func (fs *filesystem) restoreEntry(at end, st *unix.Statx_t, revive func() *node) (*node, error) {
	var s sight
	if fs.mayHide(at.dir, at.name) {
		var err error
		if s, err = fs.seeEntry(at, st); err != nil || s.invisible() {
			return nil, err
		}
	}
	n := revive()
	if n.isMountPoint() { // It had this name as well, before the mount was there.
		return nil, nil
	}
	fs.setEntry(at.dir, at.name, n)
	if s.rule != "" && s.share.covers.has(s.rest) {
		fd, err := openAt(at.fd, at.name, unix.O_PATH, 0)
		if err != nil {
			return nil, err
		}
		fs.keepAsMountPoint(n, fd, s.rest)
	}
	return n, nil
}
