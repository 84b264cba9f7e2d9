package gateway

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"maps"
	"net"
	"net/http"
	"net/http/httptrace"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// flushTime lets the transport send the last bytes of a request, which it still holds when it reports the request written.
const flushTime = 250 * time.Millisecond

// webSession is a plain HTTP or decrypted connection. Its requests are proxied one by one, because each names a host.
//
// It has no timeouts. It ends when the guest closes it, or when its last connection to a server has closed.
type webSession struct {
	tcpConn // the guest's connection, as net/http sees it
	session *session
	input   io.Reader
	// decrypted is the name in the SNI, or empty in plain HTTP.
	decrypted string
	server    *http.Server
	transport *http.Transport
	// chooseProtocols runs at the first request.
	chooseProtocols sync.Once
	// guestFinished is set once the guest has closed its sending side, and serverFailed once a server's connection
	// has ended with an error.
	guestFinished, serverFailed atomic.Bool
	done                        chan struct{}
	closed                      sync.Once

	mu        sync.Mutex
	upstreams map[*webUpstream]bool // guarded by mu; nil once the session has ended
}

// serveWeb serves the guest's connection until it ends. head is the bytes that have already been read.
func (s *session) serveWeb(head []byte, decrypted string) {
	ws := &webSession{
		tcpConn: s.guest, session: s, input: io.MultiReader(bytes.NewReader(head), s.guest), decrypted: decrypted,
		done: make(chan struct{}), upstreams: map[*webUpstream]bool{},
	}
	var conn net.Conn = ws
	if decrypted != "" {
		if decision := s.config.Load().Stack.Decide(s.target(decrypted, noAddress)); !decision.Allow {
			s.refuse(protocolTLS, s.deny(decrypted, decision))
			return
		}
		conn = tls.Server(ws, &tls.Config{
			NextProtos:     []string{"h2", "http/1.1"},
			GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return s.authority.Load().issue(decrypted) },
		})
	}
	ws.transport = &http.Transport{
		DialContext:     ws.dial,
		TLSClientConfig: &tls.Config{RootCAs: s.config.Load().roots},
		Protocols:       new(http.Protocols), DisableCompression: true, MaxResponseHeaderBytes: 1 << 20, ExpectContinueTimeout: time.Second,
	}
	ws.server = &http.Server{Handler: ws, Protocols: new(http.Protocols), DisableGeneralOptionsHandler: true, MaxHeaderBytes: maxHead}
	ws.server.Protocols.SetHTTP1(true)
	ws.server.Protocols.SetHTTP2(true)
	ws.server.Protocols.SetUnencryptedHTTP2(true)
	_ = ws.server.Serve(&oneConnection{conn}) // It returns at once, and the connection is still served.
	<-ws.done
	ws.closeUpstreams()
}

// oneConnection is a listener that accepts one connection, and then fails.
type oneConnection struct{ conn net.Conn }

func (l *oneConnection) Accept() (conn net.Conn, err error) {
	conn, l.conn = l.conn, nil
	if conn == nil {
		return nil, net.ErrClosed
	}
	return conn, nil
}

func (*oneConnection) Close() error   { return nil }
func (*oneConnection) Addr() net.Addr { return &net.TCPAddr{} }

func (ws *webSession) Read(p []byte) (int, error) { return ws.input.Read(p) }

func (ws *webSession) Close() error {
	defer ws.closed.Do(func() { close(ws.done) })
	return ws.tcpConn.Close()
}

// transportFor speaks HTTP/2 to servers only for a guest that does, because HTTP/2 cannot pass on a half-close.
func (ws *webSession) transportFor(r *http.Request) *http.Transport {
	ws.chooseProtocols.Do(func() {
		cleartextHTTP2 := r.ProtoMajor == 2 && ws.decrypted == ""
		ws.transport.Protocols.SetUnencryptedHTTP2(cleartextHTTP2)
		ws.transport.Protocols.SetHTTP1(!cleartextHTTP2)
		ws.transport.Protocols.SetHTTP2(r.ProtoMajor == 2 && ws.decrypted != "")
	})
	return ws.transport
}

