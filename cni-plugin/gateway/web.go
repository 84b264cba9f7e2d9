package gateway

import (
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httputil"
	"strconv"
	"syscall"

	"github.com/agentvm/agentvm/internal/policy"
)

func (ws *webSession) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	s := ws.session
	var echoes echoes
	fail := func(w http.ResponseWriter, _ *http.Request, err error) { ws.fail(w, r, err, echoes) }
	name, err := ws.checkHost(r)
	if err != nil {
		fail(w, r, err)
		return
	}
	proxy := httputil.ReverseProxy{Transport: ws.transportFor(r), ErrorHandler: fail, Rewrite: keepAsSent}
	ctx, complete := r.Context(), false
	if r.ProtoMajor == 1 {
		var stop func()
		ctx, stop = ws.followHalfClose(r)
		defer stop()
		defer func() {
			// Without a reset, a truncated body that has no length would look complete.
			if !complete && ws.serverFailed.Load() {
				reset(s.guest)
			}
		}()
	}
	out := r.Clone(ctx)
	out.URL.Scheme, out.URL.Host, out.URL.User = "http", s.destination.String(), nil
	if name != "" {
		out.URL.Host = net.JoinHostPort(name, strconv.Itoa(int(s.destination.Port())))
	}
	var onlyS3 bool
	if ws.decrypted != "" {
		out.URL.Scheme = "https"
		var release func()
		onlyS3, release, err = s.addCredentials(out, name)
		defer release()
		echoes = s.secrets.echoes()
		if err != nil {
			fail(w, r, err)
			complete = true
			return
		}
		keepEchoesVisible(out.Header)
	}
	proxy.ModifyResponse = func(response *http.Response) error {
		if response.Close && r.ProtoMajor == 1 && response.StatusCode != http.StatusSwitchingProtocols {
			response.Header.Set("Connection", "close") // ReverseProxy has removed the server's header.
		}
		if ws.decrypted == "" {
			return nil
		}
		return echoes.maskResponse(response, onlyS3)
	}
	_ = http.NewResponseController(w).EnableFullDuplex() // HTTP/2 is always full duplex.
	w.Header()["Content-Type"] = nil                     // This keeps net/http from guessing a type.
	proxy.ServeHTTP(flushingWriter{w, echoes}, out)      // It panics if the body breaks off.
	complete = true
}

// fail answers a request that has no response from a server.
func (ws *webSession) fail(w http.ResponseWriter, r *http.Request, err error, echoes echoes) {
	if r.ProtoMajor == 1 && isHangUp(err) {
		// Clients retry a request when the connection closes under it, but not after a 502.
		panic(http.ErrAbortHandler)
	}
	ws.endIfNoUpstream()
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

// isHangUp reports whether a server closed or reset its connection in place of a response.
func isHangUp(err error) bool {
	const closedWhileIdle = "http: server closed idle connection" // net/http does not export this error.
	return errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE) ||
		err.Error() == closedWhileIdle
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

// keepAsSent restores the query and headers that ReverseProxy cleans up, because this proxy is transparent.
func keepAsSent(r *httputil.ProxyRequest) {
	r.Out.URL.RawQuery = r.In.URL.RawQuery
	for _, key := range []string{"Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto"} {
		if values := r.In.Header[key]; values != nil {
			r.Out.Header[key] = values
		}
	}
}

// flushingWriter sends each part of a body at once. A FlushInterval would also send the headers of a response without
// a body early, which breaks gRPC's errors.
type flushingWriter struct {
	http.ResponseWriter
	echoes echoes
}

func (w flushingWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

// WriteHeader masks the headers, because informational responses bypass ModifyResponse.
func (w flushingWriter) WriteHeader(status int) {
	w.echoes.maskHeader(w.Header())
	w.ResponseWriter.WriteHeader(status)
}

func (w flushingWriter) Write(p []byte) (int, error) {
	n, err := w.ResponseWriter.Write(p)
	if err == nil {
		err = http.NewResponseController(w.ResponseWriter).Flush()
	}
	return n, err
}
