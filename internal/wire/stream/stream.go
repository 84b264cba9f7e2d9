// Package stream is a two-way byte stream that outlives its connections.
//
// A snapshot resets every vsock connection and drops the bytes in flight, and the host cannot half-close one.
// So a Stream keeps what it sent until the peer has consumed it, sends that again on the next connection, and
// carries EOF as a message. It always drains its connection, and never holds more than Window bytes for the
// peer, whatever the peer sends.
package stream

import (
	"bytes"
	"errors"
	"io"
	"sync"
)

// Window is how far a writer may run ahead of the peer's reader.
const Window = 512 << 10

var (
	// ErrClosed means that one side called Close. Bytes that had arrived are read first.
	ErrClosed = errors.New("stream closed")
	// ErrProtocol means that the peer broke the framing or the window. The stream is dead.
	ErrProtocol = errors.New("stream protocol violation")
)

// Stream is one end. Without a connection, reads and writes wait for Attach. Methods may be called concurrently,
// but concurrent Writes may interleave.
type Stream struct {
	// OnUse is called for each Write and CloseWrite, and for each Read that returns data. It must be set before any use, and must
	// not block. needsPeer is true for a write, and for the read that clears a backlog on which the peer may be waiting.
	OnUse func(needsPeer bool)

	mu      sync.Mutex // guards the fields below
	changed sync.Cond
	link    *link
	err     error
	done    chan struct{}

	out           bytes.Buffer // written, and not yet consumed by the peer
	outStart      uint64       // the offset of out's first byte
	outLimit      int
	outEOF        bool
	closeAfterEOF bool // close once EOF has been sent

	in      bytes.Buffer // arrived, and not yet read
	inStart uint64       // the offset of in's first byte
	inEOF   bool
	backlog bool // whether in has been half full since it was last empty
}

// New returns a stream with no connection.
func New() *Stream {
	s := &Stream{outLimit: Window, done: make(chan struct{})}
	s.changed.L = &s.mu
	return s
}

// Read returns io.EOF after the peer's CloseWrite.
func (s *Stream) Read(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for s.in.Len() == 0 {
		switch {
		case s.inEOF:
			return 0, io.EOF
		case s.err != nil:
			return 0, s.err
		}
		s.changed.Wait()
	}
	s.backlog = s.backlog || s.in.Len() >= Window/2
	n := copy(p, s.in.Next(len(p)))
	s.used(s.backlog && s.in.Len() == 0)
	s.backlog = s.backlog && s.in.Len() > 0
	s.inStart += uint64(n)
	if s.link != nil && s.ackDue(s.link) {
		s.link.wake.Signal()
	}
	return n, nil
}

// Write queues p, and blocks while the peer is a window behind.
func (s *Stream) Write(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.used(true)
	written := 0
	for written < len(p) {
		switch {
		case s.err != nil:
			return written, s.err
		case s.outEOF:
			return written, io.ErrClosedPipe
		}
		n := min(len(p)-written, s.outLimit-s.out.Len())
		if n == 0 {
			s.changed.Wait()
			continue
		}
		s.out.Write(p[written : written+n])
		written += n
		if s.link != nil {
			s.link.wake.Signal()
		}
	}
	return written, nil
}

// ExtendWindow lets Write queue n more bytes than Window, for a writer that must finish without waiting for the peer.
func (s *Stream) ExtendWindow(n int) {
	s.update(func() { s.outLimit += n })
}

// Trim frees the spare capacity that a burst has left in the buffers.
func (s *Stream) Trim() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.in, s.out = *bytes.NewBuffer(append([]byte(nil), s.in.Bytes()...)), *bytes.NewBuffer(append([]byte(nil), s.out.Bytes()...))
}

// CloseWrite sends EOF after what has been written.
func (s *Stream) CloseWrite() {
	s.update(func() {
		s.used(true)
		s.outEOF = true
	})
}

func (s *Stream) used(needsPeer bool) {
	if s.OnUse != nil && s.err == nil {
		s.OnUse(needsPeer)
	}
}

// Close ends the stream on both sides, and drops what has not been sent. It does not block.
func (s *Stream) Close() error {
	s.update(func() { s.fail(ErrClosed) })
	return nil
}

// Done is closed when either side has closed the stream, or the peer has broken the protocol.
func (s *Stream) Done() <-chan struct{} {
	return s.done
}

// update changes the state and wakes everything that waits on it.
func (s *Stream) update(change func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change()
	s.changed.Broadcast()
	if s.link != nil {
		s.link.wake.Signal()
	}
}

func (s *Stream) fail(err error) {
	if s.err != nil {
		return
	}
	s.err = err
	s.out = bytes.Buffer{}
	close(s.done)
	if s.link != nil {
		s.link.expire()
	}
}