// webUpstream is a connection to a server that tells its webSession when it fails or closes.
type webUpstream struct {
	*upstream
	ws *webSession
}

// dial takes only the name from the transport, and always uses the port that the guest connected to.
func (ws *webSession) dial(ctx context.Context, _, address string) (net.Conn, error) {
	name, _ := hostName(address)
	up, err := ws.session.dial(ctx, name)
	if err != nil {
		return nil, err
	}
	conn := &webUpstream{up, ws}
	ws.mu.Lock()
	defer ws.mu.Unlock()
	if ws.upstreams == nil {
		return nil, errors.Join(net.ErrClosed, up.Close())
	}
	ws.upstreams[conn] = true
	return conn, nil
}

func (u *webUpstream) Read(p []byte) (int, error) {
	n, err := u.upstream.Read(p)
	if err != nil && err != io.EOF && !errors.Is(err, net.ErrClosed) {
		u.ws.serverFailed.Store(true)
	}
	return n, err
}

func (u *webUpstream) Close() error {
	u.ws.mu.Lock()
	delete(u.ws.upstreams, u)
	u.ws.mu.Unlock()
	go u.ws.endIfNoUpstream() // Closing TLS can wait for the guest, and the transport calls this under its lock.
	return u.upstream.Close()
}

// endIfNoUpstream closes the guest's connection once no server connection is left, after the responses in progress.
func (ws *webSession) endIfNoUpstream() {
	ws.mu.Lock()
	none := len(ws.upstreams) == 0
	ws.mu.Unlock()
	// After a half-close the guest's buffer may hold more requests, and its connection ends after those anyway.
	if none && !ws.guestFinished.Load() {
		noWait, cancel := context.WithCancel(context.Background())
		cancel()
		_ = ws.server.Shutdown(noWait) // The error only says that a response is under way.
	}
}

func (ws *webSession) closeUpstreams() {
	ws.transport.CloseIdleConnections() // This also cancels the dials.
	ws.mu.Lock()
	busy := slices.Collect(maps.Keys(ws.upstreams))
	ws.upstreams = nil
	ws.mu.Unlock()
	for _, up := range busy {
		_ = up.upstream.Close() // Nobody is left to read from it.
	}
}

// followHalfClose returns the context in which to send an HTTP/1 request to its server. net/http cancels a request
// when its client closes the sending side, although that client may be waiting for the response. So the half-close is
// passed to the server, and the request is cancelled only if the guest has gone. The caller calls stop after the response.
func (ws *webSession) followHalfClose(r *http.Request) (_ context.Context, stop func()) {
	if ws.guestFinished.Load() {
		ws.transport.CloseIdleConnections() // A connection that was half-closed for the last request cannot be reused.
	}
	ctx, cancel := context.WithCancel(context.WithoutCancel(r.Context()))
	// The transport may try a second connection.
	var connected, written atomic.Pointer[net.Conn]
	var follower sync.WaitGroup
	follower.Go(func() {
		select {
		case <-ctx.Done():
			return
		case <-r.Context().Done():
		}
		ws.guestFinished.Store(true)
		_ = ws.SetKeepAliveConfig(halfClosedProbes) // A closed connection counts as gone.
		var halfClosed *net.Conn
		for !isGone(ws.tcpConn) {
			conn := written.Load()
			select {
			case <-ctx.Done():
				return
			case <-time.After(ws.session.deadline(flushTime)):
			}
			if conn != halfClosed {
				halfClosed = conn
				closeWrite(*conn)
			}
		}
		cancel()
	})
	trace := &httptrace.ClientTrace{
		GotConn:      func(info httptrace.GotConnInfo) { connected.Store(&info.Conn) },
		WroteRequest: func(httptrace.WroteRequestInfo) { written.Store(connected.Load()) },
	}
	return httptrace.WithClientTrace(ctx, trace), func() {
		cancel()
		follower.Wait()
	}
}

// closeWrite half-closes a connection that the transport has dialled. Its reader sees any failure too.
func closeWrite(conn net.Conn) {
	if secure, ok := conn.(*tls.Conn); ok {
		_ = secure.CloseWrite()
		conn = secure.NetConn()
	}
	_ = conn.(*webUpstream).CloseWrite()
}
