package gateway

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httputil"
	"strconv"
	"sync"
	"time"

	"github.com/agentvm/agentvm/internal/policy"
)

// webServer reads each request of a session, since each names its own host. Those are the sessions in plain HTTP,
// and those that are decrypted for a credential.
type webServer struct {
	conns chan net.Conn
	start sync.Once
}

func newWebServer() *webServer { return &webServer{conns: make(chan net.Conn)} }

func (w *webServer) Accept() (net.Conn, error) { return <-w.conns, nil }
func (w *webServer) Close() error              { return nil }
func (w *webServer) Addr() net.Addr            { return &net.TCPAddr{} }

// webSession is the guest's connection as net/http sees it.
type webSession struct {
	net.Conn
	session *session
	input   io.Reader
	// decrypted is the name in the SNI, or empty in plain HTTP.
	decrypted string
	transport *http.Transport
	done      chan struct{}
	closed    sync.Once
}

func (ws *webSession) Read(p []byte) (int, error) { return ws.input.Read(p) }

func (ws *webSession) Close() error {
	ws.closed.Do(func() { close(ws.done) })
	return ws.Conn.Close()
}

type sessionKey struct{}

func (w *webServer) run() {
	server := &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			r.Context().Value(sessionKey{}).(*webSession).ServeHTTP(w, r)
		}),
		ConnContext: func(ctx context.Context, conn net.Conn) context.Context {
			if secure, ok := conn.(*tls.Conn); ok {
				conn = secure.NetConn()
			}
			return context.WithValue(ctx, sessionKey{}, conn)
		},
		Protocols: new(http.Protocols), DisableGeneralOptionsHandler: true,
		MaxHeaderBytes: maxHead, ReadHeaderTimeout: 5 * time.Minute, IdleTimeout: 5 * time.Minute,
	}
	server.Protocols.SetHTTP1(true)
	server.Protocols.SetHTTP2(true)
	server.Protocols.SetUnencryptedHTTP2(true)
	_ = server.Serve(w) // Accept never fails.
}

// serve returns when the guest's connection has ended. head is what has been read of it.
func (w *webServer) serve(s *session, head []byte, decrypted string) {
	ws := &webSession{Conn: s.guest, session: s, input: io.MultiReader(bytes.NewReader(head), s.guest), decrypted: decrypted, done: make(chan struct{})}
	ws.transport = &http.Transport{
		DialContext:     ws.dial,
		TLSClientConfig: &tls.Config{RootCAs: s.config.Load().roots},
		Protocols:       new(http.Protocols), DisableCompression: true, MaxResponseHeaderBytes: 1 << 20,
		TLSHandshakeTimeout: s.deadline(dialTimeout), ExpectContinueTimeout: time.Second, IdleConnTimeout: time.Minute,
	}
	defer ws.transport.CloseIdleConnections()
	cleartextHTTP2 := bytes.HasPrefix(head, []byte("PRI * HTTP/2"))
	ws.transport.Protocols.SetUnencryptedHTTP2(cleartextHTTP2)
	ws.transport.Protocols.SetHTTP1(!cleartextHTTP2)
	ws.transport.Protocols.SetHTTP2(decrypted != "")

	var conn net.Conn = ws
	if decrypted != "" {
		if decision := s.config.Load().Stack.Decide(s.target(decrypted, noAddress)); !decision.Allow {
			s.refuse(speaksTLS, s.deny(decrypted, decision))
			return
		}
		conn = tls.Server(ws, &tls.Config{
			NextProtos:     []string{"h2", "http/1.1"},
			GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return s.authority.Load().certify(decrypted) },
		})
	}
	w.start.Do(func() { go w.run() })
	w.conns <- conn
	<-ws.done
}

// dial takes only the name from the transport. The port is always the one that the guest connected to.
func (ws *webSession) dial(ctx context.Context, _, address string) (net.Conn, error) {
	name, _ := hostName(address)
	up, err := ws.session.dial(ctx, name)
	if err != nil {
		return nil, err
	}
	return up, nil
}

