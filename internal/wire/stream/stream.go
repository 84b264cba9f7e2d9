// Package stream is a two-way byte stream that outlives its connections.
//
// A snapshot resets every vsock connection and drops the bytes in flight, and the host cannot half-close one.
// So a Stream keeps what it sent until the peer has consumed it, sends that again on the next connection, and
// carries EOF as a message. It always drains its connection, and never holds more than Window bytes for the
// peer, whatever the peer sends.
package stream

import (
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
	// OnUse, if it is set before any use, is called for each Write and CloseWrite, and for each Read that has data. It
	// may not block. needsPeer is true for a write, and for the read that clears a backlog behind which the peer may be waiting.
	OnUse func(needsPeer bool)

	mu      sync.Mutex
	changed sync.Cond
	link    *link
	err     error
	done    chan struct{}

	out      queue  // written, and not yet consumed by the peer
	outStart uint64 // the offset of out's first byte
	outLimit int
	outEOF   bool
	leaving  bool // close once EOF has been sent

	in      queue  // arrived, and not yet read
	inStart uint64 // the offset of in's first byte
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
	for s.in.len() == 0 {
		switch {
		case s.inEOF:
			return 0, io.EOF
		case s.err != nil:
			return 0, s.err
		}
		s.changed.Wait()
	}
	s.backlog = s.backlog || s.in.len() >= Window/2
	n := copy(p, s.in.bytes())
	s.in.drop(n)
	s.used(s.backlog && s.in.len() == 0)
	s.backlog = s.backlog && s.in.len() > 0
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
		n := min(len(p)-written, s.outLimit-s.out.len())
		if n == 0 {
			s.changed.Wait()
			continue
		}
		s.out.add(p[written : written+n])
		written += n
		if s.link != nil {
			s.link.wake.Signal()
		}
	}
	return written, nil
}

// Overdraw lets Write queue n more bytes than the window, for a writer that must finish without the peer.
func (s *Stream) Overdraw(n int) {
	s.update(func() { s.outLimit += n })
}

// Trim lets go of the room that a burst has left in the queues.
func (s *Stream) Trim() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.in, s.out = queue{buf: append([]byte(nil), s.in.bytes()...)}, queue{buf: append([]byte(nil), s.out.bytes()...)}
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
	s.out = queue{}
	close(s.done)
	if s.link != nil {
		s.link.expire()
	}
}

// queue is a FIFO of bytes that reuses its array.
type queue struct {
	buf   []byte
	start int
}

func (q *queue) len() int      { return len(q.buf) - q.start }
func (q *queue) bytes() []byte { return q.buf[q.start:] }
func (q *queue) drop(n int)    { q.start += n }

func (q *queue) add(p []byte) {
	// Sliding only when half is spent keeps the cost of a byte constant.
	if q.start >= q.len() {
		q.buf = q.buf[:copy(q.buf, q.bytes())]
		q.start = 0
	}
	q.buf = append(q.buf, p...)
}
