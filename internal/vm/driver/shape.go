package driver

import (
	"fmt"
	"math/bits"

	"github.com/agentvm/agentvm/internal/settings"
)

const (
	minMemory = 256 << 20
	maxMemory = 1 << 40
)

// Shape is a VM's size. The boot cache keeps one snapshot per shape.
type Shape struct {
	VCPUs  int   `json:"vcpus"`
	Memory int64 `json:"memory_bytes"`
	// Slots is true for a VM that can take disks. It is optional because the block devices slow down a restore.
	Slots bool `json:"slots,omitempty"`
	// RootDisk, unless it is zero, is the size of an empty disk that the VM comes with. The boot cache keeps that disk mounted,
	// which spares a start the formatting, the mounting and most of the slots.
	RootDisk int64 `json:"root_disk_bytes,omitempty"`
}

// Fit returns the smallest shape that holds the limits plus the guest's reserve. Sizes are powers of two. Where a limit is zero,
// the size comes from unlimited.
func Fit(cpus int, memory int64, unlimited Shape) (Shape, error) {
	s := unlimited
	s.Memory = s.Memory >> 21 << 21 // The VMMs want whole huge pages.
	if cpus > 0 {
		// A CPU limit is only a ceiling, so a VM with fewer vCPUs still satisfies it.
		s.VCPUs = min(1<<bits.Len(uint(cpus-1)), settings.MaxVCPUs)
	}
	if memory > 0 {
		for s.Memory = minMemory; s.Room() < memory; s.Memory *= 2 {
			if s.Memory == maxMemory {
				return Shape{}, fmt.Errorf("a memory limit of %d MiB does not fit the largest VM, which holds %d MiB", memory>>20, s.Room()>>20)
			}
		}
	}
	return s, nil
}

// Reserve is the memory that the guest needs for itself: the kernel and its page structures, the initramfs, the
// agent with its buffers, and the free pages that keep the allocator working.
func (s Shape) Reserve() int64 {
	return 88<<20 + s.Memory/32
}

// Room is the largest memory limit that the VM holds.
func (s Shape) Room() int64 {
	return s.Memory - s.Reserve()
}

// Holds returns an error if the VM is too small for the limits.
func (s Shape) Holds(cpus int, memory int64) error {
	switch {
	case min(cpus, settings.MaxVCPUs) > s.VCPUs:
		return fmt.Errorf("%d CPUs is more than the container's VM has (%d); a VM cannot grow, so create the container again with that limit", cpus, s.VCPUs)
	case memory > s.Room():
		return fmt.Errorf("%d MiB is more than the container's VM holds (%d MiB); a VM cannot grow, so create the container again with that limit", memory>>20, s.Room()>>20)
	}
	return nil
}

// Allows returns an error if this driver cannot apply new limits to a running VM of the given shape.
func (i Info) Allows(s Shape, cpus int, memory int64) error {
	if i.GrowsMemory {
		memory = 0
	}
	return s.Holds(cpus, memory)
}
