package image

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/sys/thread"
)

// Mount returns a detached, read-only mount of what lies below the container's writable layer. It shows each of the masked paths as
// empty. scratch is any directory.
func (r Root) Mount(scratch string, masked []string) (*os.File, error) {
	fd, err := merge(slices.Concat(r.WithoutUpper().own, r.imageDirs()), r.features, scratch, masked...)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), "the image"), nil
}

// merge mounts the layers as an overlay, so that the kernel interprets them as it does for runc, and returns a descriptor of the
// root. The mount is left in no namespace and disappears when the descriptor is closed. scratch can be any directory: it is only
// mounted over.
func merge(layers, features []string, scratch string, masked ...string) (fd int, err error) {
	err = thread.Disposable(func() (err error) {
		fd, err = mountOverlay(layers, features, scratch, masked)
		return err
	})
	if err != nil {
		return -1, fmt.Errorf("merge the layers: %w", err)
	}
	return fd, nil
}

// mountOverlay uses mount(2) in a namespace, because before Linux 6.8 fsconfig takes only 256 bytes of lowerdirs.
func mountOverlay(layers, features []string, scratch string, masked []string) (int, error) {
	if err := unix.Unshare(unix.CLONE_FS | unix.CLONE_NEWNS); err != nil {
		return -1, err
	}
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return -1, err
	}
	// Name the layers by descriptor number, so that the maximum number of layers fits in one page of options and needs no
	// escaping.
	var fds []int
	defer func() { closeAll(fds) }()
	var names []string
	add := func(dir string) error {
		fd, err := openDir(dir)
		if err == nil {
			fds, names = append(fds, fd), append(names, strconv.Itoa(fd))
		}
		return err
	}
	for _, dir := range layers {
		if err := add(dir); err != nil {
			return -1, err
		}
	}
	if err := unix.Mount("tmpfs", scratch, "tmpfs", 0, ""); err != nil {
		return -1, err
	}
	for len(names) < 2 { // Without an upperdir, overlayfs wants two layers.
		empty := fmt.Sprintf("%s/%d", scratch, len(names))
		if err := errors.Join(unix.Mkdir(empty, 0o755), add(empty)); err != nil {
			return -1, err
		}
	}
	target := scratch + "/merged"
	if err := errors.Join(unix.Mkdir(target, 0o700), unix.Chdir("/proc/self/fd")); err != nil {
		return -1, err
	}
	mount := func(names []string) error {
		options := slices.Concat(features, []string{"index=off", "lowerdir=" + strings.Join(names, ":")})
		const flags = unix.MS_RDONLY | unix.MS_NODEV | unix.MS_NOSUID | unix.MS_NOEXEC
		return unix.Mount("overlay", target, "overlay", flags, strings.Join(options, ","))
	}
	if err := mount(names); err != nil {
		return -1, err
	}
	if len(masked) > 0 {
		mask, below := scratch+"/mask", slices.Clone(names)
		if err := errors.Join(makeMask(mask, target, masked), os.MkdirAll(mask, 0o755), add(mask)); err != nil {
			return -1, fmt.Errorf("hide the files under the container's mounts: %w", err)
		}
		if err := mount(append(names[len(below):], below...)); err != nil {
			return -1, err
		}
	}
	return unix.OpenTree(unix.AT_FDCWD, target, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
}

func openDir(path string) (int, error) {
	fd, err := unix.Open(path, unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return -1, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	return fd, nil
}

func closeAll(fds []int) {
	for _, fd := range fds {
		_ = unix.Close(fd)
	}
}
