// Package stdio joins a process's streams to what its client named: FIFOs, a file, or a logging program.
package stdio

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire"
	"github.com/agentvm/agentvm/internal/wire/stream"
)

// Config is a process's stdio as containerd gives it. An empty name means none.
type Config struct {
	Stdin, Stdout, Stderr string
	Terminal              bool
}

// Owner is who a logging program is told that it logs for.
type Owner struct {
	ID, Namespace string
	// Patience is how long the program gets to finish, first by itself and then after SIGTERM.
	Patience time.Duration
}

// IO is the host's end of one process's stdio.
type IO struct {
	Config
	stdin *os.File
	// stdinHold keeps the FIFO from reaching EOF until CloseStdin, so that a client can leave and attach again.
	stdinHold *os.File
	outputs   [2]*output // nil where there is none
	logger    *logger

	mu      sync.Mutex
	streams []*stream.Stream
}

// Open opens the client's side, and waits for a logging program to be ready.
func Open(ctx context.Context, c Config, owner Owner) (*IO, error) {
	s := &IO{Config: c}
	if err := errors.Join(s.openOutputs(ctx, owner), s.openStdin()); err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

func (s *IO) openStdin() (err error) {
	if s.Stdin == "" {
		return nil
	}
	path := strings.TrimPrefix(s.Stdin, "fifo://")
	if s.stdin, err = os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0); err == nil && isFIFO(path) {
		s.stdinHold, err = os.OpenFile(path, os.O_WRONLY|unix.O_NONBLOCK, 0)
	}
	return err
}

func (s *IO) openOutputs(ctx context.Context, owner Owner) error {
	// As with runc, a file or a program named for stdout gets both outputs.
	names := []string{s.Stdout, s.Stderr}
	if uri, err := url.Parse(s.Stdout); err == nil {
		switch uri.Scheme {
		case "", "fifo":
		case "binary", "binary-v2":
			var pipes [2]*os.File
			if s.logger, pipes, err = startLogger(ctx, uri, owner); err == nil {
				s.outputs = [2]*output{newOutput(pipes[0]), newOutput(pipes[1])}
			}
			return err
		case "file":
			if err := os.MkdirAll(filepath.Dir(uri.Path), 0o755); err != nil {
				return err
			}
			names = []string{uri.Path, uri.Path}
		default:
			return fmt.Errorf("unknown stdio scheme %q: use fifo, file, binary or binary-v2", uri.Scheme)
		}
	}
	if s.Terminal {
		names = names[:1] // Clients name a second FIFO that they have not made.
	}
	for i, name := range names {
		if name == "" {
			continue
		}
		var err error
		if s.outputs[i], err = openOutput(strings.TrimPrefix(name, "fifo://"), strings.HasPrefix(s.Stdout, "file:")); err != nil {
			return err
		}
	}
	return nil
}

func isFIFO(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.Mode()&os.ModeNamedPipe != 0
}

// Connect starts copying to and from new streams, and returns their names for the guest.
func (s *IO) Connect(newStream func() (*stream.Stream, uint32)) *wire.Stdio {
	s.mu.Lock()
	defer s.mu.Unlock()
	open := func(channel *uint32) *stream.Stream {
		var st *stream.Stream
		st, *channel = newStream()
		s.streams = append(s.streams, st)
		return st
	}
	names := &wire.Stdio{Terminal: s.Terminal}
	if s.stdin != nil {
		to := open(&names.Stdin)
		go func() {
			_, _ = io.Copy(to, s.stdin) // A process need not read all of its input.
			to.CloseWrite()
		}()
	}
	if o := s.outputs[0]; o != nil {
		o.start(open(&names.Stdout))
	}
	if o := s.outputs[1]; s.Terminal {
		o.close()
	} else if o != nil {
		o.start(open(&names.Stderr))
	}
	return names
}

// Attached reports whether a client is reading the output from a FIFO.
func (s *IO) Attached() bool {
	return s.outputs[0].hasReader() || s.outputs[1].hasReader()
}

// CloseStdin lets the input end, once the client has closed its side too.
func (s *IO) CloseStdin() {
	_ = s.stdinHold.Close() // There may be none, or it may be closed already.
}

// Deliver waits until the client has been given all that the process wrote before it exited, or ctx ends.
func (s *IO) Deliver(ctx context.Context, exit *wire.Exit) {
	s.outputs[0].await(ctx, exit.GetStdoutBytes())
	s.outputs[1].await(ctx, exit.GetStderrBytes())
}

// End stops the streams of a process that has ended, and closes each output after what has arrived for it. A message
// goes last on the output that users see errors on.
func (s *IO) End(ctx context.Context, message string) {
	errorOutput := s.outputs[1]
	if s.Terminal {
		errorOutput, message = s.outputs[0], strings.ReplaceAll(message, "\n", "\r\n")
	}
	if message != "" {
		errorOutput.setLastWords(message)
	}
	s.closeStreams()
	for _, o := range s.outputs {
		o.finish(ctx)
	}
}

// DisconnectAtEOF closes the streams of a process that has exited, once its outputs have ended, unless ctx ends first.
func (s *IO) DisconnectAtEOF(ctx context.Context) {
	for _, o := range s.outputs {
		o.await(ctx, math.MaxUint64)
	}
	if ctx.Err() == nil {
		s.closeStreams()
	}
}

func (s *IO) closeStreams() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, st := range s.streams {
		_ = st.Close() // It never fails.
	}
}

// Close drops whatever has not been delivered, and waits for a logging program to exit. It can be repeated.
func (s *IO) Close() {
	s.closeStreams()
	s.CloseStdin()
	_ = s.stdin.Close()
	for _, o := range s.outputs {
		o.close()
	}
	s.logger.stop()
}
