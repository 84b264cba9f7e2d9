package stream

import (
	"io"
	"net"
	"time"
)

// Splice copies between the stream and conn until both directions have ended, and closes both. Each direction ends by
// itself, and a failure resets conn. So does a stream that brings nothing for as long as patience after
// conn's end, when its peer may have gone for good.
func (s *Stream) Splice(conn *net.TCPConn, patience time.Duration) {
	abort := func() { _, _, _ = conn.SetLinger(0), conn.Close(), s.Close() } // Either may be closed already.
	sent := make(chan struct{})
	go func() {
		defer close(sent)
		if _, err := io.Copy(s, conn); err != nil {
			abort()
		}
		s.CloseWrite()
	}()
	go func() {
		if <-sent; s.fallsSilent(patience) {
			abort()
		}
	}()
	if _, err := io.Copy(conn, s); err != nil || conn.CloseWrite() != nil {
		abort()
	}
	select {
	case <-sent:
	case <-s.done:
	}
	_ = conn.Close()
	s.update(func() { s.leaving = true })
}

// fallsSilent waits until nothing has been read for a while, or else until the stream has ended.
func (s *Stream) fallsSilent(patience time.Duration) bool {
	for before := ^uint64(0); ; {
		var read uint64
		if s.update(func() { read = s.inStart }); read == before {
			return true
		}
		before = read
		select {
		case <-s.done:
			return false
		case <-time.After(patience):
		}
	}
}
