// Package fileserver answers a guest's FUSE requests from the mounts that the shim has shared with it.
//
// Every request may be forged. The server resolves one name at a time from a descriptor, never follows a link, and
// opens nothing but regular files and directories. Should that fail, the process is confined to the same mounts.
// docs/files.md has the design.
package fileserver

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"runtime/debug"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/stream"
	"github.com/agentvm/agentvm/rootfs/fileserver/tally"
	"github.com/agentvm/agentvm/rootfs/share"
)

const (
	// guestBytesPerInode is less than an inode and its name take in the guest's cache.
	guestBytesPerInode = 1024
	maxDescriptors     = 16 << 10
	maxWatches         = 64 << 10
	maxUnsentDenials   = 256
	maxCarried         = 1 << 30
)

// Run confines this process, which must be the first of its PID namespace, and serves until the shim has gone.
func Run(uid int, guestMemory int64) error {
	log.SetOutput(io.Discard) // The FUSE library logs each bad request, as often as the guest likes.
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
		nodes:       int(guestMemory / guestBytesPerInode),
		descriptors: int(min(files.Cur/4, maxDescriptors)),
		watches:     maxWatches,
		carried:     maxCarried,
	})
	fs.denials = make(chan share.Denial, maxUnsentDenials)
	shim, err := openControl()
	if err != nil {
		return fmt.Errorf("open the shim's socket: %w", err)
	}
	go func() {
		for denial := range fs.denials {
			_ = shim.send(share.Report{Denial: &denial}) // obey notices if the shim has gone.
		}
	}()
	guest := stream.New()
	pace := new(pace)
	fs.stir = pace.stir
	c := fs.connect(guest, counter)
	pace.release = func() {
		c.spare.free()
		guest.Trim()
	}
	failed := make(chan error, 2)
	go func() { failed <- fmt.Errorf("serve the guest: %w", c.serve()) }()
	go func() { failed <- obey(shim, c, guest) }()
	return <-failed
}

// control is the socket to the shim. It is polled, because a thread that waited in it would keep the runtime's only CPU
// from the guest for some milliseconds.
type control struct{ syscall.RawConn }

func openControl() (control, error) {
	if err := unix.SetNonblock(share.ControlFD, true); err != nil {
		return control{}, err
	}
	raw, err := os.NewFile(share.ControlFD, "control").SyscallConn()
	return control{raw}, err
}

func (c control) receive() (m share.Message, fd int, err error) {
	waitErr := c.Read(func(socket uintptr) bool {
		m, fd, err = share.Receive(int(socket))
		return err != unix.EAGAIN
	})
	return m, fd, cmp.Or(waitErr, err)
}

func (c control) send(r share.Report) (err error) {
	waitErr := c.Write(func(socket uintptr) bool {
		err = r.Send(int(socket))
		return err != unix.EAGAIN
	})
	return cmp.Or(waitErr, err)
}

// obey carries out the shim's messages.
func obey(shim control, c *connection, guest *stream.Stream) error {
	fs := c.fs
	var offers []offer
	for {
		m, fd, err := shim.receive()
		fs.stir()
		switch {
		case errors.Is(err, io.EOF), errors.Is(err, unix.ECONNRESET): // The second, if it left a report unread.
			return nil
		case err != nil:
			return fmt.Errorf("read from the shim: %w", err)
		case m.Rules != nil:
			if err := fs.configure(offers, *m.Rules); err != nil {
				return err
			}
			offers, err = nil, shim.send(share.Report{})
		case m.Remove != "":
			if i := slices.IndexFunc(offers, func(o offer) bool { return o.Name == m.Remove }); i >= 0 {
				closeFD(offers[i].fd)
				offers = slices.Delete(offers, i, i+1)
			}
			fs.withdraw(m.Remove)
			err = shim.send(share.Report{})
		case m.Save:
			err = shim.send(useFile(fd, fs.save))
		case m.Load:
			err = shim.send(useFile(fd, c.resume))
		case m.Share == nil:
			guest.Attach(os.NewFile(uintptr(fd), "guest"))
		default:
			offers = append(offers, offer{*m.Share, m.RealSource, fd})
		}
		if err != nil {
			return fmt.Errorf("answer the shim: %w", err)
		}
	}
}

// useFile runs use on a file of the shim's, closes it, and returns the answer.
func useFile(fd int, use func(*os.File) error) share.Report {
	file := os.NewFile(uintptr(fd), "the saved state")
	if err := errors.Join(use(file), file.Close()); err != nil {
		return share.Report{Failure: err.Error()}
	}
	return share.Report{}
}
