// Package filelock makes processes take turns. A lock ends with its process, and its holder may remove its file.
package filelock

import (
	"context"
	"errors"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

// Lock waits for the lock at path, whose directory must exist.
func Lock(ctx context.Context, path string) (unlock func(), err error) {
	var f *os.File
	locked := make(chan error, 1)
	go func() {
		var err error
		f, err = take(path, unix.LOCK_EX)
		locked <- err
	}()
	unlock = func() { _ = f.Close() }
	select {
	case err := <-locked:
		if err != nil {
			return nil, err
		}
		return unlock, nil
	case <-ctx.Done():
		go func() { // Nothing interrupts flock, so the lock is given back when it comes.
			if <-locked == nil {
				_ = f.Close()
			}
		}()
		return nil, context.Cause(ctx)
	}
}

// Try takes the lock at path only if it is free.
func Try(path string) (unlock func(), err error) {
	f, err := take(path, unix.LOCK_EX|unix.LOCK_NB)
	if err != nil {
		return nil, err
	}
	return func() { _ = f.Close() }, nil
}

func take(path string, how int) (*os.File, error) {
	for {
		f, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600)
		if err != nil {
			return nil, err
		}
		var stat unix.Stat_t
		if err = unix.Flock(int(f.Fd()), how); err == nil {
			err = unix.Fstat(int(f.Fd()), &stat)
		}
		if err == nil && stat.Nlink > 0 { // A removed file would keep out no newcomer.
			return f, nil
		}
		_ = f.Close()
		if err != nil && !errors.Is(err, unix.EINTR) {
			return nil, &fs.PathError{Op: "lock", Path: path, Err: err}
		}
	}
}
