package fileserver

import (
	"errors"
	"fmt"
	"runtime"
	"syscall"
	"unsafe"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

const (
	// everyday lets the server act for any of the guest's users. The guest's kernel checks their permissions.
	everyday = 1<<unix.CAP_CHOWN | 1<<unix.CAP_DAC_OVERRIDE | 1<<unix.CAP_FOWNER | 1<<unix.CAP_SETFCAP |
		1<<unix.CAP_SETUID | 1<<unix.CAP_SETGID
	// permitted adds the right to keep set-ID bits. It is off except while a mode is set, so that the host's kernel
	// clears those bits from any file that the guest writes to.
	permitted = everyday | 1<<unix.CAP_FSETID

	// Securebits: a change of user leaves capabilities alone, and uid 0 implies none. Both are locked.
	securebits = 0b1111
)

var allThreads = syscall.AllThreadsSyscall

// confine leaves the process with a root that holds only its own descriptors, a user of its own, the capabilities
// above, and the system calls in seccomp.go.
func confine(uid int) error {
	unix.Umask(0) // The guest has applied its own.
	if err := enterOwnDescriptors(); err != nil {
		return fmt.Errorf("change the root: %w", err)
	}
	header, data := capabilities(everyday)
	var pinner runtime.Pinner
	defer pinner.Unpin()
	pinner.Pin(header)
	pinner.Pin(data)
	id := uintptr(uid)
	for _, call := range [][4]uintptr{
		{unix.SYS_PRCTL, unix.PR_SET_SECUREBITS, securebits},
		{unix.SYS_SETGROUPS},
		{unix.SYS_SETRESGID, id, id, id},
		{unix.SYS_SETRESUID, id, id, id},
		{unix.SYS_SETFSGID},
		{unix.SYS_SETFSUID},
		{unix.SYS_CAPSET, uintptr(unsafe.Pointer(header)), uintptr(unsafe.Pointer(data))},
	} {
		if _, _, errno := allThreads(call[0], call[1], call[2], call[3]); errno != 0 {
			return fmt.Errorf("drop privileges (system call %d): %w", call[0], errno)
		}
	}
	return filterSystemCalls()
}

// enterOwnDescriptors makes /proc/self/fd the root. Several calls take no descriptor, and reach a file as "/N".
func enterOwnDescriptors() error {
	context, err := unix.Fsopen("proc", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return err
	}
	defer closeFD(context)
	if err := unix.FsconfigCreate(context); err != nil {
		return err
	}
	proc, err := unix.Fsmount(context, unix.FSMOUNT_CLOEXEC, unix.MOUNT_ATTR_NOSUID|unix.MOUNT_ATTR_NODEV|unix.MOUNT_ATTR_NOEXEC)
	if err != nil {
		return err
	}
	defer closeFD(proc)
	if err := unix.Fchdir(proc); err != nil {
		return err
	}
	return errors.Join(unix.Chroot("self/fd"), unix.Chdir("/"))
}

func capabilities(effective uint32) (*unix.CapUserHeader, *[2]unix.CapUserData) {
	return &unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3},
		&[2]unix.CapUserData{{Effective: effective, Permitted: permitted}}
}

// withMode runs a call that sets a file's mode, so that a setgid bit in it is kept.
func withMode(mode uint32, call func() error) error {
	if mode&unix.S_ISGID == 0 {
		return call()
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	header, _ := capabilities(0)
	var before [2]unix.CapUserData
	if err := unix.Capget(header, &before[0]); err != nil {
		return err
	}
	during := before
	during[0].Effective |= during[0].Permitted & (1 << unix.CAP_FSETID)
	if err := unix.Capset(header, &during[0]); err != nil {
		return err
	}
	return errors.Join(call(), unix.Capset(header, &before[0]))
}

// createAs runs a call that makes a file, so that the host's kernel gives it to the guest's caller.
func createAs(caller fuse.Owner, mode uint32, call func() error) error {
	if caller == (fuse.Owner{}) {
		return withMode(mode, call)
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	// These return the value before, and no error.
	gid, _ := unix.SetfsgidRetGid(int(caller.Gid))
	uid, _ := unix.SetfsuidRetUid(int(caller.Uid))
	defer func() { _, _ = unix.Setfsuid(uid), unix.Setfsgid(gid) }()
	return withMode(mode, call)
}
