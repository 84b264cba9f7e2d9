package agent

import (
	"io"
	"sync"

	"github.com/agentvm/agentvm/internal/wire/stream"
)

// joint is a process's end of one stream, which a new host replaces by one of its own.
type joint struct {
	mu      sync.Mutex
	changed sync.Cond
	stream  *stream.Stream // nil while there is none
	written uint64         // to that stream
	ended   bool
}

func newJoint() *joint {
	j := &joint{}
	j.changed.L = &j.mu
	return j
}

func (j *joint) update(change func()) {
	j.mu.Lock()
	defer j.mu.Unlock()
	change()
	j.changed.Broadcast()
}

// join comes before the last stream is closed.
func (j *joint) join(s *stream.Stream) {
	j.update(func() {
		if j.stream, j.written = s, 0; j.ended && s != nil {
			s.CloseWrite()
		}
	})
}

// Read waits while there is no stream, until end.
func (j *joint) Read(p []byte) (int, error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	for !j.ended {
		s := j.stream
		if s == nil {
			j.changed.Wait()
			continue
		}
		j.mu.Unlock()
		n, err := s.Read(p)
		if j.mu.Lock(); j.stream == s {
			return n, err
		}
	}
	return 0, io.EOF
}

// Write drops what has no stream to go to.
func (j *joint) Write(p []byte) (n int, err error) {
	var s *stream.Stream
	if j.update(func() { s = j.stream }); s == nil {
		return len(p), nil
	}
	n, err = s.Write(p)
	j.update(func() {
		if j.stream == s {
			j.written += uint64(n)
		} else {
			n, err = len(p), nil
		}
	})
	return n, err
}

func (j *joint) count() (written uint64) {
	j.update(func() { written = j.written })
	return written
}

func (j *joint) overdraw(n int) {
	j.update(func() {
		if j.stream != nil {
			j.stream.Overdraw(n)
		}
	})
}

// end is for an input.
func (j *joint) end() { j.update(func() { j.ended = true }) }

// closeWrite is for an output.
func (j *joint) closeWrite() {
	j.update(func() {
		if j.ended = true; j.stream != nil {
			j.stream.CloseWrite()
		}
	})
}
