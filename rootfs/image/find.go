package image

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

var errNotOverlay = errors.New("a root on a disk needs containerd's overlayfs or EROFS snapshotter, or Docker's overlay2")

// Root is a container's overlay root on the host. It stays valid while the container's snapshot is in use.
type Root struct {
	// Upper is the overlay's upperdir, as an absolute path.
	Upper string

	own      []string // Upper, and below it Docker's init layer
	image    []layer  // top first
	features []string // the mount options that change what the layers mean
}

// Find reads the layers of the root at mountpoint. options are those of containerd's overlay mount, which need not be mounted
// yet. If they name no layers, Find reads the kernel's mount table.
func Find(mountpoint string, options []string, containerID string) (Root, error) {
	mountpoint, err := filepath.EvalSymlinks(mountpoint)
	if err != nil {
		return Root{}, err
	}
	mounts := mountTable(sync.OnceValues(func() ([]*mountinfo.Info, error) { return mountinfo.GetMounts(nil) }))
	if !slices.ContainsFunc(options, isLowerdirOption) {
		if !isOn(unix.OVERLAYFS_SUPER_MAGIC, mountpoint) {
			return Root{}, fmt.Errorf("the container's root is not an overlay: %w", errNotOverlay)
		}
		m, err := mounts.at(mountpoint)
		if err != nil {
			return Root{}, fmt.Errorf("%w: %w", err, errNotOverlay)
		}
		options = splitKernelOptions(m.VFSOptions)
	}
	o, err := parseOverlay(options)
	if err == nil {
		err = o.resolve(mountpoint)
	}
	if err != nil {
		return Root{}, err
	}
	root := Root{Upper: o.upper, own: []string{o.upper}, features: o.features}
	// Detect Docker's init layer. overlay2 gives it an "-init" suffix. With the containerd snapshotter it is numbered like any
	// other layer, but Docker names the mount point after the container.
	if top := o.lowers[0]; filepath.Dir(top) == filepath.Dir(o.upper)+"-init" ||
		filepath.Base(mountpoint) == containerID && looksLikeInit(top) {
		root.own, o.lowers = append(root.own, top), o.lowers[1:]
	}
	for _, dir := range o.lowers {
		l, err := findLayer(dir, mounts)
		if err != nil {
			return Root{}, fmt.Errorf("find the image's layer %s: %w", dir, err)
		}
		root.image = append(root.image, l)
	}
	return root, nil
}

// looksLikeInit recognises what moby's daemon/initlayer makes.
func looksLikeInit(dir string) bool {
	entries, _ := os.ReadDir(dir) // An unreadable directory fails later, as a layer of the image.
	marked := false
	for _, entry := range entries {
		switch entry.Name() {
		case ".dockerenv":
			marked = true
		case "dev", "etc", "proc", "sys":
		default:
			return false
		}
	}
	return marked
}

// WithoutUpper returns the root as a guest's read-only layers must show it if the guest keeps its own copy of the writable layer.
func (r Root) WithoutUpper() Root {
	r.own = slices.DeleteFunc(slices.Clone(r.own), func(dir string) bool { return dir == r.Upper })
	return r
}

func (r Root) imageDirs() (dirs []string) {
	for _, l := range r.image {
		dirs = append(dirs, l.dir)
	}
	return dirs
}

func (r Root) userXattr() bool { return slices.Contains(r.features, "userxattr") }

func isOn(magic int64, path string) bool {
	var stat unix.Statfs_t
	return unix.Statfs(path, &stat) == nil && stat.Type == magic
}

// mountTable is read only when it is needed, since a busy node's is long.
type mountTable func() ([]*mountinfo.Info, error)

// at returns the uppermost mount at path that shows the root of its filesystem.
func (t mountTable) at(path string) (*mountinfo.Info, error) {
	mounts, err := t()
	if err != nil {
		return nil, err
	}
	for _, m := range slices.Backward(mounts) {
		if m.Mountpoint == path && m.Root == "/" {
			return m, nil
		}
	}
	return nil, fmt.Errorf("%s is only a part of a filesystem", path)
}
