package machine

import (
	"encoding/binary"
	"errors"
	"io"
	"net"
	"sync/atomic"
	"time"
)

// controlConn gives ttrpc the bounds that a hostile guest calls for. Without them a write would wait for ever on a
// guest that has stopped reading, and each frame that nobody asked for would be a line in the host's log.
type controlConn struct {
	net.Conn
	patience time.Duration
	// owed counts the calls that have not been answered.
	owed atomic.Int64

	header    [10]byte // of a frame: its body's length comes first
	unread    []byte   // of the header
	remaining uint32   // of the body
}

func (c *controlConn) Write(p []byte) (int, error) {
	if err := c.SetWriteDeadline(time.Now().Add(c.patience)); err != nil {
		return 0, err
	}
	return c.Conn.Write(p)
}

func (c *controlConn) Read(p []byte) (n int, err error) {
	if len(c.unread) == 0 && c.remaining == 0 {
		if _, err := io.ReadFull(c.Conn, c.header[:]); err != nil {
			return 0, err
		}
		if c.owed.Add(-1) < 0 {
			return 0, errors.New("the guest sent an answer to no call")
		}
		c.unread, c.remaining = c.header[:], binary.BigEndian.Uint32(c.header[:])
	}
	if len(c.unread) > 0 {
		n = copy(p, c.unread)
		c.unread = c.unread[n:]
		return n, nil
	}
	n, err = c.Conn.Read(p[:min(len(p), int(c.remaining))])
	c.remaining -= uint32(n)
	return n, err
}
