// Package thread runs code that changes its OS thread, for example by entering a namespace.
package thread

import (
	"errors"
	"runtime"
	"syscall"
)

// Disposable runs fn on a locked thread, which exits afterwards unless fn has restored it and called runtime.UnlockOSThread.
func Disposable(fn func() error) error {
	done := make(chan error, 1)
	go func() {
		err := errors.New("a function ended its goroutine on a locked thread")
		defer func() { done <- err }()
		runtime.LockOSThread()
		if syscall.Gettid() != syscall.Getpid() {
			err = fn()
			return
		}
		// The main thread never exits, and /proc/self shows its namespaces. Keeping it locked forces the retry onto another thread.
		defer runtime.UnlockOSThread()
		err = Disposable(fn)
	}()
	return <-done
}
