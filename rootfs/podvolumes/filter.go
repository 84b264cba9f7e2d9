package podvolumes

import (
	"path"
	"slices"
	"strings"

	"github.com/agentvm/agentvm/internal/wire"
	"github.com/agentvm/agentvm/rootfs/share"
)

// filter selects the files to leave out of a volume's copy. The file server never sees the copy, so it cannot hide them.
type filter struct {
	hide []string
	// targets are where the containers mount the volume.
	targets []string
	covers  []share.Cover
}

// apply drops hidden and covered files, but keeps empty mount points. The paths are relative to a version's directory.
func (f filter) apply(files []*wire.File) []*wire.File {
	return slices.DeleteFunc(files, func(file *wire.File) bool {
		covered, mountPoint := f.covering(file.Path)
		if !covered && !f.hides(file.Path) {
			return false
		}
		file.Content = nil
		return !mountPoint && file.Path != "."
	})
}

// covering reports whether a mount covers a file, and whether the file is a mount point or a parent of a mount point.
func (f filter) covering(name string) (covered, mountPoint bool) {
	for _, c := range f.covers {
		at := c.Path
		if strings.HasPrefix(at, "..") { // The path starts with a version's directory.
			_, at, _ = strings.Cut(at, "/")
		}
		at = path.Clean(at)
		covered = covered || c.Kind != share.Harmless && isWithin(name, at)
		mountPoint = mountPoint || isWithin(at, name)
	}
	return covered, mountPoint
}

func isWithin(name, dir string) bool { return dir == "." || strings.HasPrefix(name+"/", dir+"/") }

func (f filter) hides(name string) bool {
	for _, target := range f.targets {
		for at := path.Join("/", target, name); at != "/"; at = path.Dir(at) {
			if slices.ContainsFunc(f.hide, func(entry string) bool { return share.Hidden(entry).Matches(at) }) {
				return true
			}
		}
	}
	return false
}
