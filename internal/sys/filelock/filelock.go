// Package filelock makes processes take turns. A lock ends with its process, and its holder may remove its file.
package filelock

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// Lock waits for the lock at path, whose directory must exist.
func Lock(ctx context.Context, path string) (unlock func(), err error) {
	var f *os.File
	locked := make(chan error, 1)
	go func() {
		var err error
		f, err = take(path, Exclusive)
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
	f, err := take(path, IfFree)
	if err != nil {
		return nil, err
	}
	return func() { _ = f.Close() }, nil
}

// How is the kind of a lock.
type How int

// Only IfFree does not wait. It is exclusive, and its failure matches unix.EWOULDBLOCK.
const (
	Shared    How = unix.LOCK_SH
	Exclusive How = unix.LOCK_EX
	IfFree    How = unix.LOCK_EX | unix.LOCK_NB
)

// Existing locks a directory or file. One that is missing, or is removed meanwhile, matches fs.ErrNotExist.
func Existing(path string, how How) (unlock func(), err error) {
	f, err := open(path, os.O_RDONLY, how)
	if err != nil {
		return nil, err
	}
	return func() { _ = f.Close() }, nil
}

// Within locks an open file until that is closed, and gives up after a time.
func Within(f *os.File, patience time.Duration) error {
	for deadline := time.Now().Add(patience); ; time.Sleep(time.Millisecond) {
		if err := unix.Flock(int(f.Fd()), int(IfFree)); err == nil {
			return nil
		} else if time.Now().After(deadline) {
			return &fs.PathError{Op: "lock", Path: f.Name(), Err: err}
		}
	}
}

func take(path string, how How) (*os.File, error) { return open(path, os.O_RDWR|os.O_CREATE, how) }

func open(path string, flags int, how How) (*os.File, error) {
	for {
		f, err := os.OpenFile(path, flags, 0o600)
		if err != nil {
			return nil, err
		}
		var stat unix.Stat_t
		if err = unix.Flock(int(f.Fd()), int(how)); err == nil {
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
