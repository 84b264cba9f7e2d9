package layer

import (
	"slices"
	"strings"

	"github.com/agentvm/agentvm/internal/wire/treesync"
)

// dir is a directory of a layer that is watched, or that holds a pending name or such a directory.
type dir struct {
	layer  *layer
	parent *dir
	name   string
	dirs   map[string]*dir
	// followed is true once the directory is in the upper directory, and the watcher knows it. watch is 0 if it has no watch.
	followed bool
	watch    int
	// pending holds the names to send to the guest. A directory is sent with all its content if the value is true.
	pending map[string]bool
}

func (d *dir) path() string {
	var names []string
	for ; d.parent != nil; d = d.parent {
		names = append(names, d.name)
	}
	slices.Reverse(names)
	return strings.Join(names, "/")
}

// child returns nil if there is no such directory, or if d is nil.
func (d *dir) child(name string) *dir {
	if d == nil {
		return nil
	}
	return d.dirs[name]
}

func (d *dir) makeChild(name string) *dir {
	if d.dirs[name] == nil {
		(&dir{layer: d.layer}).moveTo(d, name)
	}
	return d.dirs[name]
}

func (d *dir) moveTo(parent *dir, name string) {
	if d.parent != nil {
		delete(d.parent.dirs, d.name)
	}
	if parent.dirs == nil {
		parent.dirs = map[string]*dir{}
	}
	d.parent, d.name = parent, strings.Clone(name)
	parent.dirs[d.name] = d
}

// find returns the directory at a path below d. If that is missing, it makes it or returns nil.
func (d *dir) find(path string, create bool) *dir {
	for name := range strings.SplitSeq(path, "/") {
		switch {
		case name == "":
		case create:
			d = d.makeChild(name)
		default:
			d = d.child(name)
		}
	}
	return d
}

func (d *dir) markPending(name string, deep bool) {
	// Only a comparison asks for a deep send, and it knows whether the guest has anything at a mount point.
	path := treesync.Join(d.path(), name)
	if strings.HasPrefix(name, treesync.TempPrefix) || d.layer.isMasked(path) || !deep && d.layer.isMountPoint(path) {
		return
	}
	if d.pending == nil {
		d.pending = map[string]bool{}
	}
	d.pending[name] = d.pending[name] || deep
	d.layer.pending[d] = struct{}{}
}

func (l *layer) markPending(path string, deep bool) {
	if path == "" {
		l.topPending = true
		return
	}
	parent, name := treesync.Split(path)
	l.top.find(parent, true).markPending(name, deep)
}

func (l *layer) isPending(path string) (pending bool) {
	if len(l.pending) == 0 {
		return false
	}
	parent, name := treesync.Split(path)
	if d := l.top.find(parent, false); d != nil {
		_, pending = d.pending[name]
	}
	return pending
}

func (l *layer) isMasked(path string) bool {
	return slices.ContainsFunc(l.Masked, func(masked string) bool { return treesync.IsBelow(path, masked) })
}

func (l *layer) isMountPoint(path string) bool { return slices.Contains(l.MountPoints, path) }
