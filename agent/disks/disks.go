// Package disks mounts the guest's block devices: each root's writable disk, a block root's layers, and volumes.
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
	devices [wire.Slots]string // by slot, and empty for a slot that the VM lacks

	mu      sync.Mutex // guards the fields below
	mounted [wire.Slots]bool
	roots   map[string][]*wire.Disk // by container
	// flushesAtStart is empty unless the root disk is disposable.
	flushesAtStart string
}

// Find returns the VM's disk slots, with the block device of each. The VM may have no slots.
func Find() *Set {
	paths, _ := filepath.Glob("/sys/block/vd*") // The pattern is valid.
	s := &Set{roots: map[string][]*wire.Disk{}}
	for i, path := range paths {
		if len(paths) == wire.RootSlots {
			i += wire.RootSlot
		}
		serial, _ := os.ReadFile(path + "/serial")
		for slot := range wire.Slots {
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

// Rehearse mounts the root disk of a VM that comes with one, and reads the parts of it that every container needs.
func (s *Set) Rehearse() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.devices[wire.RootSlot] == "" || s.devices[0] != "" {
		return nil
	}
	d := &wire.Disk{Slot: wire.RootSlot, Size: 1}
	if err := s.mount(d); err != nil {
		return err
	}
	defer unix.Sync()
	scratch := pathOf(d) + "/rehearsal"
	err := errors.Join(os.MkdirAll(scratch+"/dir", 0o700), os.WriteFile(scratch+"/file", []byte{0}, 0o600))
	unix.Sync()
	return errors.Join(err, os.RemoveAll(scratch))
}

// Overlay returns where a container's root is mounted, and its upper directory.
func (s *Set) Overlay(container string) (root, upper string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if disks := s.roots[container]; len(disks) > 0 {
		upper = pathOf(disks[0]) + "/upper"
	}
	return rootOf(container), upper
}

// Mount mounts the disks that a container's spec refers to in wire.RootsDir and wire.DisksDir, or takes over a root that is
// mounted. fresh is true if the root has no files of its own yet.
func (s *Set) Mount(container string, all *wire.Disks) (fresh bool, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	_, restored := s.roots[container]
	if len(all.GetRoot()) > 0 && !restored {
		s.roots[container] = all.GetRoot()
	}
	writtenBack := slices.ContainsFunc(all.GetTrees(), (*wire.Tree).GetWriteBack)
	for _, d := range slices.Concat(all.GetRoot(), all.GetVolumes()) {
		if err := errors.Join(s.mount(d), s.setRoom(d, writtenBack, 0)); err != nil {
			return false, err
		}
	}
	if s.flushesAtStart = ""; all.GetDisposable() {
		s.flushesAtStart = s.flushes(wire.RootSlot)
	}
	for _, d := range all.GetVolumes() {
		if err := mkdirIfMissing(pathOf(d)+"/"+wire.VolumeData, 0o755, all.GetUid(), all.GetGid()); err != nil {
			return false, fmt.Errorf("prepare a volume: %w", err)
		}
	}
	if len(all.GetRoot()) == 0 {
		return false, nil
	}
	if !restored {
		if fresh, err = mountRoot(rootOf(container), all); err != nil {
			return false, fmt.Errorf("mount the root: %w", err)
		}
	}
	return fresh, markWrittenBack(all)
}

// markWrittenBack tells our kernel whether to refuse new device nodes in a root, which the host's copy would lack.
func markWrittenBack(all *wire.Disks) error {
	const mark = "trusted.overlay.written_back"
	upper := pathOf(all.GetRoot()[0]) + "/upper"
	if slices.ContainsFunc(all.GetTrees(), func(t *wire.Tree) bool { return t.GetPath() == "" && t.GetWriteBack() }) {
		return unix.Setxattr(upper, mark, nil, 0)
	}
	if err := unix.Removexattr(upper, mark); err != unix.ENODATA {
		return err
	}
	return nil
}

func (s *Set) mount(d *wire.Disk) error {
	slot := int(d.GetSlot())
	if slot >= wire.Slots || s.devices[slot] == "" {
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
		// A linear search for free blocks reuses those that the file has already. The last two options make the disk read-only if
		// the host fails a write, where otherwise a file would silently turn to zeros.
		kind, flags, options = "ext4", 0, "noinit_itable,no_prefetch_block_bitmaps,mb_optimize_scan=0,dioread_lock,data_err=abort"
	}
	if err := os.MkdirAll(pathOf(d), 0o755); err != nil {
		return err
	}
	if err := unix.Mount("/dev/"+s.devices[slot], pathOf(d), kind, flags, options); err != nil {
		return fmt.Errorf("mount a disk's %s, which may be damaged: %w", kind, err)
	}
	s.mounted[slot] = true
	if wire.IsWritableSlot(slot) {
		// ext4 would prepare a whole flex group's bitmaps for an allocation, and a disk is one flex group. A failure only costs time.
		_ = os.WriteFile("/sys/fs/ext4/"+s.devices[slot]+"/mb_prefetch", []byte("1"), 0)
	}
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

func mountRoot(dir string, all *wire.Disks) (fresh bool, err error) {
	// With xino, all files have one device, as they do under runc. An EROFS image's inode numbers change from start to start.
	lower, xino := []string{wire.ImagesDir + "/" + all.GetImage()}, "on"
	if all.GetImage() == "" {
		lower, xino = nil, "off"
		for _, d := range all.GetRoot()[1:] {
			lower = append(lower, pathOf(d))
		}
	}
	disk, top := pathOf(all.GetRoot()[0]), all.GetTop()
	upper, work := disk+"/upper", disk+"/work"
	_, err = os.Lstat(upper)
	fresh = errors.Is(err, fs.ErrNotExist)
	if err := errors.Join(
		mkdirIfMissing(upper, top.GetMode()&0o7777, top.GetUid(), top.GetGid()), mkdirIfMissing(work, 0o700, 0, 0), os.Mkdir(dir, 0o755),
	); err != nil {
		return false, err
	}
	// The layers may be different files at the next start, so nothing in the upper directory may refer to their inodes.
	options := fmt.Sprintf("lowerdir=%s,upperdir=%s,workdir=%s,index=off,metacopy=off,redirect_dir=off,xino=%s",
		strings.Join(lower, ":"), upper, work, xino)
	return fresh, unix.Mount("overlay", dir, "overlay", 0, options)
}

// Devices returns the device number of each mounted writable disk.
func (s *Set) Devices() (devices []uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for slot, mounted := range s.mounted {
		var st unix.Stat_t
		if mounted && wire.IsWritableSlot(slot) && unix.Stat(wire.DiskPath(slot), &st) == nil {
			devices = append(devices, st.Dev)
		}
	}
	return devices
}

// ForgetVolumes gives up the volumes of a template's container, since a clone gets its own. The clone's VM lacks every disk that
// is not part of a root.
func (s *Set) ForgetVolumes() (err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	var ofRoot [wire.Slots]bool
	for _, root := range s.roots {
		for _, d := range root {
			ofRoot[d.GetSlot()] = true
		}
		err = errors.Join(err, os.RemoveAll(pathOf(root[0])+"/"+wire.TreesOnDisk))
	}
	for slot, mounted := range s.mounted {
		if mounted && !ofRoot[slot] {
			err, s.mounted[slot] = errors.Join(err, unix.Unmount(wire.DiskPath(slot), unix.MNT_DETACH)), false
		}
	}
	return err
}

// Unmount unmounts a container's root, even after a Mount that failed part-way. If it succeeds, the slots can be reused for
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
