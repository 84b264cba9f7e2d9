package rootfs

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/sys/stored"
	"github.com/agentvm/agentvm/rootfs/share"
)

const (
	recordVersion = 1
	// recordSize is the least size of a record, so that it can be rewritten on a full disk.
	recordSize = 4096
)

// ErrDiskInUse means that another sandbox has the record open.
var ErrDiskInUse = errors.New("another sandbox is using the disk")

// Record is a file beside a disk that is written back. It tells the next start which copy of the files to believe. Its
// modification time is share.Basis.Written. It is never synced, so a power loss may leave it out of date. That is why a
// record from an earlier boot never leads to share.HostWins. The methods accept nil.
type Record struct {
	// Basis is what the record said when it was opened, and HasRun is true if the container had been started before.
	Basis   share.Basis
	HasRun  bool
	file    *os.File
	content recordContent
}

type recordContent struct {
	Version int `json:"version"`
	// Complete is true if the host's copy had all of the guest's files when the guest stopped.
	Complete bool `json:"complete"`
	// Boot is the ID of the host's boot during which the record was written.
	Boot    string `json:"boot"`
	Started bool   `json:"started"`
	// Volumes are the directories in wire.TreesOnDisk that were in step with the host when the guest last started.
	Volumes []string `json:"volumes,omitempty"`
}

// recordOf returns the path of a disk's record. No directory has two disks.
func recordOf(disk string) string {
	return filepath.Join(filepath.Dir(disk), "agentvm-write-back.json")
}

func bootID() string {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id") // Without it, every boot looks the same.
	return string(bytes.TrimSpace(id))
}

// OpenRecord opens or creates the record of a disk. Call it before the disk is created.
func OpenRecord(disk string) (_ *Record, err error) {
	f, err := os.OpenFile(recordOf(disk), os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	r := &Record{file: f}
	defer func() {
		if err != nil {
			r.Close()
		}
	}()
	if unix.Flock(int(f.Fd()), unix.LOCK_EX|unix.LOCK_NB) == unix.EWOULDBLOCK {
		return nil, ErrDiskInUse
	}
	info, err := f.Stat()
	if err != nil {
		return nil, err
	}
	text, err := io.ReadAll(f)
	if err != nil {
		return nil, err
	}
	content := &r.content
	unreadable := stored.Decode(f.Name(), text, recordVersion, content)
	if errors.Is(unreadable, stored.ErrVersion) {
		return nil, unreadable
	}
	r.HasRun, r.Basis.Written = content.Started, info.ModTime().UnixNano()
	switch {
	case !stored.Exists(disk):
		content.Volumes = nil
		return r, r.write(true)
	case unreadable != nil:
		r.Basis.Winner = share.DiskWins
	case content.Boot != bootID() && content.Complete:
		r.Basis.Winner = share.NewerWinsAfterStop
	case !content.Complete:
		r.Basis.Winner = share.NewerWins
	}
	return r, nil
}

// File is for share.Layer.Record.
func (r *Record) File() *os.File {
	if r == nil {
		return nil
	}
	return r.file
}

// MarkRunning is called once the two copies are the same, before the workload can change either.
func (r *Record) MarkRunning(volumes []string) error {
	if r == nil {
		return nil
	}
	r.content.Started, r.content.Volumes = true, volumes
	return r.write(false)
}

// Volumes returns what MarkRunning was last given.
func (r *Record) Volumes() []string {
	if r == nil {
		return nil
	}
	return r.content.Volumes
}

// Clear makes the disk win at the next start, and keeps the files that only the host has.
func (r *Record) Clear() error {
	if r == nil {
		return nil
	}
	return r.file.Truncate(0)
}

// MarkComplete is called once the guest has stopped, if the host has all of its files.
func (r *Record) MarkComplete() error { return r.write(true) }

func (r *Record) write(complete bool) error {
	if r == nil {
		return nil
	}
	r.content.Version, r.content.Complete, r.content.Boot = recordVersion, complete, bootID()
	text, _ := json.Marshal(r.content) // Its types cannot fail.
	n, err := r.file.WriteAt(fmt.Appendf(nil, "%-*s\n", recordSize-1, text), 0)
	if err != nil {
		return err
	}
	return r.file.Truncate(int64(n))
}

// Close can be repeated.
func (r *Record) Close() {
	if r != nil {
		_ = unix.Flock(int(r.file.Fd()), unix.LOCK_UN) // The file server may have the file open for a moment longer.
		_ = r.file.Close()
	}
}
