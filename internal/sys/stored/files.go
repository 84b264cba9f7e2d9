package stored

import (
	"crypto/rand"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/sys/filelock"
)

const scratchPrefix, removedPrefix = ".scratch-", ".removed-"

// Exists is also true for a path that cannot be examined, so that a failing disk causes an error and is not taken for empty.
func Exists(path string) bool {
	_, err := os.Lstat(path)
	return !errors.Is(err, fs.ErrNotExist)
}

// Scratch creates a hidden directory below top, for the caller to fill and pass to Publish. done deletes the directory unless
// it has been published. If the process dies first, Collect deletes it.
func Scratch(top string) (dir string, done func(), err error) {
	if err := MakeDir(top); err != nil {
		return "", nil, err
	}
	_ = Collect(top) // A failure to delete old leftovers must not block new work.
	// Collect must not see the directory before it is locked.
	unlockTop, err := filelock.Existing(top, filelock.Shared)
	if err != nil {
		return "", nil, err
	}
	defer unlockTop()
	if dir, err = os.MkdirTemp(top, scratchPrefix); err != nil {
		return "", nil, err
	}
	unlock, err := filelock.Existing(dir, filelock.Exclusive)
	if err != nil {
		return "", nil, err
	}
	return dir, func() {
		_ = os.RemoveAll(dir) // Collect tries again.
		unlock()
	}, nil
}

// Collect deletes what an interrupted Scratch or Remove has left below top.
func Collect(top string) error { return Leftovers(top, os.RemoveAll) }

// Leftovers visits each directory that Collect would delete, while holding the locks that keep other processes away from it.
func Leftovers(top string, visit func(path string) error) error {
	unlockTop, err := filelock.Existing(top, filelock.Exclusive)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	defer unlockTop()
	names, err := subdirectories(top)
	for _, name := range names {
		dir := filepath.Join(top, name)
		if strings.HasPrefix(name, scratchPrefix) {
			if unlock, busy := filelock.Existing(dir, filelock.IfFree); busy == nil {
				err = errors.Join(err, visit(dir))
				unlock()
			}
			continue
		}
		inner, listErr := subdirectories(dir)
		err = errors.Join(err, listErr)
		for _, name := range inner {
			if strings.HasPrefix(name, removedPrefix) {
				err = errors.Join(err, visit(filepath.Join(dir, name)))
			}
		}
	}
	return err
}

// Publish syncs scratch and renames it to dir, creating dir's parents with mode 0700. If dir exists, Publish fails with
// fs.ErrExist, unless replace is set: then it swaps the two directories atomically and deletes the old content.
func Publish(scratch, dir string, replace bool) error {
	err := filepath.WalkDir(scratch, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.IsDir() && !entry.Type().IsRegular() {
			return err
		}
		return Sync(path)
	})
	if err != nil {
		return err
	}
	if err := MakeDir(filepath.Dir(dir)); err != nil {
		return err
	}
	for {
		err = unix.Renameat2(unix.AT_FDCWD, scratch, unix.AT_FDCWD, dir, unix.RENAME_NOREPLACE)
		if err != unix.EEXIST || !replace {
			break
		}
		// ENOENT means that dir has just been removed, so the plain rename is tried again.
		if err = unix.Renameat2(unix.AT_FDCWD, scratch, unix.AT_FDCWD, dir, unix.RENAME_EXCHANGE); err != unix.ENOENT {
			break
		}
	}
	if err != nil {
		return &os.LinkError{Op: "rename", Old: scratch, New: dir, Err: err}
	}
	if err := Sync(filepath.Dir(dir)); err != nil {
		return err
	}
	return os.RemoveAll(scratch)
}

// Remove hides dir with an atomic rename, and then deletes it. If dir is missing, the error matches fs.ErrNotExist.
func Remove(dir string) error {
	parent := filepath.Dir(dir)
	removed := filepath.Join(parent, removedPrefix+rand.Text())
	if err := os.Rename(dir, removed); err != nil {
		return err
	}
	if err := Sync(parent); err != nil {
		return err
	}
	return os.RemoveAll(removed)
}

// MakeDir creates dir and its missing parents with mode 0700, and syncs them so that they survive a power loss.
func MakeDir(dir string) error {
	err := os.Mkdir(dir, 0o700)
	if errors.Is(err, fs.ErrNotExist) {
		if err = MakeDir(filepath.Dir(dir)); err == nil {
			err = os.Mkdir(dir, 0o700)
		}
	}
	if errors.Is(err, fs.ErrExist) {
		return nil
	} else if err != nil {
		return err
	}
	return Sync(filepath.Dir(dir))
}

// Sync makes a file's content, or a directory's entries, durable.
func Sync(path string) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(f.Sync(), f.Close())
}
