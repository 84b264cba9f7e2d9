package rpc

import (
	"bufio"
	"context"
	"encoding/binary"
	"io"
	"net"
	"sync"

	"github.com/containerd/ttrpc"
)

const (
	// maxCalls bounds the unanswered calls on a connection, and so a server's handlers and their memory.
	maxCalls = 256

	// A ttrpc frame starts with its body's length, its stream's ID, its type and its flags.
	headerSize                  = 10
	requestFrame, responseFrame = 1, 2
)

// ServeConn answers the calls of a Client until the connection ends, and then closes it.
func ServeConn(conn net.Conn, h Handlers) { Serve(newCheckedConn(conn, requestFrame), h) }

// Client makes calls that return when their context ends, even if the peer has stopped reading. It closes its connection
// when the peer does.
type Client struct {
	ttrpc *ttrpc.Client
	// slots and largeSlot are semaphores, for ordinary calls and for the one call of a LargeMethod.
	slots, largeSlot chan struct{}
}

// NewClient returns a client for a peer that runs ServeConn.
func NewClient(conn net.Conn) *Client {
	return &Client{ttrpc.NewClient(newCheckedConn(conn, responseFrame)), make(chan struct{}, maxCalls-1), make(chan struct{}, 1)}
}

// Call implements Caller.
func (c *Client) Call(ctx context.Context, service, method string, request, response any) error {
	return inBackground(ctx, c.slots, func() error { return c.ttrpc.Call(context.Background(), service, method, request, response) })
}

// inBackground runs call in a slot, and waits for it until ctx ends. The call itself is never cancelled: ttrpc cannot
// interrupt a write, and would log each late response.
func inBackground(ctx context.Context, slots chan struct{}, call func() error) error {
	select {
	case slots <- struct{}{}:
	case <-ctx.Done():
		return ctx.Err()
	}
	result := make(chan error, 1)
	go func() {
		result <- call()
		<-slots
	}()
	select {
	case err := <-result:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// checkedConn ends a connection at the first frame that an honest peer would not send. ttrpc alone starts a goroutine for
// every request, logs every stray response, and panics at a data frame for a call that is no stream.
//
// It is also a listener that accepts only itself, because ttrpc serves only listeners.
type checkedConn struct {
	net.Conn
	reader            *bufio.Reader
	incoming          byte // the type of frame that the peer may send
	unread, unwritten int  // the rest of the current frames
	accepted          bool
	closed            chan struct{}
	closeOnce         sync.Once

	mu      sync.Mutex
	pending map[uint32]bool // the unanswered streams; guarded by mu
	lastID  uint32          // guarded by mu
}

func newCheckedConn(conn net.Conn, incoming byte) *checkedConn {
	return &checkedConn{Conn: conn, reader: bufio.NewReader(conn), incoming: incoming, closed: make(chan struct{}), pending: map[uint32]bool{}}
}

// track pairs responses with requests. It returns a frame's size, and whether the frame is in order.
func (c *checkedConn) track(header []byte) (size int, ok bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	id := binary.BigEndian.Uint32(header[4:])
	if header[8] == requestFrame {
		ok = id > c.lastID && len(c.pending) < maxCalls
		c.pending[id], c.lastID = true, id
	} else {
		ok = c.pending[id]
		delete(c.pending, id)
	}
	return headerSize + int(binary.BigEndian.Uint32(header)), ok
}

// Read reports every failure as io.EOF, because ttrpc's server keeps the connection open after other errors.
func (c *checkedConn) Read(p []byte) (int, error) {
	if c.unread == 0 {
		header, err := c.reader.Peek(headerSize)
		if err != nil || header[8] != c.incoming {
			return 0, io.EOF
		}
		size, ok := c.track(header)
		if !ok {
			return 0, io.EOF
		}
		c.unread = size
	}
	n, err := c.reader.Read(p[:min(len(p), c.unread)])
	c.unread -= n
	if err != nil {
		return n, io.EOF
	}
	return n, nil
}

// Write relies on ttrpc to flush each frame, so that a frame's first write starts with the whole header.
func (c *checkedConn) Write(p []byte) (int, error) {
	if c.unwritten == 0 {
		c.unwritten, _ = c.track(p) // Only the peer's frames need checking.
	}
	c.unwritten -= len(p)
	return c.Conn.Write(p)
}

func (c *checkedConn) Close() error {
	c.closeOnce.Do(func() { close(c.closed) })
	return c.Conn.Close()
}

func (c *checkedConn) Accept() (net.Conn, error) {
	if c.accepted {
		<-c.closed
		return nil, net.ErrClosed
	}
	c.accepted = true
	return c, nil
}

func (c *checkedConn) Addr() net.Addr { return c.LocalAddr() }
