package stream

import (
	"io"
	"net"
	"time"
)

// Splice copies between the stream and conn until both directions have ended, and then closes both. The directions end
// independently, and a failure resets conn. After conn's EOF, the stream's peer may have gone for good, so Splice also resets
// conn if the stream then stays idle for idleTimeout.
func (s *Stream) Splice(conn *net.TCPConn, idleTimeout time.Duration) {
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
		<-sent
		if s.waitIdle(idleTimeout) {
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
	s.update(func() { s.closeAfterEOF = true })
}

// waitIdle waits until nothing has been read for idleTimeout, and returns true, or until the stream has ended.
func (s *Stream) waitIdle(idleTimeout time.Duration) bool {
	for before := ^uint64(0); ; {
		var read uint64
		s.update(func() { read = s.inStart })
		if read == before {
			return true
		}
		before = read
		select {
		case <-s.done:
			return false
		case <-time.After(idleTimeout):
		}
	}
}
