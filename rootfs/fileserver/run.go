// Package fileserver answers a guest's FUSE requests from the mounts that the shim has shared with it.
//
// Any request may be forged. The server resolves one name at a time from a descriptor, never follows a symbolic link, and opens
// only regular files and directories. As a second defence, the process is confined to the same mounts. See docs/file-server.md.
//
// A share's "top" is its topmost file or directory, and a "root" is a share that is a container's root filesystem. A "rule" is
// the name that a denial reports: a policy entry, a read-only mount or a covering mount. The empty rule allows the request.
//
// Images are served by a second filesystem, on a connection of its own. See image.go.
//
// Lock order: connection.mu, then filesystem.mu.
package fileserver

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"runtime/debug"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/rootfs/fileserver/tally"
	"github.com/agentvm/agentvm/rootfs/share"
)

const (
	// guestBytesPerInode is a lower bound on the memory that an inode and its name use in the guest's cache.
	guestBytesPerInode = 1024
	maxDescriptors     = 16 << 10
	maxWatches         = 64 << 10
	maxUnsentDenials   = 256
	maxUnnamedBytes    = 1 << 30
)

// Run confines this process, which must be PID 1 of its namespace, and serves until the shim exits.
func Run(uid int, guestMemory int64) error {
	log.SetOutput(io.Discard) // The FUSE library logs each bad request, so a guest could flood the log.
	debug.SetMemoryLimit(share.Overhead(guestMemory) * 3 / 4)
	var files unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_NOFILE, &files); err != nil {
		return err
	}
	counter, err := tally.Publish()
	if err != nil {
		return fmt.Errorf("make the counter of requests: %w", err)
	}
	if err := confine(uid); err != nil {
		return fmt.Errorf("confine the process: %w", err)
	}
	if err := unix.SetNonblock(share.ControlFD, true); err != nil {
		return fmt.Errorf("open the shim's socket: %w", err)
	}
	s := newServer(control{os.NewFile(share.ControlFD, "control")}, counter, limits{
		nodes:        int(guestMemory / guestBytesPerInode),
		descriptors:  int(min(files.Cur/4, maxDescriptors)),
		watches:      maxWatches,
		unnamedBytes: maxUnnamedBytes,
	})
	go func() { s.failed <- s.serveControl() }()
	return <-s.failed
}

// control is the socket to the shim. It is polled, because a thread blocked on it would keep the runtime's only CPU from the
// guest's requests for some milliseconds.
type control struct{ socket *os.File }

func (c control) receive() (m share.Message, fds []int, err error) {
	raw, err := c.socket.SyscallConn()
	if err != nil {
		return m, nil, err
	}
	waitErr := raw.Read(func(socket uintptr) bool {
		m, fds, err = share.Receive(int(socket))
		return err != unix.EAGAIN
	})
	return m, fds, cmp.Or(waitErr, err)
}

func (c control) send(r share.Report) error { return json.NewEncoder(c.socket).Encode(r) }

// useFile calls use on a file that the shim has passed, closes the file, and returns the answer for the shim.
func useFile(fd int, use func(*os.File) error) share.Report {
	file := os.NewFile(uintptr(fd), "the saved state")
	if err := errors.Join(use(file), file.Close()); err != nil {
		return share.Report{Failure: err.Error()}
	}
	return share.Report{}
}
