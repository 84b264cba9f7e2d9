package fileserver

import (
	"errors"
	"fmt"
	"io"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/stream"
	"github.com/agentvm/agentvm/rootfs/fileserver/tally"
	"github.com/agentvm/agentvm/rootfs/share"
)

// server carries out the shim's commands, and owns the channels to the guest.
type server struct {
	shim    control
	counter *tally.Counter // counts the requests of both filesystems
	limits  limits
	tuner   runtimeTuner
	failed  chan error // the first value ends the process

	// Only serveControl uses the fields below. The images and the layers cost nothing until the shim first mentions them.
	files   *connection
	images  *connection
	streams map[share.Channel]*stream.Stream
	pending []pendingShare
}

func newServer(shim control, counter *tally.Counter, l limits) *server {
	s := &server{shim: shim, counter: counter, limits: l, failed: make(chan error), streams: map[share.Channel]*stream.Stream{}}
	fs := newFilesystem("/", l)
	fs.denials = make(chan share.Denial, maxUnsentDenials)
	go func() {
		for denial := range fs.denials {
			_ = shim.send(share.Report{Denial: &denial}) // serveControl notices when the shim has exited.
		}
	}()
	s.files = s.serveFilesystem(share.Files, fs)
	return s
}

func (s *server) newStream(ch share.Channel) *stream.Stream {
	guest := stream.New()
	s.streams[ch] = guest
	s.tuner.whenIdle(guest.Trim)
	return guest
}

func (s *server) serveFilesystem(ch share.Channel, fs *filesystem) *connection {
	fs.noteWork = s.tuner.noteWork
	c := fs.connect(s.newStream(ch), s.counter)
	s.tuner.whenIdle(c.buffers.free)
	go func() { s.failed <- fmt.Errorf("serve the guest: %w", c.serve()) }()
	return c
}

// imageConnection returns the connection of the image filesystem, which it starts at the first call.
func (s *server) imageConnection() *connection {
	if s.images == nil {
		l := s.limits
		l.descriptors /= 4 // They are only a cache, and share the limit on open files with the other filesystem.
		s.images = s.serveFilesystem(share.Images, newImageFilesystem("/", l))
	}
	return s.images
}

// serveControl handles the shim's messages until the shim exits.
func (s *server) serveControl() error {
	for {
		m, fd, err := s.shim.receive()
		s.tuner.noteWork()
		switch {
		case errors.Is(err, io.EOF), errors.Is(err, unix.ECONNRESET): // ECONNRESET means that the shim left a report unread.
			return nil
		case err != nil:
			return fmt.Errorf("read from the shim: %w", err)
		case m.Rules != nil:
			if err := s.configure(*m.Rules); err != nil {
				return err
			}
			err = s.shim.send(share.Report{})
		case m.Remove != "":
			s.remove(m.Remove)
			err = s.shim.send(share.Report{})
		case m.Save && m.Channel == share.Images:
			err = s.shim.send(useFile(fd, s.imageConnection().fs.saveImages))
		case m.Load && m.Channel == share.Images:
			err = s.shim.send(useFile(fd, s.imageConnection().restore))
		case m.Save:
			err = s.shim.send(useFile(fd, s.files.fs.save))
		case m.Load:
			err = s.shim.send(useFile(fd, s.files.restore))
		case m.Share == nil:
			if err := s.attach(m.Channel, os.NewFile(uintptr(fd), "guest")); err != nil {
				return err
			}
		default:
			s.pending = append(s.pending, pendingShare{*m.Share, m.RealSource, fd})
		}
		if err != nil {
			return fmt.Errorf("answer the shim: %w", err)
		}
	}
}

// configure starts to serve the pending shares, and replaces the rules.
func (s *server) configure(rules share.Rules) error {
	var live []pendingShare
	for _, o := range s.pending {
		if !o.Image {
			live = append(live, o)
		} else if err := s.imageConnection().fs.exportImage(o); err != nil {
			return fmt.Errorf("share the image %s: %w", o.Name, err)
		}
	}
	s.pending = nil
	return s.files.fs.configure(live, rules)
}

func (s *server) remove(name string) {
	if i := slices.IndexFunc(s.pending, func(o pendingShare) bool { return o.Name == name }); i >= 0 {
		closeFD(s.pending[i].fd)
		s.pending = slices.Delete(s.pending, i, i+1)
	}
	s.files.fs.withdraw(name)
	if s.images != nil {
		s.images.fs.withdraw(name)
	}
}

// attach continues a channel's stream on a new connection.
func (s *server) attach(ch share.Channel, conn *os.File) error {
	switch {
	case s.streams[ch] != nil:
	case ch == share.Images:
		s.imageConnection()
	case ch == share.Layers:
		s.startLayers(s.newStream(ch))
	default:
		return fmt.Errorf("the shim has attached the unknown channel %d", ch)
	}
	s.streams[ch].Attach(conn)
	return nil
}

// startLayers is called once, when the shim first attaches share.Layers, and must not block. The stream outlives its connections.
// This server accepts no write-back, and tells the guest so by closing the stream.
func (s *server) startLayers(guest *stream.Stream) {
	_ = guest.Close() // It never fails.
}
