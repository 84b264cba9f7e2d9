package fileserver

import (
	"errors"
	"fmt"
	"io"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/stream"
	"github.com/agentvm/agentvm/rootfs/fileserver/layer"
	"github.com/agentvm/agentvm/rootfs/fileserver/tally"
	"github.com/agentvm/agentvm/rootfs/share"
)

// server carries out the shim's commands, and owns the channels to the guest.
type server struct {
	shim    control
	counter *tally.Counter // counts the requests of both filesystems
	limits  limits
	tuner   runtimeTuner
	// refreshed carries the shim's answer to a Refresh.
	refreshed chan struct{}
	failed    chan error // the first value ends the process

	// Only serveControl uses the fields below. The images and the layers cost nothing until the shim first mentions them.
	files   *connection
	images  *connection
	layers  *layer.Server
	streams map[share.Channel]*stream.Stream
	pending []pendingShare
}

func newServer(shim control, counter *tally.Counter, l limits) *server {
	s := &server{shim: shim, counter: counter, limits: l, failed: make(chan error), streams: map[share.Channel]*stream.Stream{}}
	s.refreshed = make(chan struct{}, 1)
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
		m, fds, err := s.shim.receive()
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
		case m.Layer != nil:
			if err := s.layerServer().Add(*m.Layer, fds); err != nil {
				return err
			}
		case m.Refreshed:
			s.refreshed <- struct{}{}
		case m.Status:
			err = s.shim.send(share.Report{Layers: s.layerServer().Status()})
		case m.Save && m.Channel == share.Images:
			err = s.shim.send(useFile(fds[0], s.imageConnection().fs.saveImages))
		case m.Load && m.Channel == share.Images:
			err = s.shim.send(useFile(fds[0], s.imageConnection().restore))
		case m.Save:
			err = s.shim.send(useFile(fds[0], s.files.fs.save))
		case m.Load:
			err = s.shim.send(useFile(fds[0], s.files.restore))
		case m.Share == nil:
			if err := s.attach(m.Channel, os.NewFile(uintptr(fds[0]), "guest")); err != nil {
				return err
			}
		default:
			s.pending = append(s.pending, pendingShare{*m.Share, m.RealSource, fds[0]})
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
	if s.layers != nil {
		s.layers.Remove(name)
	}
}

// attach continues a channel's stream on a new connection.
func (s *server) attach(ch share.Channel, conn *os.File) error {
	switch {
	case s.streams[ch] != nil:
	case ch == share.Images:
		s.imageConnection()
	case ch == share.Layers:
		s.layerServer()
	default:
		return fmt.Errorf("the shim has attached the unknown channel %d", ch)
	}
	s.streams[ch].Attach(conn)
	return nil
}

func (s *server) refresh(layer string) {
	if s.shim.send(share.Report{Refresh: layer}) == nil {
		<-s.refreshed
	}
}

// layerServer returns the server of the layers, which it starts at the first call.
func (s *server) layerServer() *layer.Server {
	if s.layers == nil {
		guest := s.newStream(share.Layers)
		s.layers = layer.New(guest, layer.Options{Descriptors: "/", SetMode: withMode, NoteWork: s.tuner.noteWork, Refresh: s.refresh})
		go func() { s.failed <- fmt.Errorf("take the guest's changes: %w", s.layers.Serve(guest)) }()
	}
	return s.layers
}
