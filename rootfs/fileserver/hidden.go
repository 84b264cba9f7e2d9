package fileserver

import (
	"slices"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/rootfs/share"
)

// These are the checks that requests make for hidden files. A hidden file is missing from lookups and listings. If the
// guest has its node all the same, because it is a mount point or was not hidden before, only its attributes can be read.

// mayHide reports, with no call to the host, whether n or a name in it could be hidden. Nearly every root has a mount over
// a file of its image, and the host's changes bypass that file, so there the names decide.
func (fs *filesystem) mayHide(n *node, name string) bool {
	e := n.key.share
	if len(e.covers.hiding) > 0 && (!e.Root || n.isMountPoint() || e.covers.names[name]) {
		return true
	}
	return fs.hiding != nil && fs.hiding.mayApply(e)
}

func (fs *filesystem) refuseHidden(operation string, at end, rule string) error {
	fs.report(at, share.Denial{Operation: operation, Rule: rule, Hidden: true})
	return unix.EPERM
}

// find returns the node for a name, and the state of its file.
func (fs *filesystem) find(dir *node, dirFD int, name string) (*node, *unix.Statx_t, error) {
	if n := dir.dir.entries[name]; n.isMountPoint() {
		st, err := statFD(n.fd)
		return n, st, err
	}
	st, err := statAt(dirFD, name)
	if err != nil {
		return nil, nil, err
	}
	if isRegular(st) && st.Size == 0 && st.Dev_major == 0 && st.Mask&unix.STATX_BTIME == 0 && !dir.key.share.Root && isGenerated(dirFD) {
		return nil, nil, unix.EOPNOTSUPP // The guest would read it as empty.
	}
	if at := (end{dir, dirFD, name}); fs.mayHide(dir, name) {
		switch s, err := fs.seeEntry(at, st); {
		case err != nil:
			return nil, nil, err
		case s.invisible():
			fs.report(at, share.Denial{Operation: "lookup", Rule: s.rule, Hidden: true})
			return nil, nil, unix.ENOENT
		case s.rule != "" && s.share.covers.has(s.rest):
			return fs.newMountPoint(at, s.rest)
		}
	}
	n, err := fs.nodeAt(dir, name, st)
	return n, st, err
}

// visibleNames is readNames without the hidden ones.
func (fs *filesystem) visibleNames(dir *node, fd, most int) ([]fuse.DirEntry, error) {
	entries, err := fs.readNames(dir, fd, most)
	if err != nil || !fs.mayHide(dir, "") {
		return entries, err
	}
	s, _, err := fs.see(dir, fd)
	if err != nil {
		return nil, err
	}
	entries = slices.DeleteFunc(entries, func(e fuse.DirEntry) bool {
		return validName(e.Name) && fs.seeIn(s, e.Name, statOrNil(fd, e.Name)).invisible()
	})
	return entries, s.failure()
}

// hidesName reports whether the guest must not hear of the host's changes to a name. In doubt, it must not.
func (fs *filesystem) hidesName(dir *node, name string) bool {
	hidden, err := fs.isHiddenName(dir, name)
	return hidden || err != nil
}

// isHiddenName takes no census, since the host may be making thousands of hard links.
func (fs *filesystem) isHiddenName(dir *node, name string) (bool, error) {
	if !dir.isDir() || !fs.mayHide(dir, name) {
		return false, nil
	}
	fd, err := fs.descriptor(dir)
	if err != nil {
		return false, err
	}
	s, _, err := fs.see(dir, fd)
	if err != nil {
		return false, err
	}
	st := statOrNil(fd, name)
	s = s.enter(name, st)
	return s.rule != "" || s.hiding != nil && isRegular(st) && st.Nlink > 1 && s.hiding.census.found[s.inode] != "", nil
}

// keepsQuiet reports whether an event for a name leaves the guest's view as it is. The look also notes a file that has
// come to a hidden path, before the host can move it away again.
func (fs *filesystem) keepsQuiet(dir *node, name string, mask uint32) bool {
	told, known := dir.dir.entries[name]
	if mask&nameEvents == 0 {
		return told.isMountPoint()
	}
	hidden, err := fs.isHiddenName(dir, name)
	if !known {
		return hidden || err != nil
	}
	// A mount point that was missing has to turn up.
	return told.isMountPoint() || told == nil && hidden && !dir.key.share.covers.names[name]
}

