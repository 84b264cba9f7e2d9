package gateway

import (
	"errors"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/syscalls"
)

// confine leaves the process with an empty root, a user of its own, no capabilities, and IP sockets.
func confine(uid int, root string) error {
	if err := errors.Join(
		syscall.Chroot(root), syscall.Chdir("/"), syscall.Setgroups(nil), syscall.Setgid(uid), syscall.Setuid(uid),
	); err != nil {
		return err
	}
	return syscalls.Allow([]string{
		"accept4", "connect", "shutdown", "getsockopt", "setsockopt", "getsockname", "getpeername",
		"recvfrom", "sendto", "recvmsg", "sendmsg", "writev", "pipe2", "splice",
	}, unix.AF_INET, unix.AF_INET6)
}
