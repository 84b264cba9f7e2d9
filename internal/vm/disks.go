package vm

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/agentvm/agentvm/internal/vm/driver"
	"github.com/agentvm/agentvm/internal/wire"
)

// Disks returns what is in each slot.
func (m *Machine) Disks() driver.Disks {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.disks
}

// FreeSlots lists the empty slots, either the writable or the read-only ones.
func (m *Machine) FreeSlots(writable bool) (slots []int) {
	usable := m.options.Driver.Info().DiskSlots // in each half
	disks := m.Disks()
	for _, slot := range m.options.Config.Shape.SlotNumbers() {
		free := disks[slot] == "" && !slices.Contains(m.options.SpentSlots, slot)
		if free && wire.IsWritableSlot(slot) == writable && slot%(wire.Slots/2) < usable {
			slots = append(slots, slot)
		}
	}
	return slots
}

// Attach puts a file in a free slot, and returns how the guest is to find it. The caller serializes Attach and Detach.
func (m *Machine) Attach(ctx context.Context, path string, writable bool) (*wire.Disk, error) {
	free := m.FreeSlots(writable)
	if len(free) == 0 && !m.options.Config.Shape.Slots {
		return nil, errors.New("the saved VM has no room for another volume")
	} else if len(free) == 0 {
		return nil, fmt.Errorf("the VM has no room for another disk: it can have %d writable disks", m.options.Driver.Info().DiskSlots)
	}
	info, err := os.Stat(path)
	if err == nil {
		err = m.setDisk(ctx, free[0], driver.Disk(path))
	}
	if err != nil {
		return nil, err
	}
	const sector = 512
	return &wire.Disk{Slot: uint32(free[0]), Size: info.Size() / sector * sector}, nil
}

// Detach makes the VMM let go of a disk.
func (m *Machine) Detach(ctx context.Context, d *wire.Disk) error {
	return m.setDisk(ctx, int(d.GetSlot()), "")
}

func (m *Machine) setDisk(ctx context.Context, slot int, d driver.Disk) error {
	done, err := m.use()
	if err != nil {
		return err
	}
	defer done()
	defer m.run()()
	ctx, cancel := context.WithTimeout(ctx, m.callDeadline)
	defer cancel()
	if err := m.current().Attach(ctx, slot, d); err != nil {
		return err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.disks[slot] = d
	return nil
}