// ruleAgainst returns the rule that keeps a node's content from the guest, or errDraft.
func (fs *filesystem) ruleAgainst(n *node, fd int) (string, error) {
	if !fs.mayHide(n, "") {
		return "", nil
	}
	s, st, err := fs.see(n, fd)
	if err != nil || s.rule != "" {
		return s.rule, err
	}
	return fs.draftRule(s, n, st)
}

// mayUse refuses to read or change a hidden file.
func (fs *filesystem) mayUse(operation string, n *node, fd int) error {
	rule, err := fs.ruleAgainst(n, fd)
	if err == nil && rule != "" {
		return fs.refuseHidden(operation, end{n, fd, ""}, rule)
	}
	return err
}

// mayAccess comes before each use of a file's data. The node has a descriptor.
func (fs *filesystem) mayAccess(n *node, writing bool) error {
	if writing {
		return fs.mayChange("write", n, n.fd)
	}
	return fs.mayUse("read", n, n.fd)
}

// withholds is mayUse for what the guest has not asked to read. It reports nothing.
func (fs *filesystem) withholds(n *node, fd int) bool {
	rule, err := fs.ruleAgainst(n, fd)
	return rule != "" || err != nil
}

// spareHidden refuses a change to a name that is hidden, would be, or leads to one that is. So nothing on the host is
// replaced, and the guest makes no file that the host would take for its own.
func (fs *filesystem) spareHidden(at end, c naming) error {
	if !fs.mayHide(at.dir, at.name) {
		return nil
	}
	st := statOrNil(at.fd, at.name)
	s, err := fs.seeEntry(at, st)
	if err != nil {
		return err
	}
	// These make an empty file or directory, and never replace one.
	makesEmpty := c.operation == "mkdir" || c.operation == "create" && c.arrives == unix.S_IFREG
	if s.rule != "" && makesEmpty && !s.invisible() { // The guest's runtime makes its mount points.
		return nil
	}
	rule := s.rule
	if rule == "" && c.operation != "mkdir" {
		rule = s.share.wayRule(s.rest, st)
	}
	if rule == "" && s.hiding != nil && (st == nil || !makesEmpty) {
		if rule, err = s.hiding.forName(at.dir, at.fd, c); rule != "" && makesEmpty && s.share.covers.needs(s.rest) {
			return nil
		}
	}
	if rule == "" && err == nil && st != nil && !makesEmpty {
		rule, err = fs.draftRule(s, fs.byKey[s.share.identify(st)], st)
	}
	// An editor on the host would write the secret into a backup or swap file that the guest has made.
	if rule == "" && err == nil && st == nil && c.operation != "mkdir" && len(originalsOf(at.name)) > 0 {
		var dir sight
		if dir, _, err = fs.see(at.dir, at.fd); err == nil {
			rule = dir.ruleOfOriginal(at.name)
		}
	}
	if err == nil && rule != "" {
		return fs.refuseHidden(c.operation, at, rule)
	}
	return err
}

// spareHiddenBelow refuses to move a directory in which a pattern matches something, before the move or after it.
func (fs *filesystem) spareHiddenBelow(from, to end) error {
	if h := fs.hiding; h == nil || !h.hasPatterns() || !h.mayApply(from.dir.key.share) {
		return nil
	}
	fd, err := openAt(from.fd, from.name, unix.O_PATH, 0)
	if err != nil {
		return err
	}
	defer closeFD(fd)
	st, err := statFD(fd)
	if err != nil {
		return err
	}
	for _, at := range []end{from, to} {
		s, err := fs.seeEntry(at, st)
		if err != nil {
			return err
		}
		if rule := fs.hiddenBelow(s, fd); rule != "" {
			return fs.refuseHidden("rename", from, rule)
		}
	}
	return nil
}
