package stream

import (
	"io"
	"net"
)

// Splice copies between the stream and conn until both directions have ended, and closes both. Each direction ends by
// itself, and a failure resets conn.
func (s *Stream) Splice(conn *net.TCPConn) {
	abort := func() { _, _, _ = conn.SetLinger(0), conn.Close(), s.Close() } // Either may be closed already.
	sent := make(chan struct{})
	go func() {
		defer close(sent)
		if _, err := io.Copy(s, conn); err != nil {
			abort()
		}
		s.CloseWrite()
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
