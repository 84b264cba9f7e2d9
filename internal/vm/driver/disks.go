package driver

import (
	"context"

	"github.com/agentvm/agentvm/internal/wire"
)

// Disk is the path of a file that the guest sees as a block device. A file in a read-only slot must be readable by any user. A
// file in a writable slot is chowned to the VMM's user, so its directory must keep other users out.
type Disk string

// Disks lists the disk in each slot. An unused slot is empty.
type Disks [wire.Slots]Disk

// AttachTo attaches each disk to its slot of a VM.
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

// Rate limits a disk's bytes and operations per second, reads and writes together. Zero means no limit.
type Rate struct{ Bytes, Operations int64 }

// SlotNumbers lists the slots that a VM of this shape has.
func (s Shape) SlotNumbers() (slots []int) {
	for slot := range wire.Slots {
		if s.Slots || s.RootDisk > 0 && slot >= wire.RootSlot && slot < wire.RootSlot+wire.RootSlots {
			slots = append(slots, slot)
		}
	}
	return slots
}
