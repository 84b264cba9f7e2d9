// Package stdio copies a process's streams between the guest and files on the host, and tracks how much output was delivered.
package stdio

import (
	"context"
	"io"
	"math"
	"os"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire"
	"github.com/agentvm/agentvm/internal/wire/stream"
)

// Names are a process's streams as its client named them.
type Names struct{ Stdin, Stdout, Stderr string }

// IO is the host's end of one process's stdio. Its zero value has no streams.
type IO struct {
	Names    Names
	Terminal bool
	// AfterClose, unless it is nil, is called at the end of each Close.
	AfterClose func()

	stdin *os.File
	// stdinHold keeps a FIFO from reaching EOF until CloseStdin, so that a client can leave and attach again.
	stdinHold *os.File
	outputs   [2]*output // stdout and stderr, each nil if absent

	mu      sync.Mutex
	streams []*stream.Stream // guarded by mu
}

// FromFiles returns an IO that owns the files. Any of them may be nil.
func FromFiles(stdin, stdout, stderr *os.File, terminal bool) *IO {
	s := &IO{Terminal: terminal, stdin: stdin}
	for i, to := range []*os.File{stdout, stderr} {
		if to != nil {
			s.outputs[i] = newOutput(to)
		}
	}
	return s
}

// OpenStdin reads the input from a file or FIFO.
func (s *IO) OpenStdin(path string) (err error) {
	if s.stdin, err = os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0); err == nil && isFIFO(path) {
		s.stdinHold, err = os.OpenFile(path, os.O_WRONLY|unix.O_NONBLOCK, 0)
	}
	return err
}

// OpenOutputs opens files or FIFOs to append the outputs to. An empty path means no such output.
func (s *IO) OpenOutputs(stdout, stderr string, create bool) (err error) {
	if s.Terminal {
		stderr = "" // Clients name a second FIFO that they have not created.
	}
	for i, path := range []string{stdout, stderr} {
		if path != "" && err == nil {
			s.outputs[i], err = openOutput(path, create)
		}
	}
	return err
}

func isFIFO(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.Mode()&os.ModeNamedPipe != 0
}

// Connect starts copying to and from new streams, and returns their channels for the guest.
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

// Deliver waits until the client has received all that the process wrote before it exited, or ctx ends.
func (s *IO) Deliver(ctx context.Context, exit *wire.Exit) (complete bool) {
	complete = s.outputs[0].await(ctx, exit.GetStdoutBytes())
	return s.outputs[1].await(ctx, exit.GetStderrBytes()) && complete
}

// End stops the streams of a process that has ended, and closes each output once the bytes that arrived are written. A non-empty
// message is appended to stderr, or to the terminal.
func (s *IO) End(ctx context.Context, message string) {
	errorOutput := s.outputs[1]
	if s.Terminal {
		errorOutput, message = s.outputs[0], strings.ReplaceAll(message, "\n", "\r\n")
	}
	if message != "" {
		errorOutput.setFinalMessage(message)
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

// Close drops whatever has not been delivered. It can be repeated.
func (s *IO) Close() {
	s.closeStreams()
	s.CloseStdin()
	_ = s.stdin.Close()
	for _, o := range s.outputs {
		o.close()
	}
	if s.AfterClose != nil {
		s.AfterClose()
	}
}
