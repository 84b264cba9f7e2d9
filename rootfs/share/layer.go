package share

import (
	"errors"
	"fmt"
	"os"
	"runtime"

	"golang.org/x/sys/unix"
)

// Layer is a host directory of which the guest keeps a copy on its own disk: a container's root, or a volume.
type Layer struct {
	// Name is the guest's name for the tree, and is what Remove takes.
	Name string
	// Source is the directory. For a root it is the mounted overlay, and Upper is the overlay's upper directory.
	Source, Upper string
	// ReadOnly refuses the guest's changes.
	ReadOnly bool
	// MaxBytes, unless it is zero, bounds the space that the guest can make the layer take.
	MaxBytes int64
	// Compare is true if the guest will start with a listing of its copy. Otherwise the host sends all that it has.
	Compare bool
	// Basis settles the differences that the listing shows.
	Basis Basis
	// MountPoints are the paths, relative to Source, at which the container mounts something. The guest is sent no change to
	// them, because replacing a mount point would detach its mount.
	MountPoints []string
	// Masked are the paths that are neither sent nor compared, with all that is below them.
	Masked []string
	// Record is a file whose modification time the server keeps at or after that of its last change to the layer. It may be nil.
	Record *os.File `json:"-"`
}

// Basis is what is known about the two copies of a layer when a guest starts.
type Basis struct {
	Winner Winner
	// Written is when a server last changed the layer, in nanoseconds. A later change was made by a user of the host.
	Written int64
	// ExtraLayers is true if the guest has read-only layers from a template, whose files the host's image lacks.
	ExtraLayers bool
}

// Winner says which copy of a layer is right where they differ.
type Winner int

const (
	// HostWins follows a clean stop.
	HostWins Winner = iota
	// GuestWins rolls the layer back to the guest's disk.
	GuestWins
	// DiskWins is for a disk that has never been written back. The host contributes only the files that the guest lacks.
	DiskWins
	// NewerWins follows a crash, after which either copy may be ahead of the other.
	NewerWins
	// NewerWinsAfterStop follows a clean stop and a reboot of the host, which may have lost what it had not yet written.
	NewerWinsAfterStop
)

// LayerStatus describes all of a server's layers.
type LayerStatus struct {
	// Pending is true if the host may have changes that the guest has not got.
	Pending bool
	// Progress rises while changes are exchanged.
	Progress uint64
	// Failure, unless it is empty, says why a layer lacks some of the guest's changes. The guest chooses the names in it.
	Failure string
}

// AddLayer gives the server a layer, which it serves on the Layers channel from then on.
func (s *Server) AddLayer(l Layer) error {
	defer runtime.KeepAlive(l.Record)
	top, err := detach(l.Source, l.ReadOnly)
	if err != nil {
		return err
	}
	defer unix.Close(top) //nolint:errcheck // The server has its own copy.
	fds := []int{top}
	if l.Upper != "" {
		upper, err := detach(l.Upper, l.ReadOnly)
		if err != nil {
			return err
		}
		defer unix.Close(upper) //nolint:errcheck // The server has its own copy.
		fds = append(fds, upper)
		s.overlays.Store(l.Name, l.Source)
	}
	if l.Record != nil {
		fds = append(fds, int(l.Record.Fd()))
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.send(Message{Layer: &l}, unix.UnixRights(fds...))
}

// refresh empties an overlay's cache of names, which takes a privilege that the server lacks. nerdctl copies files into a paused
// container through a second mount of the same directories, and the first mount does not notice that.
func (s *Server) refresh(layer string) {
	if dir, ok := s.overlays.Load(layer); ok {
		if mount, err := unix.Fspick(unix.AT_FDCWD, dir.(string), unix.FSPICK_CLOEXEC); err == nil {
			_, _ = unix.FsconfigReconfigure(mount), unix.Close(mount) // If it fails, so may the server's next write, which says why.
		}
	}
	_ = s.send(Message{Refreshed: true}, nil) // Done reports a server that has exited.
}

// detach returns a private mount of a directory alone, without the mounts below it.
func detach(dir string, readOnly bool) (int, error) {
	fd, err := Share{Source: dir}.clone()
	if err != nil {
		return -1, fmt.Errorf("open the layer %s: %w", dir, err)
	}
	if err := restrict(fd, readOnly); err != nil {
		return -1, errors.Join(fmt.Errorf("restrict the layer %s: %w", dir, err), unix.Close(fd))
	}
	return fd, nil
}

// LayerStatus first makes the server read what the host's kernel has reported, so it covers every change made before the call.
func (s *Server) LayerStatus() (LayerStatus, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	answer, err := s.exchange(Message{Status: true}, nil)
	return answer.Layers, err
}
