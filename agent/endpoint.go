package agent

import (
	"io"
	"sync"

	"github.com/agentvm/agentvm/internal/wire/stream"
)

// endpoint is a process's end of one stdio stream. After a restore, the new host's stream replaces the old stream.
type endpoint struct {
	mu      sync.Mutex // guards the fields below
	changed sync.Cond
	stream  *stream.Stream // nil while no stream is attached
	written uint64         // bytes written to the current stream
	ended   bool
}

func newEndpoint() *endpoint {
	e := &endpoint{}
	e.changed.L = &e.mu
	return e
}

func (e *endpoint) update(change func()) {
	e.mu.Lock()
	defer e.mu.Unlock()
	change()
	e.changed.Broadcast()
}

// attach switches to another stream, or to none. The caller closes the previous stream afterwards.
func (e *endpoint) attach(s *stream.Stream) {
	e.update(func() {
		e.stream, e.written = s, 0
		if e.ended && s != nil {
			s.CloseWrite()
		}
	})
}

// Read waits while no stream is attached, until closeRead is called.
func (e *endpoint) Read(p []byte) (int, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for !e.ended {
		s := e.stream
		if s == nil {
			e.changed.Wait()
			continue
		}
		e.mu.Unlock()
		n, err := s.Read(p)
		e.mu.Lock()
		if e.stream == s {
			return n, err
		}
	}
	return 0, io.EOF
}

// Write discards the data while no stream is attached.
func (e *endpoint) Write(p []byte) (n int, err error) {
	var s *stream.Stream
	e.update(func() { s = e.stream })
	if s == nil {
		return len(p), nil
	}
	n, err = s.Write(p)
	e.update(func() {
		if e.stream == s {
			e.written += uint64(n)
		} else {
			n, err = len(p), nil
		}
	})
	return n, err
}

func (e *endpoint) count() (written uint64) {
	e.update(func() { written = e.written })
	return written
}

func (e *endpoint) extendWindow(n int) {
	e.update(func() {
		if e.stream != nil {
			e.stream.ExtendWindow(n)
		}
	})
}

// closeRead makes Read return io.EOF.
func (e *endpoint) closeRead() { e.update(func() { e.ended = true }) }

// closeWrite sends EOF on the current stream, and on any later stream.
func (e *endpoint) closeWrite() {
	e.update(func() {
		e.ended = true
		if e.stream != nil {
			e.stream.CloseWrite()
		}
	})
}
