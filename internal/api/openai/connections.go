package openai

import (
	"context"
	"crypto/tls"
	"net"
	"net/http"
	"sync"
	"time"
)

// connections bounds those that a server holds open. One that has no admitted request gives way to a newer one, so
// callers without a token cannot keep the others out by holding connections.
type connections struct {
	limit int

	mu   sync.Mutex
	open map[net.Conn]*connection
}

type connection struct {
	inUse, hijacked bool
	unusedSince     time.Time
}

type connKey struct{}

// withConn is for http.Server.ConnContext.
func withConn(ctx context.Context, conn net.Conn) context.Context {
	return context.WithValue(ctx, connKey{}, conn)
}

// track is for http.Server.ConnState.
func (cs *connections) track(conn net.Conn, state http.ConnState) {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	switch c := cs.open[conn]; {
	case state == http.StateNew:
		cs.open[conn] = &connection{unusedSince: time.Now()}
		if len(cs.open) > cs.limit {
			cs.closeLongestUnused(conn)
		}
	case c == nil: // It has given way.
	case state == http.StateIdle:
		c.inUse, c.unusedSince = false, time.Now()
	case state == http.StateHijacked:
		c.hijacked = true
	case state == http.StateClosed:
		delete(cs.open, conn)
	}
}

// closeLongestUnused closes the newest if all others are in use. The caller holds cs.mu.
func (cs *connections) closeLongestUnused(newest net.Conn) {
	chosen, since := newest, cs.open[newest].unusedSince
	for conn, c := range cs.open {
		if !c.inUse && c.unusedSince.Before(since) {
			chosen, since = conn, c.unusedSince
		}
	}
	delete(cs.open, chosen)
	if secure, ok := chosen.(*tls.Conn); ok {
		chosen = secure.NetConn() // Its own Close may wait for the client to read.
	}
	_ = chosen.Close() // It may be closed already.
}

// use keeps a request's connection open until its answer has been sent. Call done when the handler returns, which is
// the end of a hijacked connection: net/http reports no more of those.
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
