package stored

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/agentvm/agentvm/internal/sys/filelock"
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

// Leftovers visits what Collect deletes, at a time when nothing else uses it.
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
