package driver

import (
	"context"

	"github.com/agentvm/agentvm/internal/wire"
)

// Disk is the path of a file that a guest has as a block device. One in a read-only slot must be readable by any user.
// One in a writable slot is given to the VMM's user, so its directory must keep others out.
type Disk string

// Disks has what is in each slot.
type Disks [wire.Slots]Disk

// AttachTo fills a VM's slots.
func (all Disks) AttachTo(ctx context.Context, vm VM) error {
	for slot, d := range all {
		if d == "" {
			continue
		}
		if err := vm.Attach(ctx, slot, d); err != nil {
			return err
		}
	}
	return nil
}

// Rate is the most that a disk does in a second, reads and writes together. Zero means no limit.
type Rate struct{ Bytes, Operations int64 }

// SlotCount is how many disks a VM of this shape can have.
func (s Shape) SlotCount() int {
	if s.Slots {
		return wire.Slots
	}
	return 0
}
