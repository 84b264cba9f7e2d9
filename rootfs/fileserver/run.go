// Package fileserver answers a guest's FUSE requests from the mounts that the shim has shared with it.
//
// Any request may be forged. The server resolves one name at a time from a descriptor, never follows a symbolic link, and opens
// only regular files and directories. As a second defence, the process is confined to the same mounts. See docs/file-server.md.
//
// A share's "top" is its topmost file or directory, and a "root" is a share that is a container's root filesystem. A "rule" is
// the name that a denial reports: a policy entry, a read-only mount or a covering mount. The empty rule allows the request.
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
	"slices"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/stream"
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
	fs := newFilesystem("/", limits{
		nodes:        int(guestMemory / guestBytesPerInode),
		descriptors:  int(min(files.Cur/4, maxDescriptors)),
		watches:      maxWatches,
		unnamedBytes: maxUnnamedBytes,
	})
	fs.denials = make(chan share.Denial, maxUnsentDenials)
	if err := unix.SetNonblock(share.ControlFD, true); err != nil {
		return fmt.Errorf("open the shim's socket: %w", err)
	}
	shim := control{os.NewFile(share.ControlFD, "control")}
	go func() {
		for denial := range fs.denials {
			_ = shim.send(share.Report{Denial: &denial}) // serveControl notices when the shim has exited.
		}
	}()
	guest := stream.New()
	tuner := new(runtimeTuner)
	fs.noteWork = tuner.noteWork
	c := fs.connect(guest, counter)
	tuner.release = func() {
		c.buffers.free()
		guest.Trim()
	}
	failed := make(chan error, 2)
	go func() { failed <- fmt.Errorf("serve the guest: %w", c.serve()) }()
	go func() { failed <- serveControl(shim, c, guest) }()
	return <-failed
}

// control is the socket to the shim. It is polled, because a thread blocked on it would keep the runtime's only CPU from the
// guest's requests for some milliseconds.
type control struct{ socket *os.File }

func (c control) receive() (m share.Message, fd int, err error) {
	raw, err := c.socket.SyscallConn()
	if err != nil {
		return m, -1, err
	}
	waitErr := raw.Read(func(socket uintptr) bool {
		m, fd, err = share.Receive(int(socket))
		return err != unix.EAGAIN
	})
	return m, fd, cmp.Or(waitErr, err)
}

func (c control) send(r share.Report) error { return json.NewEncoder(c.socket).Encode(r) }

// serveControl handles the shim's messages until the shim exits.
func serveControl(shim control, c *connection, guest *stream.Stream) error {
	fs := c.fs
	var pending []pendingShare
	for {
		m, fd, err := shim.receive()
		fs.noteWork()
		switch {
		case errors.Is(err, io.EOF), errors.Is(err, unix.ECONNRESET): // ECONNRESET means that the shim left a report unread.
			return nil
		case err != nil:
			return fmt.Errorf("read from the shim: %w", err)
		case m.Rules != nil:
			if err := fs.configure(pending, *m.Rules); err != nil {
				return err
			}
			pending, err = nil, shim.send(share.Report{})
		case m.Remove != "":
			if i := slices.IndexFunc(pending, func(o pendingShare) bool { return o.Name == m.Remove }); i >= 0 {
				closeFD(pending[i].fd)
				pending = slices.Delete(pending, i, i+1)
			}
			fs.withdraw(m.Remove)
			err = shim.send(share.Report{})
		case m.Save:
			err = shim.send(useFile(fd, fs.save))
		case m.Load:
			err = shim.send(useFile(fd, c.restore))
		case m.Share == nil:
			guest.Attach(os.NewFile(uintptr(fd), "guest"))
		default:
			pending = append(pending, pendingShare{*m.Share, m.RealSource, fd})
		}
		if err != nil {
			return fmt.Errorf("answer the shim: %w", err)
		}
	}
}

// useFile calls use on a file that the shim has passed, closes the file, and returns the answer for the shim.
func useFile(fd int, use func(*os.File) error) share.Report {
	file := os.NewFile(uintptr(fd), "the saved state")
	if err := errors.Join(use(file), file.Close()); err != nil {
		return share.Report{Failure: err.Error()}
	}
	return share.Report{}
}
