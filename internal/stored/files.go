package stored

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// ReadJSON reads a file that has a "version" field, and refuses damage or another version. A missing file matches
// fs.ErrNotExist.
func ReadJSON(path string, version int, into any) error {
	content, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	// The version comes first, because another's fields may have other types.
	var head struct{ Version *int }
	switch err = json.Unmarshal(content, &head); {
	case err != nil:
	case head.Version == nil:
		err = errors.New("it has no version")
	case *head.Version != version:
		return fmt.Errorf("%s has format version %d, and this release reads %d", path, *head.Version, version)
	default:
		err = json.Unmarshal(content, into)
	}
	if err != nil {
		return fmt.Errorf("%s is damaged: %w", path, err)
	}
	return nil
}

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
