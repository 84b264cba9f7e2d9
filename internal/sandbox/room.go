package sandbox

import (
	"context"
	"maps"
	"sync"
	"time"

	"github.com/agentvm/agentvm/internal/vm"
	"github.com/agentvm/agentvm/internal/wire"
	"github.com/agentvm/agentvm/rootfs"
)

// fillRate is the fastest that a host's disk is expected to fill, in bytes a second. It sets how often the free space is read.
const fillRate = 1 << 30

// room tells the guest how much space the host has left for its disks.
type room struct {
	start sync.Once
	mu    sync.Mutex
	// told holds the free space that the guest was last told of, by slot. It is guarded by mu.
	told map[uint32]int64
}

// followRoom fills in the room of a disk that the guest is about to mount, and keeps the guest informed from then on.
func (s *Sandbox) followRoom(d *wire.Disk) {
	if d.Room = rootfs.RoomOf(string(s.machine.Disks()[d.GetSlot()])); d.Room == nil {
		return
	}
	s.room.mu.Lock()
	defer s.room.mu.Unlock()
	if s.room.told == nil {
		s.room.told = map[uint32]int64{}
	}
	s.room.told[d.GetSlot()] = d.Room.GetFree()
	s.room.start.Do(func() { go s.pollRoom(d.Room.GetFree()) })
}

func (s *Sandbox) pollRoom(free int64) {
	for {
		select {
		case <-s.life.Done():
			return
		case <-time.After(min(max(time.Duration(free/fillRate)*time.Second, time.Second), time.Minute)):
		}
		if s.primary.init.status() != Paused { // Any call lets a paused VM run.
			free = s.updateRoom(vm.Background(s.life))
		}
	}
}

// updateRoom calls the guest only if the free space has changed by more than the margin that the guest leaves. It returns the least
// free space that any disk has.
func (s *Sandbox) updateRoom(ctx context.Context) (least int64) {
	s.room.mu.Lock()
	told := maps.Clone(s.room.told)
	s.room.mu.Unlock()
	least = fillRate * 3600
	for slot, before := range told {
		path := string(s.machine.Disks()[slot])
		now := rootfs.RoomOf(path)
		if path == "" || now == nil {
			continue
		}
		least = min(least, now.GetFree())
		if change := now.GetFree() - before; max(change, -change) <= before/16+1<<20 {
			continue
		}
		if _, err := s.machine.Trees.SetRoom(ctx, &wire.Disk{Slot: slot, Room: now}); err == nil {
			s.room.mu.Lock()
			s.room.told[slot] = now.GetFree()
			s.room.mu.Unlock()
		}
	}
	return least
}

// forgetRoom is for a disk that has been detached.
func (s *Sandbox) forgetRoom(d *wire.Disk) {
	s.room.mu.Lock()
	defer s.room.mu.Unlock()
	if d != nil {
		delete(s.room.told, d.GetSlot())
	}
}
