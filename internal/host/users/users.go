// Package users gives each host process of a sandbox a uid that no other sandbox is using.
package users

import (
	"runtime"
	"sync"

	"golang.org/x/sys/unix"
)

// Role is the first uid for one kind of process. systemd leaves the range from 0x70000000 unassigned.
type Role int

// The roles are 2^22 apart, which is the kernel's limit on process IDs.
const (
	VMM Role = 0x70000000 + iota<<22
	FileServer
	Anchor
	Gateway
)

// Set is one sandbox's offset into the range of each role.
type Set int

// Reserve returns a set that stays the caller's until release is called or the process dies. The set is the ID of a thread
// that sleeps until then, so the kernel keeps it unique among all processes, with no lock file to clean up.
func Reserve() (s Set, release func()) {
	reserved, released := make(chan Set), make(chan struct{})
	go func() {
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		reserved <- Set(unix.Gettid())
		<-released
	}()
	return <-reserved, sync.OnceFunc(func() { close(released) })
}

// UID is the user and group of the sandbox's process in a role.
func (s Set) UID(role Role) int { return int(role) + int(s) }

// Contains reports whether uid is the sandbox's in any role.
func (s Set) Contains(uid int) bool {
	return uid == s.UID(VMM) || uid == s.UID(FileServer) || uid == s.UID(Anchor) || uid == s.UID(Gateway)
}
