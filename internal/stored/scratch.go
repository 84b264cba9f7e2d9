package stored

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

const scratchPrefix, removedPrefix = ".scratch-", ".removed-"

// Scratch makes a hidden directory below top, to be filled and given to Publish. done deletes it unless it has been
// published. If the process dies first, Collect does.
func Scratch(top string) (dir string, done func(), err error) {
	if err := MakeDir(top); err != nil {
		return "", nil, err
	}
	_ = Collect(top) // What cannot be deleted is no reason to refuse new work.
	// Collect must not see the directory before it is locked.
	unlockTop, err := lock(top, unix.LOCK_SH)
	if err != nil {
		return "", nil, err
	}
	defer unlockTop()
	if dir, err = os.MkdirTemp(top, scratchPrefix); err != nil {
		return "", nil, err
	}
	unlock, err := lock(dir, unix.LOCK_EX)
	if err != nil {
		return "", nil, err
	}
	return dir, func() {
		_ = os.RemoveAll(dir) // Collect tries again.
		unlock()
	}, nil
}

// Collect deletes what an interrupted Scratch or Remove has left below top.
func Collect(top string) error {
	unlockTop, err := lock(top, unix.LOCK_EX)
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
			if unlock, busy := lock(dir, unix.LOCK_EX|unix.LOCK_NB); busy == nil {
				err = errors.Join(err, os.RemoveAll(dir))
				unlock()
			}
			continue
		}
		inner, listErr := subdirectories(dir)
		err = errors.Join(err, listErr)
		for _, name := range inner {
			if strings.HasPrefix(name, removedPrefix) {
				err = errors.Join(err, os.RemoveAll(filepath.Join(dir, name)))
			}
		}
	}
	return err
}

func lock(path string, how int) (unlock func(), err error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	unlock = func() { _ = f.Close() } // Nothing was written.
	if err := unix.Flock(int(f.Fd()), how); err != nil {
		unlock()
		return nil, &fs.PathError{Op: "lock", Path: path, Err: err}
	}
	return unlock, nil
}
