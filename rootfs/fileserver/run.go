// Package fileserver answers a guest's FUSE requests from the mounts that the shim has shared with it.
//
// Every request may be forged. The server resolves one name at a time from a descriptor, never follows a link, and
// opens nothing but regular files and directories. Should that fail, the process is confined to the same mounts.
// docs/files.md has the design.
package fileserver

import (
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
	go func() {
		for denial := range fs.denials {
			_ = share.Report{Denial: &denial}.Send(share.ControlFD) // obey notices if the shim has gone.
		}
	}()
	guest := stream.New()
	c := fs.connect(guest, counter)
	failed := make(chan error, 2)
	go func() { failed <- fmt.Errorf("serve the guest: %w", c.serve()) }()
	go func() { failed <- obey(c, guest) }()
	return <-failed
}

// obey carries out the shim's messages.
func obey(c *connection, guest *stream.Stream) error {
	fs := c.fs
	var offers []offer
	for {
		m, fd, err := share.Receive(share.ControlFD)
		switch {
		case errors.Is(err, io.EOF), errors.Is(err, unix.ECONNRESET): // The second, if it left a report unread.
			return nil
		case err != nil:
			return fmt.Errorf("read from the shim: %w", err)
		case m.Protect != nil:
			if err := fs.configure(offers, *m.Protect); err != nil {
				return err
			}
			offers, err = nil, share.Report{}.Send(share.ControlFD)
		case m.Remove != "":
			if i := slices.IndexFunc(offers, func(o offer) bool { return o.Name == m.Remove }); i >= 0 {
				closeFD(offers[i].fd)
				offers = slices.Delete(offers, i, i+1)
			}
			fs.withdraw(m.Remove)
			err = share.Report{}.Send(share.ControlFD)
		case m.Save:
			err = useFile(fd, fs.save).Send(share.ControlFD)
		case m.Load:
			err = useFile(fd, c.resume).Send(share.ControlFD)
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
