package fileserver

import (
	"path"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/rootfs/share"
)

// mountRule is the prefix of the rule name for a covering mount.
const mountRule = "mount:"

// covers lists the paths in one share that its container mounts something else over.
type covers struct {
	all []share.Cover
	// hiding holds the covers that are not share.Harmless.
	hiding []share.Cover
	// names holds every component of the paths in hiding.
	names map[string]bool
	// now maps the files at those paths to rules, as of the last observeCovers. before remembers earlier files too.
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

// statBelow returns the attributes of a path in a share. It follows no symbolic link.
func (e *servedShare) statBelow(rest string) (*unix.Statx_t, error) {
	fd, st, err := openPath(e.top.fd, rest)
	if err == nil {
		closeFD(fd)
	}
	return st, err
}

// observeCovers records the covered inodes, so that they are recognized under any other name or spelling. It skips a container's
// root, because one inode in an image can be hundreds of programs, and a mount replaces only one of them.
func (e *servedShare) observeCovers() error {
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

// ruleFor returns the rule that hides a path or the file at that path. st is nil if the file is missing or unknown.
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

// leadsToMount reports whether a path is a mount point, or a directory on the way to a mount point.
func (c *covers) leadsToMount(rest string) bool {
	return slices.ContainsFunc(c.all, func(cover share.Cover) bool {
		_, inside := below(cover.Path, rest)
		return inside && cover.Kind != share.Linked
	})
}

// hides reports whether a path is at or below a mount point that hides it.
func (c *covers) hides(rest string) bool {
	return slices.ContainsFunc(c.hiding, func(cover share.Cover) bool {
		_, inside := below(rest, cover.Path)
		return cover.Kind == share.Hiding && (inside || cover.Path == ".")
	})
}

// ruleOfCoverBelow returns the rule of a cover whose path passes through rest. If the guest moved rest, the container's next
// start would mount over nothing, and the covered file would be visible at its new path.
func (e *servedShare) ruleOfCoverBelow(rest string, st *unix.Statx_t) string {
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

// isMountPoint reports whether n is the guest's node for a covered path.
func (n *node) isMountPoint() bool { return n != nil && n.fdReason == forMount }

// keepAsMountPoint ties n to its name until the guest forgets n, even if the host replaces the file. The guest's kernel would
// drop a mount whose name led to a different node.
func (fs *filesystem) keepAsMountPoint(n *node, fd int, rest string) {
	fs.closeDescriptor(n)
	fs.unindex(n)
	n.fd, n.fdReason, n.coveredPath = fd, forMount, rest
	fs.orphans++
}

// newMountPoint creates the node for a covered name.
func (fs *filesystem) newMountPoint(at entryRef, rest string) (*node, *unix.Statx_t, error) {
	if len(fs.byID) >= fs.limits.nodes || fs.orphans >= fs.limits.descriptors {
		return nil, nil, unix.ENFILE
	}
	fd, st, err := openPath(at.fd, at.name)
	if err != nil {
		return nil, nil, err
	}
	key := at.dir.key.share.keyOf(st)
	key.alias = fs.lastID + 1
	n := fs.newNode(key)
	fs.setEntry(at.dir, at.name, n)
	fs.keepAsMountPoint(n, fd, rest)
	return n, st, nil
}

// restoreEntry links a restored node to its name, unless the name is now hidden.
func (fs *filesystem) restoreEntry(at entryRef, st *unix.Statx_t, recreate func() *node) (*node, error) {
	var s visibility
	if fs.mayHide(at.dir, at.name) {
		var err error
		if s, err = fs.entryVisibility(at, st); err != nil || s.invisible() {
			return nil, err
		}
	}
	n := recreate()
	if n.isMountPoint() { // The node had this name too, before the mount existed.
		return nil, nil
	}
	fs.setEntry(at.dir, at.name, n)
	if s.rule != "" && s.share.covers.hides(s.rest) {
		fd, err := openAt(at.fd, at.name, unix.O_PATH, 0)
		if err != nil {
			return nil, err
		}
		fs.keepAsMountPoint(n, fd, s.rest)
	}
	return n, nil
}
