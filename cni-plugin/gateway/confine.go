package gateway

import (
	"errors"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/sys/syscalls"
)

// confine leaves the process with an empty root, an unprivileged user, no capabilities, and only IP sockets.
func confine(uid int, root string) error {
	if err := errors.Join(
		syscall.Chroot(root), syscall.Chdir("/"), syscall.Setgroups(nil), syscall.Setgid(uid), syscall.Setuid(uid),
	); err != nil {
		return err
	}
	return syscalls.Allow([]uint32{
		unix.SYS_ACCEPT4, unix.SYS_CONNECT, unix.SYS_SHUTDOWN, unix.SYS_GETSOCKOPT, unix.SYS_SETSOCKOPT, unix.SYS_GETSOCKNAME,
		unix.SYS_GETPEERNAME, unix.SYS_RECVFROM, unix.SYS_SENDTO, unix.SYS_RECVMSG, unix.SYS_SENDMSG, unix.SYS_WRITEV,
		unix.SYS_PIPE2, unix.SYS_SPLICE,
	}, unix.AF_INET, unix.AF_INET6)
}
