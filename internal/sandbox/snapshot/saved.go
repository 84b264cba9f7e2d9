package snapshot

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/agentvm/agentvm/internal/vm/driver"
	"github.com/agentvm/agentvm/internal/wire"
)

// Saved is an open template or checkpoint. If its name is removed or replaced meanwhile, Place either uses the original parts or
// fails.
type Saved struct {
	Manifest
	Purpose wire.Purpose
	// Title names it in messages.
	Title string

	source *os.File
	// fetch is called for each part in order.
	fetch func(ctx context.Context, p Part, to string) error
}

// Place puts the parts in the new directory dir, from which a driver can restore. The writable disk is copied to the path disk
// instead.
func (s *Saved) Place(ctx context.Context, dir, disk string) (disks driver.Disks, err error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return disks, err
	}
	for _, p := range s.Parts {
		to := filepath.Join(dir, p.Name)
		if p.writable() {
			to = disk
		}
		if err := s.fetch(ctx, p, to); err != nil {
			return disks, fmt.Errorf("%s, part %s: %w", s.Title, p.Name, err)
		}
		if info, err := os.Stat(to); err != nil || info.Size() != p.Size {
			return disks, fmt.Errorf("%s is damaged: its part %s has changed since it was saved", s.Title, p.Name)
		}
		if slot, isDisk := p.slot(); isDisk {
			disks[slot] = driver.Disk(to)
		}
	}
	return disks, nil
}

// DiskSize returns the size of the writable disk, or 0 if there is none.
func (s *Saved) DiskSize() int64 {
	if i := slices.IndexFunc(s.Parts, Part.writable); i >= 0 {
		return s.Parts[i].Size
	}
	return 0
}

// DiskSlot returns the slot of the writable disk, if there is one.
func (s *Saved) DiskSlot() (slot int) {
	if i := slices.IndexFunc(s.Parts, Part.writable); i >= 0 {
		slot, _ = s.Parts[i].slot()
	}
	return slot
}

// Close releases the source file. It can be repeated.
func (s *Saved) Close() { _ = s.source.Close() }

// modeOf lets a VMM read a part through a link or a mount. The directories that hold parts are accessible only to root.
func modeOf(p Part) os.FileMode {
	if p.writable() {
		return 0o600
	}
	return 0o444
}
