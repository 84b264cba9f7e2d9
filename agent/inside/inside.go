// Package inside inspects and changes a frozen container, so that it can be saved as a template or run as a clone.
package inside

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire"
)

var mountAttributes = map[string]uint64{
	"ro": unix.MOUNT_ATTR_RDONLY, "rro": unix.MOUNT_ATTR_RDONLY,
	"nosuid": unix.MOUNT_ATTR_NOSUID, "nodev": unix.MOUNT_ATTR_NODEV, "noexec": unix.MOUNT_ATTR_NOEXEC,
}

// Renew gives the container of a process a new hostname, new mounts and a new wire.GenerationFile.
func Renew(pid int, r *wire.AdoptRequest) error {
	var trees []int
	defer func() {
		for _, tree := range trees {
			_ = unix.Close(tree)
		}
	}()
	binds := r.GetBinds()
	if len(r.GetCovers()) > 0 { // A cover can be inside a bind mount or the reverse, so parents are mounted first.
		binds = slices.Concat(binds, r.GetCovers())
		slices.SortStableFunc(binds, func(a, b *wire.Bind) int {
			return strings.Count(a.GetTarget(), "/") - strings.Count(b.GetTarget(), "/")
		})
	}
	for _, b := range binds {
		tree, err := detach(b)
		if err != nil {
			return fmt.Errorf("mount %s: %w", b.GetTarget(), err)
		}
		trees = append(trees, tree)
	}
	return enter(pid, func() error {
		for _, target := range slices.Backward(r.GetUnmount()) {
			_ = unix.Unmount(target, unix.MNT_DETACH) // A mount inside another share is unreachable, and is removed with that share.
		}
		if err := whileWritable(func() error {
			for i, b := range binds {
				if err := attach(trees[i], b.GetTarget()); err != nil {
					return fmt.Errorf("mount %s: %w", b.GetTarget(), err)
				}
			}
			return nil
		}); err != nil {
			return err
		}
		// The file is renamed into place, so that a watcher gets a single event and never reads a partial value.
		const next = wire.GenerationFile + ".new"
		_, _ = os.WriteFile(next, []byte(r.GetGeneration()+"\n"), 0o444), os.Rename(next, wire.GenerationFile) // /dev may be read-only.
		return unix.Sethostname([]byte(r.GetHostname()))
	})
}

// enter runs fn in a process's mount and UTS namespaces, on a thread that exits afterwards.
func enter(pid int, fn func() error) error {
	process, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		return err
	}
	defer unix.Close(process) //nolint:errcheck // It is only a handle.
	done := make(chan error)
	go func() {
		runtime.LockOSThread()
		err := errors.Join(unix.Unshare(unix.CLONE_FS), unix.Setns(process, unix.CLONE_NEWNS|unix.CLONE_NEWUTS))
		if err == nil {
			err = fn()
		}
		done <- err
	}()
	return <-done
}

func detach(b *wire.Bind) (int, error) {
	tree, err := openSource(b)
	if err != nil {
		return -1, err
	}
	var attr unix.MountAttr
	for _, option := range b.GetOptions() {
		attr.Attr_set |= mountAttributes[option]
		if option == "rw" || option == "rrw" {
			attr.Attr_set &^= unix.MOUNT_ATTR_RDONLY
		}
	}
	if err := unix.MountSetattr(tree, "", unix.AT_EMPTY_PATH, &attr); err != nil {
		return -1, errors.Join(err, unix.Close(tree))
	}
	return tree, nil
}

// openSource returns a detached copy of a bind mount's source, or a new tmpfs if the source is empty.
func openSource(b *wire.Bind) (int, error) {
	if b.GetSource() != "" {
		return unix.OpenTree(unix.AT_FDCWD, b.GetSource(), unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	}
	tmpfs, err := unix.Fsopen("tmpfs", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return -1, err
	}
	defer unix.Close(tmpfs) //nolint:errcheck // It is only a handle.
	for _, option := range b.GetOptions() {
		if key, value, ok := strings.Cut(option, "="); ok {
			if err := unix.FsconfigSetString(tmpfs, key, value); err != nil {
				return -1, fmt.Errorf("option %s: %w", option, err)
			}
		}
	}
	if err := unix.FsconfigCreate(tmpfs); err != nil {
		return -1, err
	}
	return unix.Fsmount(tmpfs, unix.FSMOUNT_CLOEXEC, 0)
}

// whileWritable makes a read-only root writable while fn creates mount points. The container is frozen meanwhile.
func whileWritable(fn func() error) error {
	var root unix.Statfs_t
	if unix.Statfs("/", &root) != nil || root.Flags&unix.ST_RDONLY == 0 {
		return fn()
	}
	if err := unix.MountSetattr(unix.AT_FDCWD, "/", 0, &unix.MountAttr{Attr_clr: unix.MOUNT_ATTR_RDONLY}); err != nil {
		return err
	}
	return errors.Join(fn(), unix.MountSetattr(unix.AT_FDCWD, "/", 0, &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY}))
}

func attach(tree int, target string) error {
	var source unix.Stat_t
	err := unix.Fstat(tree, &source)
	if _, missing := os.Stat(target); err == nil && missing != nil {
		if source.Mode&unix.S_IFMT == unix.S_IFDIR {
			err = os.MkdirAll(target, 0o755)
		} else {
			// Mknod creates the file without an os.File: see package fuserelay.
			err = errors.Join(os.MkdirAll(filepath.Dir(target), 0o755), unix.Mknod(target, unix.S_IFREG|0o644, 0))
		}
	}
	if err != nil {
		return err
	}
	return unix.MoveMount(tree, "", unix.AT_FDCWD, target, unix.MOVE_MOUNT_F_EMPTY_PATH|unix.MOVE_MOUNT_T_SYMLINKS)
}

func procOf(pid int) string { return "/proc/" + strconv.Itoa(pid) }
