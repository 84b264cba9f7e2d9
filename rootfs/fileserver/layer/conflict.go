package layer

import (
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/treesync"
)

// resolveConflict reports whether to apply a guest's change to a path. It does not if the host has changed the same name, and the
// guest is yet to hear of that.
func (l *layer) resolveConflict(m *treesync.Message, path string) (apply bool) {
	unmasks := func(masked string) bool {
		return treesync.IsBelow(masked, m.Target) || treesync.IsBelow(m.Target, masked)
	}
	switch {
	case l.isMasked(path):
		return false
	case (m.Op == treesync.Link || m.Op == treesync.Rename) && slices.ContainsFunc(l.Masked, unmasks):
		l.fail(fmt.Errorf("give /%s another name, since a mount covers files there", m.Target))
		return false
	case l.failure != nil && (m.Op == treesync.Attrs && m.Attr.Is(unix.S_IFREG) || m.Op == treesync.File && m.Has(treesync.Patch)):
		return false // The path may have old content. With the new time, it would pass the repair's comparison.
	case m.Op == treesync.Link && l.isPending(m.Target):
		l.fail(fmt.Errorf("link /%s: the host has replaced its other name", path))
		return false
	case !l.isPending(path) || m.Op == treesync.Rename:
		return true
	case m.Op == treesync.Attrs:
		return false
	}
	// If the guest has removed a directory that the host keeps, it needs the unchanged files in it too.
	if m.Op != treesync.Dir || m.Has(treesync.Fresh) {
		l.markPending(path, true)
	}
	m.Flags &^= treesync.Fresh // If both sides have made a directory, it gets the files of both.
	return m.Op == treesync.Dir && l.hasDir(path)
}

func (l *layer) hasDir(path string) bool {
	fd, err := treesync.OpenDir(l.receiver.Top, path)
	treesync.Close(fd)
	return err == nil
}

func (l *layer) hasPendingParent(path string) bool {
	for path != "" {
		if path, _ = treesync.Split(path); l.isPending(path) {
			return true
		}
	}
	return false
}

// movePending follows a directory that the guest has renamed before it has heard of the host's change to it.
func (l *layer) movePending(from, to string) {
	if !l.isPending(from) {
		return
	}
	parentPath, name := treesync.Split(from)
	parent := l.top.find(parentPath, false)
	deep := parent.pending[name]
	delete(parent.pending, name)
	l.markPending(to, deep)
}
