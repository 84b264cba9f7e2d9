// Package api is the HTTP server of `agentvm serve`. It listens, bounds connections, identifies each caller by token, and
// mounts the dialects.
//
// The layers below it are the dialects (openai, mcp), which only parse requests and shape responses; tenant, which applies
// quotas, limits and billing; and backend, which runs the sandboxes.
package api

import (
	"cmp"
	"crypto/rand"
	"fmt"
	"maps"
	"net"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/agentvm/agentvm/internal/api/backend"
	"github.com/agentvm/agentvm/internal/api/mcp"
	"github.com/agentvm/agentvm/internal/api/openai"
	"github.com/agentvm/agentvm/internal/api/tenant"
)

// MCPRoute is the path of the MCP endpoint, below openai.Base.
const MCPRoute = "/mcp"

// Server serves the dialects on one listener.
type Server struct {
	gate   *tenant.Gate
	openai *openai.Dialect
	mux    *http.ServeMux
	conns  connections
}

// New returns a server for the paths in only, or for every path if only is empty.
func New(gate *tenant.Gate, only ...string) *Server {
	s := &Server{gate: gate, openai: openai.New(gate), mux: http.NewServeMux()}
	s.conns = connections{limit: gate.Settings.Limits.Connections, open: map[net.Conn]*connection{}}
	s.mux.Handle("/", s.route(map[string]openai.Handler{"": func(_ http.ResponseWriter, r *http.Request, _ *tenant.Account) error {
		return fmt.Errorf("%w: there is no route %.200q; all start with %s", backend.ErrNotFound, r.URL.Path, openai.Base)
	}}))
	for path, methods := range s.routes() {
		if len(only) == 0 || slices.Contains(only, path) {
			s.mux.Handle(openai.Base+path, s.route(methods))
		}
	}
	return s
}

// routes returns the handlers by path and method. The empty method matches any method.
func (s *Server) routes() map[string]map[string]openai.Handler {
	routes := s.openai.Routes()
	routes[MCPRoute] = map[string]openai.Handler{"POST": mcp.ServeHTTP}
	return routes
}

func (s *Server) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	w, r, done := withStallLimit(w, r, time.Duration(s.gate.Settings.Limits.Stall))
	defer done()
	w.Header().Set("X-Request-Id", "req_"+rand.Text())
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.Header().Set("Cache-Control", "no-store")
	s.mux.ServeHTTP(w, r)
}

// route serves one path. Errors on every path are sent in OpenAI's format.
func (s *Server) route(methods map[string]openai.Handler) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		token, ctx, err := s.identify(r)
		if err := cmp.Or(err, s.checkOrigin(r)); err != nil {
			s.openai.WriteError(w, r, err)
			return
		}
		// A request counts from before its body is read until its response has been sent, since both take memory.
		account := s.gate.Account(token)
		err = account.Admit(r.Context())
		r = r.WithContext(ctx)
		if err == nil {
			defer s.conns.use(r)()
			err = dispatch(w, r, account, methods)
		}
		if err != nil {
			s.openai.WriteError(w, r, err)
		}
	}
}

func dispatch(w http.ResponseWriter, r *http.Request, account *tenant.Account, methods map[string]openai.Handler) error {
	for method, handle := range methods {
		if method == r.Method || method == "" {
			return handle(w, r, account)
		}
	}
	allowed := slices.Sorted(maps.Keys(methods))
	w.Header().Set("Allow", strings.Join(allowed, ", "))
	return fmt.Errorf("%w: use %s", openai.ErrMethod, strings.Join(allowed, " or "))
}
