package stream

import (
	"bufio"
	"encoding/binary"
	"io"
	"runtime"
	"slices"
	"sync"
	"time"
)

// A frame is a kind (1 byte), an offset (8), a payload length (4) and the payload.
const (
	kindData  = iota + 1 // the payload belongs at the offset
	kindEOF              // the stream ends at the offset
	kindAck              // the sender has consumed everything before the offset
	kindClose            // the sender has closed the stream

	headerSize = 13
	maxPayload = 64<<10 - headerSize // a frame fits one vsock packet

	// ackEvery keeps acknowledgements out of small exchanges, where they would double the number of packets.
	ackEvery = Window / 4

	// closeGrace is how long a closed stream keeps trying to send kindClose to a peer that does not read.
	closeGrace = 5 * time.Second
)

// link is one connection, and what has been sent on it. Its fields are guarded by Stream.mu.
type link struct {
	conn    io.ReadWriteCloser
	wake    sync.Cond
	sent    uint64
	acked   uint64
	sentEOF bool
}

func (l *link) expire() {
	time.AfterFunc(closeGrace, func() { _ = l.conn.Close() })
}

// Attach continues the stream on conn, replacing any earlier connection. The stream closes conn when it no longer needs it, and
// closing conn must interrupt its Read and Write.
func (s *Stream) Attach(conn io.ReadWriteCloser) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.detach(s.link)
	l := &link{conn: conn, sent: s.outStart}
	l.wake.L = &s.mu
	s.link = l
	if s.err != nil {
		l.expire()
	}
	go s.send(l)
	go s.receive(l)
}

func (s *Stream) detach(l *link) {
	if l != nil && s.link == l {
		s.link = nil
		l.wake.Signal()
		go l.conn.Close() //nolint:errcheck // Nothing depends on a connection that has been given up.
	}
}

func (s *Stream) ackDue(l *link) bool {
	return s.inStart-l.acked >= ackEvery
}

func (s *Stream) send(l *link) {
	var frame []byte
	s.mu.Lock()
	defer s.mu.Unlock()
	for s.link == l {
		frame = s.nextFrame(l, frame[:0])
		if len(frame) == 0 {
			l.wake.Wait()
			continue
		}
		s.mu.Unlock()
		_, err := l.conn.Write(frame)
		s.mu.Lock()
		if err != nil {
			return // receive detaches the link, once it has read everything that the peer sent.
		}
		if frame[0] == kindClose {
			s.detach(l)
		}
	}
}

// nextFrame appends the most urgent frame to buf, if any is due.
func (s *Stream) nextFrame(l *link, buf []byte) []byte {
	l.sent = max(l.sent, s.outStart)
	end := s.outStart + uint64(s.out.Len())
	allowed := min(end, s.outStart+Window)
	switch {
	case s.err != nil:
		return appendFrame(buf, kindClose, 0, nil)
	case s.ackDue(l):
		l.acked = s.inStart
		return appendFrame(buf, kindAck, l.acked, nil)
	case l.sent < allowed:
		offset := l.sent
		l.sent = min(allowed, offset+maxPayload)
		return appendFrame(buf, kindData, offset, s.out.Bytes()[offset-s.outStart:l.sent-s.outStart])
	case s.outEOF && !l.sentEOF && l.sent == end:
		l.sentEOF = true
		return appendFrame(buf, kindEOF, end, nil)
	case s.closeAfterEOF && l.sentEOF:
		s.fail(ErrClosed)
		s.changed.Broadcast()
		return appendFrame(buf, kindClose, 0, nil)
	}
	return buf
}

func appendFrame(buf []byte, kind byte, offset uint64, payload []byte) []byte {
	buf = append(buf, kind)
	buf = binary.BigEndian.AppendUint64(buf, offset)
	buf = binary.BigEndian.AppendUint32(buf, uint32(len(payload)))
	return append(buf, payload...)
}

func (s *Stream) receive(l *link) {
	defer s.update(func() { s.detach(l) })
	r := bufio.NewReader(l.conn)
	var header [headerSize]byte
	var payload []byte
	for {
		if _, err := io.ReadFull(r, header[:]); err != nil {
			return
		}
		size := binary.BigEndian.Uint32(header[9:])
		if size > maxPayload {
			s.update(func() { s.fail(ErrProtocol) })
			return
		}
		payload = slices.Grow(payload[:0], int(size))[:size]
		if _, err := io.ReadFull(r, payload); err != nil {
			return
		}
		if !s.accept(l, header[0], binary.BigEndian.Uint64(header[1:]), payload) {
			return
		}
		if size == maxPayload {
			runtime.Gosched() // More data is on its way. Letting the reader run first keeps the queue small.
		}
	}
}

// accept applies one frame, and reports whether to keep reading from the link.
func (s *Stream) accept(l *link, kind byte, offset uint64, payload []byte) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.link != l {
		return false
	}
	if s.err != nil {
		return kind != kindClose // Keep draining until the peer has been told.
	}
	defer s.changed.Broadcast()
	arrived := s.inStart + uint64(s.in.Len())
	switch {
	case kind == kindData && offset <= arrived:
		fresh := payload[min(arrived-offset, uint64(len(payload))):]
		if s.in.Len()+len(fresh) > Window || s.inEOF && len(fresh) > 0 {
			s.fail(ErrProtocol)
			break
		}
		s.in.Write(fresh)
	case kind == kindEOF && offset == arrived:
		s.inEOF = true
	case kind == kindAck && offset <= s.outStart+uint64(s.out.Len()):
		if offset > s.outStart {
			s.out.Next(int(offset - s.outStart))
			s.outStart = offset
			l.wake.Signal()
		}
	case kind == kindClose:
		s.fail(ErrClosed)
	default:
		s.fail(ErrProtocol)
	}
	return s.err == nil
}
