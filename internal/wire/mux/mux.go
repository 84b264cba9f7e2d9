// Package mux carries many connections over one serial port, for a VM that has no vsock.
//
// It has no flow control, because every protocol that it carries always drains its connection. Unlike the usual multiplexers, it
// can be reset at a known byte, so that a guest saved after Reset can connect to a new host.
package mux

import (
	"bufio"
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"sync"
	"sync/atomic"
)

// A record is a kind (1 byte), a connection number (4), a payload length (4) and the payload.
const (
	kindOpen = iota + 1
	kindData
	kindClose
	kindReset

	headerSize = 9
	recordSize = 32 << 10 // the most that the guest's driver accepts in one write
)

// Session is one end of the port.
type Session struct {
	port    io.ReadWriter
	writing sync.Mutex // serializes writes to port; taken before mu

	mu     sync.Mutex // guards conns and lastID
	conns  map[uint32]net.Conn
	lastID uint32

	accept func(net.Conn) // nil on the host
	resets chan struct{}
	ended  atomic.Bool // set before the last connections are closed; done is closed afterwards
	done   chan struct{}
}

// NewHost starts the host's end, which opens the connections. The session ends when port fails.
func NewHost(port io.ReadWriter) *Session {
	s := newSession(port)
	go s.run() //nolint:errcheck // Every connection closes, which is how the host's callers learn of it.
	return s
}

// Serve runs the guest's end until port fails, and calls accept in a goroutine for each connection.
func Serve(port io.ReadWriter, accept func(net.Conn)) error {
	s := newSession(port)
	s.accept = accept
	return s.run()
}

func newSession(port io.ReadWriter) *Session {
	return &Session{port: port, conns: map[uint32]net.Conn{}, resets: make(chan struct{}, 1), done: make(chan struct{})}
}

// Open connects conn to a new connection in the guest, and closes conn when either side ends. Open does not wait for the port,
// because a guest can leave the port unread.
func (s *Session) Open(conn net.Conn) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ended.Load() {
		_ = conn.Close()
		return net.ErrClosed
	}
	s.lastID++
	id := s.lastID
	s.conns[id] = conn
	go func() {
		if s.send(kindOpen, id, conn, make([]byte, headerSize)) {
			s.pump(id, conn)
		} else {
			s.drop(id, conn)
		}
	}()
	return nil
}

// Reset closes every connection, and returns once the port is silent in both directions.
func (s *Session) Reset(ctx context.Context) error {
	s.dropAll()
	go s.sendReset() //nolint:errcheck // A port that fails ends the session.
	select {
	case <-s.resets:
		return nil
	case <-s.done:
		return net.ErrClosed
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (s *Session) run() error {
	defer close(s.done)
	defer s.dropAll()
	defer s.ended.Store(true)
	r := bufio.NewReaderSize(s.port, recordSize)
	buf := make([]byte, recordSize)
	for {
		if _, err := io.ReadFull(r, buf[:headerSize]); err != nil {
			return err
		}
		kind, id, size := buf[0], binary.BigEndian.Uint32(buf[1:]), binary.BigEndian.Uint32(buf[5:])
		if size > recordSize-headerSize {
			return fmt.Errorf("record of %d bytes is too long", size)
		}
		if _, err := io.ReadFull(r, buf[:size]); err != nil {
			return err
		}
		if err := s.handle(kind, id, buf[:size]); err != nil {
			return err
		}
	}
}

func (s *Session) handle(kind byte, id uint32, payload []byte) error {
	switch {
	case kind == kindData:
		if conn := s.lookup(id); conn != nil {
			_, _ = conn.Write(payload) // The connection's pump sees the same failure, and tells the peer.
		}
	case kind == kindClose:
		s.drop(id, s.lookup(id))
	case kind == kindOpen && s.accept != nil:
		near, far := net.Pipe()
		s.mu.Lock()
		s.conns[id] = near
		s.mu.Unlock()
		go s.pump(id, near)
		go s.accept(far)
	case kind == kindReset && s.accept != nil:
		s.dropAll()
		return s.sendReset()
	case kind == kindReset:
		select {
		case s.resets <- struct{}{}:
		default:
		}
	default:
		return fmt.Errorf("unexpected record of kind %d", kind)
	}
	return nil
}

// pump forwards a connection's data to the port, until the connection closes.
func (s *Session) pump(id uint32, conn net.Conn) {
	defer s.drop(id, conn)
	buf := make([]byte, recordSize)
	for {
		n, err := conn.Read(buf[headerSize:])
		kind := byte(kindData)
		if err != nil {
			kind, n = kindClose, 0
		}
		if !s.send(kind, id, conn, buf[:headerSize+n]) || err != nil {
			return
		}
	}
}

// send writes a record if its connection is still open. It checks that under the write lock, so no record follows a reset.
func (s *Session) send(kind byte, id uint32, conn net.Conn, record []byte) bool {
	s.writing.Lock()
	defer s.writing.Unlock()
	return s.lookup(id) == conn && s.write(kind, id, record) == nil
}

func (s *Session) sendReset() error {
	s.writing.Lock()
	defer s.writing.Unlock()
	return s.write(kindReset, 0, make([]byte, headerSize))
}

// write fills in the header at the start of record, and sends it.
func (s *Session) write(kind byte, id uint32, record []byte) error {
	record[0] = kind
	binary.BigEndian.PutUint32(record[1:], id)
	binary.BigEndian.PutUint32(record[5:], uint32(len(record)-headerSize))
	_, err := s.port.Write(record)
	return err
}

func (s *Session) lookup(id uint32) net.Conn {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.conns[id]
}

// drop closes conn, unless a reset has since given its number to another connection.
func (s *Session) drop(id uint32, conn net.Conn) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if conn != nil && s.conns[id] == conn {
		_ = conn.Close()
		delete(s.conns, id)
	}
}

func (s *Session) dropAll() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, conn := range s.conns {
		_ = conn.Close()
	}
	clear(s.conns)
}
