// Package atomicfile replaces files atomically, so that neither a reader nor a crash ever sees a partly written file.
package atomicfile

import (
	"bytes"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
)

// Write replaces the file at path, whose directory must exist. The new file keeps the old file's owner. A program that is
// running from the old file keeps running.
func Write(path string, content io.Reader, mode fs.FileMode) error {
	f, err := os.CreateTemp(filepath.Dir(path), ".new-")
	if err != nil {
		return err
	}
	defer os.Remove(f.Name()) //nolint:errcheck // After the rename there is nothing to remove.
	_, err = io.Copy(f, content)
	if old, absent := os.Lstat(path); err == nil && absent == nil && old.Mode().IsRegular() {
		owner := old.Sys().(*syscall.Stat_t)
		err = f.Chown(int(owner.Uid), int(owner.Gid))
	}
	if err := errors.Join(err, f.Chmod(mode), f.Sync(), f.Close()); err != nil {
		return err
	}
	return os.Rename(f.Name(), path)
}

// Place is like Write, but creates a missing directory, with access for the users who may read the file.
func Place(path string, content []byte, mode fs.FileMode) error {
	dir := filepath.Dir(path)
	if err := errors.Join(os.MkdirAll(filepath.Dir(dir), 0o755), os.MkdirAll(dir, mode|mode>>2&0o111)); err != nil {
		return err
	}
	return Write(path, bytes.NewReader(content), mode)
}
