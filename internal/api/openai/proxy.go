package openai

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"path"
	"strings"
	"time"

	"github.com/agentvm/agentvm/internal/api/backend"
	"github.com/agentvm/agentvm/internal/api/config"
	"github.com/agentvm/agentvm/internal/api/tenant"
)

// sandboxPrefix is put before the name of a header that the proxy forwards, but that must not take effect on the API's origin.
const sandboxPrefix = "X-Sandbox-"

// droppedPrefixes match the response headers that would affect the API's whole origin, or instruct a reverse proxy in front of
// it.
var droppedPrefixes = []string{
	"Access-Control-", "Alt-Svc", "Clear-Site-Data", "Link", "Nel", "Refresh", "Report-To", "Reporting-Endpoints",
	"Service-Worker-Allowed", "Strict-Transport-Security", "Set-Cookie", "X-Accel-", "X-Sendfile", sandboxPrefix,
}

type dialerKey struct{}

// newPortTransport pools connections by sandbox ID and port. The idle timeout is short, because an open connection keeps a
// sandbox from being suspended as idle.
func newPortTransport() *http.Transport {
	return &http.Transport{
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			conn, err := ctx.Value(dialerKey{}).(tenant.Dialer)(ctx)
			if err != nil {
				return nil, dialError{err}
			}
			return conn, nil
		},
		IdleConnTimeout: 5 * time.Second, MaxIdleConnsPerHost: 6, MaxResponseHeaderBytes: 64 << 10, DisableCompression: true,
	}
}

type dialError struct{ error }

// portRequest is a request that is being proxied to a sandbox's port.
type portRequest struct {
	// prefix is the route up to the port's number.
	prefix, container, port string
}

func (d *Dialect) proxy(c call) (any, error) {
	port, err := number("port", c.r.PathValue("port"), 0, 1, math.MaxUint16)
	if err != nil {
		return nil, err
	}
	if err := c.limitBody(c.limits().File); err != nil {
		return nil, err
	}
	p := portRequest{fmt.Sprintf("%s/containers/%s/ports/%d", Base, c.container(), port), c.container(), fmt.Sprint(port)}
	upgrades := c.r.Header.Get("Upgrade") != ""
	return nil, c.account.UsePort(c.r.Context(), c.container(), int(port), upgrades, func(ctx context.Context, dial tenant.Dialer) (failure error) {
		proxy := httputil.ReverseProxy{
			Transport: d.ports, Rewrite: p.rewrite, FlushInterval: -1, ErrorLog: slog.NewLogLogger(slog.DiscardHandler, 0),
			ModifyResponse: func(response *http.Response) error {
				p.confine(response)
				return nil
			},
			ErrorHandler: func(_ http.ResponseWriter, _ *http.Request, err error) { failure = portError(err) },
		}
		proxy.ServeHTTP(portWriter{c.w, ctx}, c.r.WithContext(context.WithValue(ctx, dialerKey{}, dial)))
		return failure
	})
}

// portWriter writes a port's response to the client.
type portWriter struct {
	http.ResponseWriter
	ctx context.Context
}

// WriteHeader drops 1xx responses, because confine does not see their headers.
func (w portWriter) WriteHeader(status int) {
	if status >= http.StatusOK {
		w.ResponseWriter.WriteHeader(status)
	}
}

// Hijack arranges to close the client's connection when the request is cancelled. ReverseProxy closes only the port's side, and
// would wait for ever for a client that neither reads nor closes.
func (w portWriter) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	conn, buffered, err := http.NewResponseController(w.ResponseWriter).Hijack()
	if err == nil {
		context.AfterFunc(w.ctx, func() { _ = conn.Close() }) // It may be closed already.
	}
	return conn, buffered, err
}

func (w portWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func portError(err error) error {
	if dial, ok := errors.AsType[dialError](err); ok {
		return dial.error
	}
	if _, over := errors.AsType[*http.MaxBytesError](err); over || errors.Is(err, tenant.ErrStalled) {
		return bodyError(err)
	}
	return fmt.Errorf("%w in HTTP: %.200v", backend.ErrUnreachable, err)
}

func (p portRequest) rewrite(r *httputil.ProxyRequest) {
	const segmentsBefore = 6 // "", v1, containers, the ID, ports and the port
	out := r.Out
	out.URL.Scheme, out.URL.Host, out.URL.RawQuery = "http", p.container+":"+p.port, r.In.URL.RawQuery
	out.URL.Path = "/" + r.In.PathValue("path")
	out.URL.RawPath = "/" + strings.SplitN(r.In.URL.EscapedPath(), "/", segmentsBefore+1)[segmentsBefore]
	// Development servers often refuse any Host other than localhost.
	out.Host = "localhost:" + p.port
	if out.Header.Get("Origin") != "" {
		out.Header.Set("Origin", "http://"+out.Host)
	}
	out.Header.Set("X-Forwarded-Prefix", p.prefix)
	for _, name := range []string{"Authorization", "Cookie"} {
		out.Header[name] = out.Header[sandboxPrefix+name]
		out.Header.Del(sandboxPrefix + name)
	}
}

// confine rewrites a sandbox's response so that it cannot act with the authority of the API's origin.
func (p portRequest) confine(response *http.Response) {
	header := response.Header
	cookies, location := header["Set-Cookie"], header.Get("Location")
	for name := range header {
		for _, prefix := range droppedPrefixes {
			if strings.HasPrefix(name, prefix) {
				delete(header, name)
			}
		}
	}
	header[sandboxPrefix+"Set-Cookie"] = cookies
	header.Set(sandboxPrefix+"Response", "true")
	header.Set("Cache-Control", "no-store")
	header.Set("X-Content-Type-Options", "nosniff")
	// Without allow-same-origin, the page gets an origin that matches no other.
	header.Add("Content-Security-Policy", "sandbox allow-scripts allow-forms")

	// A client would send its token along when it followed a redirect to another of the API's routes.
	header.Del("Location")
	if inside, ok := p.within(response.Request.URL, location); ok {
		header.Set("Location", inside)
	} else if location != "" {
		header.Set(sandboxPrefix+"Location", location)
	}
}

// within translates a redirect's location to the proxy's route, if it points to the same port of the same sandbox.
func (p portRequest) within(from *url.URL, location string) (string, bool) {
	to, err := from.Parse(location)
	if location == "" || err != nil || to.Scheme != "http" || to.Port() != p.port || to.Host != from.Host && !config.IsLoopback(to.Hostname()) {
		return "", false
	}
	// Cleaning the decoded path also takes out "%2e%2e", which browsers read as "..".
	clean := path.Clean("/" + to.Path)
	if clean != "/" && strings.HasSuffix(to.Path, "/") {
		clean += "/"
	}
	return (&url.URL{Path: p.prefix + clean, RawPath: p.prefix + to.RawPath, RawQuery: to.RawQuery, Fragment: to.Fragment}).String(), true
}
