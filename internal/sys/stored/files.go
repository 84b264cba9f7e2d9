package stored

import (
	"crypto/rand"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// Publish makes scratch durable and moves it to dir, whose parents it makes for root alone. It fails with fs.ErrExist
// if dir exists, unless replace is set: then the two are swapped in one step, and the old one is deleted.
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
		// ENOENT means that the old one has just been removed.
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

// Remove takes dir away in one step, and then deletes it. A missing one matches fs.ErrNotExist.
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

// MakeDir makes dir and its missing parents, for root alone, so that they survive a power loss.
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
