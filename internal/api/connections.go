package api

import (
	"context"
	"crypto/tls"
	"net"
	"net/http"
	"sync"
	"time"
)

// connections limits how many connections a server holds open. At the limit, a connection without an admitted request is closed
// to make room, so callers without a token cannot lock the others out.
type connections struct {
	limit int

	mu   sync.Mutex
	open map[net.Conn]*connection // guarded by mu
}

type connection struct {
	inUse, hijacked bool
	unusedSince     time.Time
}

type connKey struct{}

// withConn is the http.Server.ConnContext hook.
func withConn(ctx context.Context, conn net.Conn) context.Context {
	return context.WithValue(ctx, connKey{}, conn)
}

// track is the http.Server.ConnState hook.
func (cs *connections) track(conn net.Conn, state http.ConnState) {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	switch c := cs.open[conn]; {
	case state == http.StateNew:
		cs.open[conn] = &connection{unusedSince: time.Now()}
		if len(cs.open) > cs.limit {
			cs.closeLongestUnused(conn)
		}
	case c == nil: // It was closed to make room.
	case state == http.StateIdle:
		c.inUse, c.unusedSince = false, time.Now()
	case state == http.StateHijacked:
		c.hijacked = true
	case state == http.StateClosed:
		delete(cs.open, conn)
	}
}

// closeLongestUnused falls back to the newest connection if all the others are in use. The caller holds cs.mu.
func (cs *connections) closeLongestUnused(newest net.Conn) {
	chosen, since := newest, cs.open[newest].unusedSince
	for conn, c := range cs.open {
		if !c.inUse && c.unusedSince.Before(since) {
			chosen, since = conn, c.unusedSince
		}
	}
	delete(cs.open, chosen)
	if secure, ok := chosen.(*tls.Conn); ok {
		chosen = secure.NetConn() // tls.Conn.Close may wait for the client to read.
	}
	_ = chosen.Close() // It may be closed already.
}

// use protects a request's connection until its response has been sent. Call done when the handler returns: net/http does not
// report the end of a hijacked connection.
func (cs *connections) use(r *http.Request) (done func()) {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	conn, _ := r.Context().Value(connKey{}).(net.Conn)
	c := cs.open[conn]
	if c == nil {
		return func() {}
	}
	c.inUse = true
	return func() {
		cs.mu.Lock()
		defer cs.mu.Unlock()
		if c.hijacked {
			delete(cs.open, conn)
		}
	}
}
