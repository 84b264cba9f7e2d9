package disks

import (
	"fmt"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire"
)

const (
	// journalSize is the largest journal that the host makes. Files cannot reuse its part of the disk's file.
	journalSize = 64 << 20
	// minReserve is the number of blocks that ext4 keeps for itself by default.
	minReserve = 4096
)

// SetRoom makes a disk's free space follow the host's, so that the workload gets ENOSPC before the host fails a write. If the disk
// is written back, each byte takes room twice, and backlog bytes have yet to take it the second time.
func (s *Set) SetRoom(d *wire.Disk, writtenBack bool, backlog int64) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.setRoom(d, writtenBack, backlog)
}

func (s *Set) setRoom(d *wire.Disk, writtenBack bool, backlog int64) error {
	if d.GetRoom() == nil || d.GetSlot() >= wire.Slots || !s.mounted[d.GetSlot()] {
		return nil
	}
	var disk unix.Statfs_t
	if err := unix.Statfs(pathOf(d), &disk); err != nil {
		return err
	}
	allocated, free := d.GetRoom().GetAllocated(), d.GetRoom().GetFree()
	if writtenBack {
		free = (free - backlog) / 2
	}
	room := max(allocated-journalSize-allocated/128, 0) + max(free-free/16, 0)
	reserve := max(int64(disk.Blocks)-room/disk.Bsize, min(minReserve, int64(disk.Blocks)/50))
	path := "/sys/fs/ext4/" + s.devices[d.GetSlot()] + "/reserved_clusters"
	if err := os.WriteFile(path, []byte(strconv.FormatInt(reserve, 10)), 0); err != nil {
		return fmt.Errorf("limit a disk to the host's free space: %w", err)
	}
	return nil
}

// flushes returns how often the guest has asked for a disk's writes to be made durable, as text.
func (s *Set) flushes(slot uint32) string {
	const flushField = 15
	stat, _ := os.ReadFile("/sys/block/" + s.devices[slot] + "/stat")
	if fields := strings.Fields(string(stat)); len(fields) > flushField {
		return fields[flushField]
	}
	return ""
}

// CanAbandon reports whether the only writable disk is a disposable root to which nothing has been synced. The host's copy then
// promises as much as the disk does, and syncing the disk would only delay the exit.
func (s *Set) CanAbandon() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.flushesAtStart != "" && s.flushesAtStart == s.flushes(wire.RootSlot)
}
