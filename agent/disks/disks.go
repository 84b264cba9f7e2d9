// Package disks mounts the guest's block devices: the layers and writable disk of each block root, and volumes.
package disks

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire"
)

var writeback = map[string]int{"dirty_background_bytes": wire.MaxDirty / 4, "dirty_bytes": wire.MaxDirty}

// Set tracks the VM's disk slots.
type Set struct {
	devices []string // by slot

	mu      sync.Mutex // guards the fields below
	mounted [wire.Slots]bool
	roots   map[string][]*wire.Disk // by container
}

// Find returns the VM's disk slots, with the block device of each. The VM may have no slots.
func Find() *Set {
	paths, _ := filepath.Glob("/sys/block/vd*") // The pattern is valid.
	s := &Set{devices: make([]string, len(paths)), roots: map[string][]*wire.Disk{}}
	for i, path := range paths {
		serial, _ := os.ReadFile(path + "/serial")
		for slot := range paths {
			if string(serial) == wire.SlotName(slot) {
				i = slot
			}
		}
		s.devices[i] = filepath.Base(path)
	}
	if len(paths) > 0 {
		for name, value := range writeback {
			_ = os.WriteFile("/proc/sys/vm/"+name, []byte(strconv.Itoa(value)), 0) // If this fails, exits only take longer.
		}
	}
	return s
}

func rootOf(container string) string { return wire.RootsDir + "/" + container }

func pathOf(d *wire.Disk) string { return wire.DiskPath(int(d.GetSlot())) }

// Mount mounts the disks that a container's spec refers to in wire.RootsDir and wire.DisksDir.
func (s *Set) Mount(container string, all *wire.Disks) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(all.GetRoot()) > 0 {
		s.roots[container] = all.GetRoot()
	}
	for _, d := range slices.Concat(all.GetRoot(), all.GetVolumes()) {
		if err := s.mount(d); err != nil {
			return err
		}
	}
	for _, d := range all.GetVolumes() {
		if err := mkdirIfMissing(pathOf(d)+"/"+wire.VolumeData, 0o755, all.GetUid(), all.GetGid()); err != nil {
			return fmt.Errorf("prepare a volume: %w", err)
		}
	}
	if len(all.GetRoot()) == 0 {
		return nil
	}
	if err := mountRoot(rootOf(container), all.GetRoot()[0], all.GetRoot()[1:]); err != nil {
		return fmt.Errorf("mount the block root: %w", err)
	}
	return nil
}

func (s *Set) mount(d *wire.Disk) error {
	slot := int(d.GetSlot())
	if slot >= len(s.devices) {
		return fmt.Errorf("the guest has no disk %d", slot)
	}
	if s.mounted[slot] {
		return nil
	}
	if err := awaitSize(s.devices[slot], d.GetSize()); err != nil {
		return err
	}
	kind, flags, options := "erofs", uintptr(unix.MS_RDONLY), ""
	if wire.IsWritableSlot(slot) {
		// Initializing the inode tables would fill the holes in the host's sparse file, and prefetching would cause needless I/O.
		kind, flags, options = "ext4", 0, "noinit_itable,no_prefetch_block_bitmaps"
	}
	if err := os.MkdirAll(pathOf(d), 0o755); err != nil {
		return err
	}
	if err := unix.Mount("/dev/"+s.devices[slot], pathOf(d), kind, flags, options); err != nil {
		return fmt.Errorf("mount a disk's %s, which may be damaged: %w", kind, err)
	}
	s.mounted[slot] = true
	return nil
}

// awaitSize waits until the guest's kernel has seen a disk's new size. The VMM's interrupt may still be on its way.
func awaitSize(device string, size int64) error {
	for pause := time.Millisecond; pause < time.Minute; pause += pause / 4 {
		text, err := os.ReadFile("/sys/block/" + device + "/size")
		if sectors, _ := strconv.ParseInt(strings.TrimSpace(string(text)), 10, 64); err != nil || sectors*512 >= size {
			return err
		}
		time.Sleep(pause)
	}
	return fmt.Errorf("the disk %s has not arrived", device)
}

// mkdirIfMissing creates a directory with a mode and owner. It leaves an existing directory unchanged.
func mkdirIfMissing(dir string, mode, uid, gid uint32) error {
	if err := os.Mkdir(dir, 0o700); errors.Is(err, fs.ErrExist) {
		return nil
	} else if err != nil {
		return err
	}
	return errors.Join(os.Chown(dir, int(uid), int(gid)), unix.Chmod(dir, mode))
}

func mountRoot(dir string, writable *wire.Disk, layers []*wire.Disk) error {
	var lower []string
	for _, d := range layers {
		lower = append(lower, pathOf(d))
	}
	var top unix.Stat_t
	if err := unix.Stat(lower[0], &top); err != nil {
		return err
	}
	upper, work := pathOf(writable)+"/upper", pathOf(writable)+"/work"
	if err := errors.Join(mkdirIfMissing(upper, top.Mode&0o7777, top.Uid, top.Gid), mkdirIfMissing(work, 0o700, 0, 0), os.Mkdir(dir, 0o755)); err != nil {
		return err
	}
	// The layers may be different files at the next start, so nothing in the upper directory may refer to their inodes.
	options := fmt.Sprintf("lowerdir=%s,upperdir=%s,workdir=%s,index=off,metacopy=off,xino=off", strings.Join(lower, ":"), upper, work)
	return unix.Mount("overlay", dir, "overlay", 0, options)
}

// Unmount unmounts a container's block root, even after a Mount that failed part-way. If it succeeds, the slots can be reused for
// other disks. Volumes stay mounted for the rest of the pod.
func (s *Set) Unmount(container string) (err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	root := s.roots[container]
	delete(s.roots, container)
	if len(root) > 0 {
		_, _ = unix.Unmount(rootOf(container), 0), os.Remove(rootOf(container)) // A root that stays mounted makes checkUnused fail.
	}
	for _, d := range root {
		if slot := d.GetSlot(); s.mounted[slot] {
			err, s.mounted[slot] = errors.Join(err, unix.Unmount(pathOf(d), 0), s.checkUnused(slot)), false
		}
	}
	return err
}

// checkUnused fails if the disk's filesystem is still in use, for example by a process in another container.
func (s *Set) checkUnused(slot uint32) error {
	f, err := os.OpenFile("/dev/"+s.devices[slot], os.O_RDONLY|os.O_EXCL, 0)
	if err != nil {
		return err
	}
	return f.Close()
}

// Sync flushes the writable disks.
func (s *Set) Sync() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for slot, mounted := range s.mounted {
		if !mounted || !wire.IsWritableSlot(slot) {
			continue
		}
		if dir, err := os.Open(wire.DiskPath(slot)); err == nil {
			_, _ = unix.Syncfs(int(dir.Fd())), dir.Close() // A process that needs to see errors calls fsync itself.
		}
	}
}
