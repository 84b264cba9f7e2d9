package rootfs

import (
	"fmt"
	"io/fs"
	"path/filepath"
	"syscall"

	"github.com/agentvm/agentvm/internal/settings"
)

// The most that is copied to a guest's disk before a container can start.
const (
	maxImportBytes = 2 << 30
	maxImportFiles = 200_000
)

// CheckImport fails if a directory has too much in it to be copied to a disk of the given size before the container starts.
func CheckImport(dir, disk string, size int64) error {
	most := min(maxImportBytes, size/4)
	if room := RoomOf(disk); room != nil {
		most = min(most, room.GetFree()/4)
	}
	var bytes, files int64
	return filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || path == dir || path == disk {
			return nil // The copy reports what cannot be read.
		}
		if info, err := entry.Info(); err == nil {
			bytes += info.Sys().(*syscall.Stat_t).Blocks * 512
		}
		if files++; bytes > most || files > maxImportFiles {
			return fmt.Errorf("%s has over %s or %d files, which is too much to copy to the disk", dir, settings.Size(most), maxImportFiles)
		}
		return nil
	})
}
