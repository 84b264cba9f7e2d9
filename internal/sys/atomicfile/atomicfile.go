// Package atomicfile replaces files so that no reader, and no crash, finds a part of one.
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

// Write replaces the file at path, whose directory must exist. A file that was there passes on its owner. A program
// that runs from it goes on running.
func Write(path string, content io.Reader, mode fs.FileMode) error {
	f, err := os.CreateTemp(filepath.Dir(path), ".new-")
	if err != nil {
		return err
	}
	defer os.Remove(f.Name()) //nolint:errcheck // It is gone once it has been renamed.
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

// Place is Write for a file whose directory may be missing. It makes that for those who may read the file.
func Place(path string, content []byte, mode fs.FileMode) error {
	dir := filepath.Dir(path)
	if err := errors.Join(os.MkdirAll(filepath.Dir(dir), 0o755), os.MkdirAll(dir, mode|mode>>2&0o111)); err != nil {
		return err
	}
	return Write(path, bytes.NewReader(content), mode)
}
