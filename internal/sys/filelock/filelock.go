// Package filelock provides locks between processes. A lock is released when its process exits, and its holder may remove
// the lock file.
package filelock

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// Lock waits for an exclusive lock on the file at path, which it creates if necessary. The directory must exist.
func Lock(ctx context.Context, path string) (unlock func(), err error) {
	type result struct {
		unlock func()
		err    error
	}
	locked := make(chan result)
	go func() {
		unlock, err := lock(path, os.O_RDWR|os.O_CREATE, Exclusive)
		select {
		case locked <- result{unlock, err}:
		case <-ctx.Done(): // flock cannot be interrupted, so a lock that arrives too late is released here.
			if err == nil {
				unlock()
			}
		}
	}()
	select {
	case r := <-locked:
		return r.unlock, r.err
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

// Try is like Lock, but fails instead of waiting.
func Try(path string) (unlock func(), err error) { return lock(path, os.O_RDWR|os.O_CREATE, IfFree) }

// How is the kind of a lock.
type How int

// IfFree is an exclusive lock that does not wait: if the lock is held, the error matches unix.EWOULDBLOCK.
const (
	Shared    How = unix.LOCK_SH
	Exclusive How = unix.LOCK_EX
	IfFree    How = unix.LOCK_EX | unix.LOCK_NB
)

// Existing locks a directory or file. If path is missing or is removed during the wait, the error matches fs.ErrNotExist.
func Existing(path string, how How) (unlock func(), err error) { return lock(path, os.O_RDONLY, how) }

// Within takes an exclusive lock that lasts until f is closed. It gives up after the timeout.
func Within(f *os.File, timeout time.Duration) error {
	for deadline := time.Now().Add(timeout); ; time.Sleep(time.Millisecond) {
		if err := unix.Flock(int(f.Fd()), int(IfFree)); err == nil {
			return nil
		} else if time.Now().After(deadline) {
			return &fs.PathError{Op: "lock", Path: f.Name(), Err: err}
		}
	}
}

func lock(path string, flags int, how How) (unlock func(), err error) {
	for {
		f, err := os.OpenFile(path, flags, 0o600)
		if err != nil {
			return nil, err
		}
		var stat unix.Stat_t
		if err = unix.Flock(int(f.Fd()), int(how)); err == nil {
			err = unix.Fstat(int(f.Fd()), &stat)
		}
		if err == nil && stat.Nlink > 0 { // A lock on a removed file would exclude nobody, so that case is retried.
			return func() { _ = f.Close() }, nil
		}
		_ = f.Close()
		if err != nil && !errors.Is(err, unix.EINTR) {
			return nil, &fs.PathError{Op: "lock", Path: path, Err: err}
		}
	}
}
