package vm

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/containerd/ttrpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
)

const (
	frameHeader = 10 // Its body's length comes first.
	maxFrame    = 4 << 20
	// maxAnswer is the most that is decoded, which can take 66 times its size. Only an honest error can be longer.
	maxAnswer = 64 << 10
)

// tooLong replaces an answer that is longer than maxAnswer.
var tooLong, _ = proto.Marshal(&ttrpc.Response{Status: status.New(codes.Unknown, "the guest's answer is too long to read").Proto()})

// controlConn is ttrpc's one connection to a guest, across the sessions that each snapshot ends.
//
// It also enforces bounds against a hostile guest. Without them a write would wait for ever on a guest that has
// stopped reading, and each frame that nobody asked for would be a line in the host's log.
type controlConn struct {
	net.Conn     // Only Read, Write and Close are used.
	writeTimeout time.Duration
	// breached is told how the guest has broken the protocol, before a Read fails for that.
	breached func(error)
	// unanswered counts the calls that have not been answered.
	unanswered atomic.Int64
	unread     bytes.Buffer // of a whole frame

	mu      sync.Mutex
	changed sync.Cond
	session *session
	closed  bool
}

// session is a real connection. If it fails without the host having ended it, the guest is lost.
type session struct {
	net.Conn
	life context.Context
	end  context.CancelFunc
}

func newControlConn(writeTimeout time.Duration) *controlConn {
	c := &controlConn{writeTimeout: writeTimeout, breached: func(error) {}}
	c.changed.L = &c.mu
	return c
}

// replace ends the session, and begins another unless conn is nil.
func (c *controlConn) replace(conn net.Conn) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if s := c.session; s != nil {
		s.end()
		_, c.session = s.Close(), nil
	}
	if conn != nil && c.closed {
		_ = conn.Close()
	} else if conn != nil {
		c.session = &session{Conn: conn}
		c.session.life, c.session.end = context.WithCancel(context.Background())
	}
	c.changed.Broadcast()
}

// await returns the session, once there is one.
func (c *controlConn) await() (*session, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for c.session == nil && !c.closed {
		c.changed.Wait()
	}
	if c.closed {
		return nil, net.ErrClosed
	}
	return c.session, nil
}

func (c *controlConn) Close() error {
	c.mu.Lock()
	c.closed = true
	c.mu.Unlock()
	c.replace(nil)
	return nil
}

// Write drops a call that the end of a session has overtaken. Only Wait and WaitOOM can be overtaken, and they are repeated.
func (c *controlConn) Write(p []byte) (int, error) {
	c.mu.Lock()
	s, closed := c.session, c.closed
	c.mu.Unlock()
	if closed {
		return 0, net.ErrClosed
	}
	if s != nil {
		_ = s.SetWriteDeadline(time.Now().Add(c.writeTimeout)) // If it is closed, the write says so.
		if n, err := s.Write(p); err != nil && s.life.Err() == nil {
			return n, err
		}
	}
	return len(p), nil
}

func (c *controlConn) Read(p []byte) (int, error) {
	for c.unread.Len() == 0 {
		s, err := c.await()
		if err != nil {
			return 0, err
		}
		if err := c.readFrame(s); err != nil {
			c.unread.Reset()
			if s.life.Err() == nil {
				return 0, err
			}
		}
	}
	return c.unread.Read(p)
}

func (c *controlConn) readFrame(from io.Reader) error {
	if _, err := io.CopyN(&c.unread, from, frameHeader); err != nil {
		return err
	}
	size := binary.BigEndian.Uint32(c.unread.Bytes())
	switch {
	case c.unanswered.Add(-1) < 0:
		return c.breach("the guest sent an answer to no call")
	case size > maxFrame:
		return c.breach("the guest sent an answer that is too long")
	case size > maxAnswer:
		binary.BigEndian.PutUint32(c.unread.Bytes(), uint32(len(tooLong)))
		c.unread.Write(tooLong)
		_, err := io.CopyN(io.Discard, from, int64(size))
		return err
	}
	_, err := io.CopyN(&c.unread, from, int64(size))
	return err
}

func (c *controlConn) breach(how string) error {
	err := errors.New(how)
	c.breached(err)
	return err
}
