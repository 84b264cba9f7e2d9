package fileserver

import (
	"errors"
	"fmt"
	"runtime"
	"syscall"
	"unsafe"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/sys/syscalls"
)

const (
	// effectiveCaps lets the server act for any of the guest's users. The guest's kernel checks their permissions.
	effectiveCaps = 1<<unix.CAP_CHOWN | 1<<unix.CAP_DAC_OVERRIDE | 1<<unix.CAP_FOWNER | 1<<unix.CAP_SETFCAP |
		1<<unix.CAP_SETUID | 1<<unix.CAP_SETGID
	// permittedCaps adds the right to keep set-ID bits. That right is effective only while a mode is being set, so the host's
	// kernel clears those bits from any file that the guest writes to.
	permittedCaps = effectiveCaps | 1<<unix.CAP_FSETID

	// With these securebits, both locked, a change of user keeps the capabilities, and uid 0 grants none.
	securebits = 0b1111
)

var allThreads = syscall.AllThreadsSyscall

// confine restricts the process to a root directory that contains only its descriptors, a dedicated user, the capabilities above,
// and the system calls that filterSystemCalls allows.
func confine(uid int) error {
	unix.Umask(0) // applyUmask applies the umask of the guest's caller.
	if err := enterOwnDescriptors(); err != nil {
		return fmt.Errorf("change the root: %w", err)
	}
	header, data := capabilities(effectiveCaps)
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

// enterOwnDescriptors makes /proc/self/fd the root. System calls that take only a path can then reach a file as "/N".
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
		&[2]unix.CapUserData{{Effective: effective, Permitted: permittedCaps}}
}

// withMode runs a call that sets a file's mode, with the capability to keep a setgid bit.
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

// createAs runs a call that creates a file, with the guest's caller as the thread's filesystem user and group.
func createAs(caller fuse.Owner, mode uint32, call func() error) error {
	if caller == (fuse.Owner{}) {
		return withMode(mode, call)
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	// These calls return the previous ID, and never an error.
	gid, _ := unix.SetfsgidRetGid(int(caller.Gid))
	uid, _ := unix.SetfsuidRetUid(int(caller.Uid))
	defer func() { _, _ = unix.Setfsuid(uid), unix.Setfsgid(gid) }()
	return withMode(mode, call)
}

// filterSystemCalls allows only what serving files needs: no new sockets, processes, mounts, namespaces or file handles.
func filterSystemCalls() error {
	return syscalls.Allow([]uint32{
		unix.SYS_STATX, unix.SYS_FSTAT, unix.SYS_NEWFSTATAT, unix.SYS_FSTATFS, unix.SYS_OPENAT, unix.SYS_OPENAT2,
		unix.SYS_PREAD64, unix.SYS_PWRITEV2, unix.SYS_LSEEK, unix.SYS_GETDENTS64, unix.SYS_READLINKAT, unix.SYS_MKDIRAT,
		unix.SYS_MKNODAT, unix.SYS_SYMLINKAT, unix.SYS_LINKAT, unix.SYS_UNLINKAT, unix.SYS_RENAMEAT2, unix.SYS_FCHMODAT,
		unix.SYS_FCHOWNAT, unix.SYS_UTIMENSAT, unix.SYS_FTRUNCATE, unix.SYS_FALLOCATE, unix.SYS_COPY_FILE_RANGE,
		unix.SYS_FSYNC, unix.SYS_FDATASYNC, unix.SYS_GETXATTR, unix.SYS_LISTXATTR, unix.SYS_SETXATTR, unix.SYS_REMOVEXATTR,
		unix.SYS_INOTIFY_INIT1, unix.SYS_INOTIFY_ADD_WATCH, unix.SYS_INOTIFY_RM_WATCH, unix.SYS_SETFSUID, unix.SYS_SETFSGID,
		unix.SYS_CAPGET, unix.SYS_CAPSET, unix.SYS_RECVMSG, unix.SYS_FLOCK, unix.SYS_LGETXATTR, unix.SYS_FLISTXATTR,
		unix.SYS_FGETXATTR, unix.SYS_PPOLL,
	})
}
