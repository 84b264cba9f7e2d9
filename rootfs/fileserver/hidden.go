package fileserver

import (
	"slices"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/rootfs/share"
)

// This file checks requests against hidden files. A hidden file is missing from lookups and listings. If the guest has its node
// anyway, as a mount point or from before the file was hidden, the guest can read only its attributes.

// mayHide reports, without a system call, whether n or a name in n could be hidden. Nearly every container's root has a covered
// file, which the host's changes do not reach, so in a root only the covered names count.
func (fs *filesystem) mayHide(n *node, name string) bool {
	e := n.key.share
	if len(e.covers.hiding) > 0 && (!e.Root || n.isMountPoint() || e.covers.names[name]) {
		return true
	}
	return fs.hider != nil && fs.hider.mayApply(e)
}

func (fs *filesystem) refuseHidden(operation string, at entryRef, rule string) error {
	fs.report(at, share.Denial{Operation: operation, Rule: rule, Hidden: true})
	return unix.EPERM
}

// find returns the node for a name, and the file's attributes.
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
	if at := (entryRef{dir, dirFD, name}); fs.mayHide(dir, name) {
		switch s, err := fs.entryVisibility(at, st); {
		case err != nil:
			return nil, nil, err
		case s.invisible():
			fs.report(at, share.Denial{Operation: "lookup", Rule: s.rule, Hidden: true})
			return nil, nil, unix.ENOENT
		case s.rule != "" && s.share.covers.hides(s.rest):
			return fs.newMountPoint(at, s.rest)
		}
	}
	n, err := fs.nodeAt(dir, name, st)
	return n, st, err
}

// visibleNames is like readNames, but leaves out hidden names.
func (fs *filesystem) visibleNames(dir *node, fd, most int) ([]fuse.DirEntry, error) {
	entries, err := fs.readNames(dir, fd, most)
	if err != nil || !fs.mayHide(dir, "") {
		return entries, err
	}
	s, _, err := fs.nodeVisibility(dir, fd)
	if err != nil {
		return nil, err
	}
	entries = slices.DeleteFunc(entries, func(e fuse.DirEntry) bool {
		return validName(e.Name) && fs.childVisibility(s, e.Name, statOrNil(fd, e.Name)).invisible()
	})
	return entries, s.failure()
}

// isHiddenName reports whether a name is hidden. It never rebuilds the aliasIndex, as the host may be making many links.
func (fs *filesystem) isHiddenName(dir *node, name string) (bool, error) {
	if !dir.isDir() || !fs.mayHide(dir, name) {
		return false, nil
	}
	fd, err := fs.descriptor(dir)
	if err != nil {
		return false, err
	}
	s, _, err := fs.nodeVisibility(dir, fd)
	if err != nil {
		return false, err
	}
	st := statOrNil(fd, name)
	s = s.enter(name, st)
	return s.rule != "" || s.hider != nil && isRegular(st) && st.Nlink > 1 && s.hider.aliases.found[s.inode] != "", nil
}

// suppressesEvent reports whether an event for a name leaves the guest's view unchanged. The check also records a file that has
// arrived at a hidden path, before the host can move it away again.
func (fs *filesystem) suppressesEvent(dir *node, name string, mask uint32) bool {
	cached, known := dir.dir.entries[name]
	if mask&nameEvents == 0 {
		return cached.isMountPoint()
	}
	hidden, err := fs.isHiddenName(dir, name)
	if !known {
		return hidden || err != nil
	}
	// The guest must hear of a mount point that was missing and now exists.
	return cached.isMountPoint() || cached == nil && hidden && !dir.key.share.covers.names[name]
}

// hidingRule returns the rule that hides a node's content from the guest, or errDraft.
func (fs *filesystem) hidingRule(n *node, fd int) (string, error) {
	if !fs.mayHide(n, "") {
		return "", nil
	}
	s, st, err := fs.nodeVisibility(n, fd)
	if err != nil || s.rule != "" {
		return s.rule, err
	}
	return fs.draftRule(s, n, st)
}

// checkVisible refuses to read or change a hidden file.
func (fs *filesystem) checkVisible(operation string, n *node, fd int) error {
	rule, err := fs.hidingRule(n, fd)
	if err == nil && rule != "" {
		return fs.refuseHidden(operation, entryRef{n, fd, ""}, rule)
	}
	return err
}

// isWithheld is like checkVisible, for data that the guest has not asked for. It records no denial.
func (fs *filesystem) isWithheld(n *node, fd int) bool {
	rule, err := fs.hidingRule(n, fd)
	return rule != "" || err != nil
}

// checkHiddenName refuses a change to a name that is hidden, would be hidden, or leads to a hidden name. The guest can therefore
// neither replace a hidden file nor plant a file at a hidden path.
func (fs *filesystem) checkHiddenName(at entryRef, c nameChange) error {
	if !fs.mayHide(at.dir, at.name) {
		return nil
	}
	st := statOrNil(at.fd, at.name)
	s, err := fs.entryVisibility(at, st)
	if err != nil {
		return err
	}
	// These operations create an empty file or directory, and never replace an existing name.
	makesEmpty := c.operation == "mkdir" || c.operation == "create" && c.newKind == unix.S_IFREG
	if s.rule != "" && makesEmpty && !s.invisible() { // The guest's OCI runtime creates its mount points.
		return nil
	}
	rule := s.rule
	if rule == "" && c.operation != "mkdir" {
		rule = s.share.ruleOfCoverBelow(s.rest, st)
	}
	if rule == "" && s.hider != nil && (st == nil || !makesEmpty) {
		if rule, err = s.hider.ruleForName(at.dir, at.fd, c); rule != "" && makesEmpty && s.share.covers.leadsToMount(s.rest) {
			return nil
		}
	}
	if rule == "" && err == nil && st != nil && !makesEmpty {
		rule, err = fs.draftRule(s, fs.byKey[s.share.keyOf(st)], st)
	}
	// An editor on the host would write the secret into a backup or swap file that the guest has created.
	if rule == "" && err == nil && st == nil && c.operation != "mkdir" && len(originalsOf(at.name)) > 0 {
		var dir visibility
		if dir, _, err = fs.nodeVisibility(at.dir, at.fd); err == nil {
			rule = dir.ruleOfOriginal(at.name)
		}
	}
	if err == nil && rule != "" {
		return fs.refuseHidden(c.operation, at, rule)
	}
	return err
}

// checkHiddenBelow refuses to move a directory in which a pattern matches a file, before or after the move.
func (fs *filesystem) checkHiddenBelow(from, to entryRef) error {
	if h := fs.hider; h == nil || !h.hasPatterns() || !h.mayApply(from.dir.key.share) {
		return nil
	}
	fd, st, err := openPath(from.fd, from.name)
	if err != nil {
		return err
	}
	defer closeFD(fd)
	for _, at := range []entryRef{from, to} {
		s, err := fs.entryVisibility(at, st)
		if err != nil {
			return err
		}
		if rule := fs.hiddenBelow(s, fd); rule != "" {
			return fs.refuseHidden("rename", from, rule)
		}
	}
	return nil
}
