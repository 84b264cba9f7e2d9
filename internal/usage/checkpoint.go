package usage

import (
	"encoding/json"
	"errors"
	"fmt"
	"hash/fnv"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/stored"
)

const checkpointSuffix, partSuffix = ".json", ".part"

// Checkpoint is a run's state at one moment.
type Checkpoint struct {
	Version int `json:"version"`
	// Total is all that the run has used.
	Total    Amounts `json:"total"`
	Resident int64   `json:"resident_bytes"`
	Stored   int64   `json:"snapshot_bytes"`
	// Records are the records that were not yet in the ledger. There is at least one.
	Records []Record `json:"records"`
}

// Current returns the record that was still open.
func (c Checkpoint) Current() Record { return c.Records[len(c.Records)-1] }

func (c Checkpoint) age() float64 { return c.Total.RunningSeconds + c.Total.SuspendedSeconds }

// write replaces the run's checkpoint in dir. The temporary file has a fixed name, so that removeRun finds it after a crash.
func (c Checkpoint) write(dir string, durably bool) error {
	content, err := json.Marshal(c)
	if err != nil {
		return err
	}
	path := filepath.Join(dir, c.Current().Run)
	if err = os.WriteFile(path+partSuffix, content, 0o600); err == nil && durably {
		err = stored.Sync(path + partSuffix)
	}
	if err != nil {
		return err
	}
	if err := os.Rename(path+partSuffix, path+checkpointSuffix); err != nil || !durably {
		return err
	}
	return stored.Sync(dir)
}

// store is a node's usage directories. Each run has a recent checkpoint in the run directory, which is in memory and so cheap to
// write each second, and an older, durable checkpoint in the state directory.
type store struct{ ledger, recent, durable string }

func storeOf(node settings.Node) store {
	top := filepath.Join(node.StateDir, "usage")
	return store{ledger: top, recent: filepath.Join(node.RunDir, "usage"), durable: filepath.Join(top, "open")}
}

// lockOf returns the byte of the recent directory that a run's meter locks. Unlike a lock file, it needs no space or removal.
func lockOf(run string, kind int16) *unix.Flock_t {
	hash := fnv.New64a()
	hash.Write([]byte(run))
	return &unix.Flock_t{Type: kind, Start: int64(hash.Sum64() >> 2), Len: 1}
}

func (s store) openLocks() (*os.File, error) {
	if err := os.MkdirAll(s.recent, 0o700); err != nil {
		return nil, err
	}
	return os.Open(s.recent)
}

// markLive marks a run as live until the returned file is closed.
func (s store) markLive(run string) (*os.File, error) {
	locks, err := s.openLocks()
	if err != nil {
		return nil, err
	}
	if err := unix.FcntlFlock(locks.Fd(), unix.F_OFD_SETLK, lockOf(run, unix.F_RDLCK)); err != nil {
		return nil, errors.Join(&fs.PathError{Op: "lock", Path: s.recent, Err: err}, locks.Close())
	}
	return locks, nil
}

// splitRuns sorts the runs into those whose meter still holds its lock, and those whose meter has died.
func (s store) splitRuns() (live, dead []string, err error) {
	runs, err := s.runs()
	locks, openErr := os.Open(s.recent)
	if errors.Is(openErr, fs.ErrNotExist) {
		return nil, runs, err
	} else if openErr != nil {
		return nil, nil, openErr
	}
	defer locks.Close() //nolint:errcheck // It is a directory.
	for _, run := range runs {
		// A run counts as live when in doubt, because recovering a live run would cut its record short.
		if lock := lockOf(run, unix.F_WRLCK); unix.FcntlFlock(locks.Fd(), unix.F_OFD_GETLK, lock) != nil || lock.Type != unix.F_UNLCK {
			live = append(live, run)
		} else {
			dead = append(dead, run)
		}
	}
	return live, dead, err
}

// runs lists the runs that have a checkpoint, even a partly written checkpoint.
func (s store) runs() (runs []string, err error) {
	recent, recentErr := namesIn(s.recent)
	durable, durableErr := namesIn(s.durable)
	for _, name := range append(recent, durable...) {
		if suffix := filepath.Ext(name); suffix == checkpointSuffix || suffix == partSuffix {
			runs = append(runs, strings.TrimSuffix(name, suffix))
		}
	}
	slices.Sort(runs)
	return slices.Compact(runs), errors.Join(recentErr, durableErr)
}

// load returns the later of a run's two checkpoints. The result has no records if neither can be read.
func (s store) load(run string) (latest Checkpoint, err error) {
	for _, dir := range []string{s.durable, s.recent} {
		var c Checkpoint
		path := filepath.Join(dir, run+checkpointSuffix)
		switch readErr := stored.ReadJSON(path, formatVersion, &c); {
		case errors.Is(readErr, fs.ErrNotExist):
		case readErr != nil:
			err = readErr
		case len(c.Records) == 0:
			err = fmt.Errorf("%s is damaged: it has no records", path)
		case c.age() >= latest.age():
			latest = c
		}
	}
	if latest.Records != nil {
		return latest, nil
	}
	return latest, err
}

// filesOf lists the files that a run can have, the older first.
func (s store) filesOf(run string) (paths []string) {
	for _, dir := range []string{s.durable, s.recent} {
		paths = append(paths, filepath.Join(dir, run+partSuffix), filepath.Join(dir, run+checkpointSuffix))
	}
	return paths
}

// removeRun removes a run's checkpoints, the older first, so that an interruption cannot leave only stale data.
func (s store) removeRun(run string) error {
	for _, path := range s.filesOf(run) {
		if err := unix.Unlink(path); err != nil && err != unix.ENOENT {
			return &fs.PathError{Op: "remove", Path: path, Err: err}
		}
	}
	return nil
}
