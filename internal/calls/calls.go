// Package calls lets two of our processes call each other over one connection, in lines of JSON.
package calls

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"sync"
)

const (
	maxMessage  = 32 << 20
	maxHandlers = 256
)

// ErrClosed means that the other process has gone.
var ErrClosed = errors.New("the connection is closed")

// Method is the name of a call, with the types that go each way.
type Method[In, Out any] string

// Handlers is what a peer can be asked.
type Handlers map[string]func(json.RawMessage) (any, error)

// Handle adds the method to h.
func (m Method[In, Out]) Handle(h Handlers, handle func(In) (Out, error)) {
	h[string(m)] = func(body json.RawMessage) (any, error) {
		var in In
		if err := json.Unmarshal(body, &in); err != nil {
			return nil, err
		}
		return handle(in)
	}
}

// message is a call if it has a method, and else the answer to one.
type message struct {
	ID     uint64
	Method string `json:",omitempty"`
	Error  string `json:",omitempty"`
	Body   json.RawMessage
}

// Peer is one end.
type Peer struct {
	conn io.ReadWriteCloser
	// writing is a lock that a caller can give up waiting for.
	writing chan struct{}
	done    chan struct{}

	mu      sync.Mutex
	lastID  uint64
	waiting map[uint64]chan message
}

// NewPeer returns a peer whose calls are answered once Serve runs.
func NewPeer(conn io.ReadWriteCloser) *Peer {
	return &Peer{conn: conn, writing: make(chan struct{}, 1), done: make(chan struct{}), waiting: map[uint64]chan message{}}
}

// Serve runs until the connection ends, and then closes it.
func (p *Peer) Serve(h Handlers) {
	var running sync.WaitGroup
	defer running.Wait()
	defer close(p.done)
	defer p.conn.Close() //nolint:errcheck // Nothing is buffered.
	slots := make(chan struct{}, maxHandlers)
	lines := bufio.NewScanner(p.conn)
	for lines.Buffer(nil, maxMessage); lines.Scan(); {
		var m message
		if json.Unmarshal(lines.Bytes(), &m) != nil {
			return
		}
		if m.Method == "" {
			if caller := p.forget(m.ID); caller != nil {
				caller <- m
			}
			continue
		}
		slots <- struct{}{}
		running.Go(func() {
			p.answer(m, h[m.Method])
			<-slots
		})
	}
}

func (p *Peer) answer(call message, handle func(json.RawMessage) (any, error)) {
	var out any
	err := fmt.Errorf("this release has no call %q", call.Method)
	if handle != nil {
		out, err = handle(call.Body)
	}
	reply := message{ID: call.ID}
	if err != nil {
		reply.Error, out = err.Error(), nil
	}
	_ = p.send(context.Background(), reply, out) // Serve sees a broken connection too.
}

// send returns when ctx ends, even if the other process has stopped reading. A write that has begun goes on in the
// background, so that no line is cut short.
func (p *Peer) send(ctx context.Context, m message, body any) (err error) {
	if m.Body, err = json.Marshal(body); err != nil {
		return err
	}
	select {
	case p.writing <- struct{}{}:
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	written := make(chan error, 1)
	go func() {
		written <- json.NewEncoder(p.conn).Encode(m)
		<-p.writing
	}()
	select {
	case err = <-written:
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	if err != nil {
		return ErrClosed
	}
	return nil
}

func (p *Peer) forget(id uint64) chan message {
	p.mu.Lock()
	defer p.mu.Unlock()
	caller := p.waiting[id]
	delete(p.waiting, id)
	return caller
}

// Call asks the other process, and waits for its answer.
func (m Method[In, Out]) Call(ctx context.Context, p *Peer, in In) (out Out, err error) {
	answer := make(chan message, 1)
	p.mu.Lock()
	p.lastID++
	id := p.lastID
	p.waiting[id] = answer
	p.mu.Unlock()
	defer p.forget(id)
	if err := p.send(ctx, message{ID: id, Method: string(m)}, in); err != nil {
		return out, err
	}
	var reply message
	select {
	case reply = <-answer:
	case <-ctx.Done():
		return out, context.Cause(ctx)
	case <-p.done:
		if len(answer) == 0 {
			return out, ErrClosed
		}
		reply = <-answer
	}
	if reply.Error != "" {
		return out, errors.New(reply.Error)
	}
	err = json.Unmarshal(reply.Body, &out)
	return out, err
}