func (ws *webSession) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	s := ws.session
	var echoes echoes
	fail := func(w http.ResponseWriter, r *http.Request, err error) {
		if refusal, ok := errors.AsType[awsRefusal](err); ok {
			refusal.write(w, r)
			return
		}
		status, message := http.StatusBadGateway, "agentvm: "+echoes.maskString(err.Error())
		if denied, ok := errors.AsType[denial](err); ok {
			status, message = http.StatusForbidden, denied.Error()
		}
		http.Error(w, message, status)
	}
	name, err := ws.checkHost(r)
	if err != nil {
		fail(w, r, err)
		return
	}
	ctx := r.Context()
	if ws.decrypted == "" && r.ProtoMajor == 1 {
		// net/http takes a half-close for the client's leaving, but nc and its like go on to read the response.
		var cancel context.CancelFunc
		ctx, cancel = context.WithCancel(context.WithoutCancel(ctx))
		defer cancel()
		defer context.AfterFunc(r.Context(), func() { time.AfterFunc(time.Minute, cancel) })()
	}
	out := r.Clone(ctx)
	out.URL.Scheme, out.URL.Host, out.URL.User = "http", s.destination.String(), nil
	if name != "" {
		out.URL.Host = net.JoinHostPort(name, strconv.Itoa(int(s.destination.Port())))
	}
	proxy := httputil.ReverseProxy{Transport: ws.transport, ErrorHandler: fail, Rewrite: keepAsSent}
	if ws.decrypted != "" {
		out.URL.Scheme = "https"
		onlyS3, release, err := s.addCredentials(out, name)
		defer release()
		if echoes = s.secrets.echoes(); err != nil {
			fail(w, r, err)
			return
		}
		keepEchoesVisible(out.Header)
		proxy.ModifyResponse = func(r *http.Response) error { return echoes.maskResponse(r, onlyS3) }
	}
	_ = http.NewResponseController(w).EnableFullDuplex() // HTTP/2 always is.
	w.Header()["Content-Type"] = nil                     // The server's own stands, and none is guessed.
	proxy.ServeHTTP(promptWriter{w, echoes}, out)
}

// checkHost returns the name that a request is for.
func (ws *webSession) checkHost(r *http.Request) (string, error) {
	s := ws.session
	name, ok := hostName(r.Host)
	switch {
	case !ok:
		return "", s.deny(r.Host, policy.Decision{Rule: ruleBadName})
	case r.Method == http.MethodConnect || r.URL.Opaque != "":
		return "", s.deny(name, policy.Decision{Rule: "built in: no tunnel through another proxy"})
	case ws.decrypted != "" && name != ws.decrypted:
		decision := s.config.Load().Stack.Decide(s.target(name, noAddress))
		if decision.Allow {
			decision = policy.Decision{Rule: "built in: the Host must be the name in TLS, " + ws.decrypted}
		}
		return "", s.deny(name, decision)
	}
	return name, nil
}

// keepAsSent undoes the tidying that suits a reverse proxy, and not a transparent one.
func keepAsSent(r *httputil.ProxyRequest) {
	r.Out.URL.RawQuery = r.In.URL.RawQuery
	for _, key := range []string{"Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto"} {
		if values := r.In.Header[key]; values != nil {
			r.Out.Header[key] = values
		}
	}
}

// promptWriter sends each part of a body at once. A FlushInterval would also send the headers of a response without
// a body early, which breaks gRPC's errors.
type promptWriter struct {
	http.ResponseWriter
	echoes echoes
}

func (w promptWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

// WriteHeader masks too, because informational responses come only this way.
func (w promptWriter) WriteHeader(status int) {
	w.echoes.maskHeader(w.Header())
	w.ResponseWriter.WriteHeader(status)
}

func (w promptWriter) Write(p []byte) (int, error) {
	n, err := w.ResponseWriter.Write(p)
	if err == nil {
		err = http.NewResponseController(w.ResponseWriter).Flush()
	}
	return n, err
}
