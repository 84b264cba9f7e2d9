// Package openai serves sandboxes over HTTP, as openapi.yaml describes. It finds out who is calling and translates;
// package tenant decides what they may do.
package openai

import (
	"bufio"
	"bytes"
	"context"
	"crypto/rand"
	_ "embed" // for the OpenAPI document
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/agentvm/agentvm/internal/api/backend"
	"github.com/agentvm/agentvm/internal/api/mcp"
	"github.com/agentvm/agentvm/internal/api/tenant"
)

// OpenAPI is the document that describes every route.
//
//go:embed openapi.yaml
var OpenAPI []byte

const (
	// Base starts every route.
	Base = "/v1"
	// MCPRoute is below Base.
	MCPRoute = "/mcp"

	portRoute = "/containers/{container_id}/ports/{port}/{path...}"
)

// Server is an http.Handler.
type Server struct {
	gate     *tenant.Gate
	mux      *http.ServeMux
	ports    *http.Transport
	cursors  cursors
	listings listings
	conns    connections
}

// call is a request whose caller is known.
type call struct {
	w       http.ResponseWriter
	r       *http.Request
	account *tenant.Account
	notice  *backend.Notice
}

func (c call) container() string { return c.r.PathValue("container_id") }

// handler returns what to send as JSON, or nil if it has answered.
type handler func(call) (any, error)

// routes has a handler for each path and method. No method stands for all.
func (s *Server) routes() map[string]map[string]handler {
	const container = "/containers/{container_id}"
	return map[string]map[string]handler{
		"/containers":                          {"POST": s.createContainer, "GET": s.listContainers},
		container:                              {"GET": getContainer, "DELETE": deleteContainer},
		container + "/files":                   {"POST": s.createFile, "GET": s.listFiles},
		container + "/files/{file_id}":         {"GET": getFile, "DELETE": deleteFile},
		container + "/files/{file_id}/content": {"GET": getFileContent},
		container + "/code":                    {"POST": s.runCode},
		container + "/interrupt":               {"POST": s.interrupt},
		container + "/commands":                {"POST": s.runCommand},
		container + "/commands/{command_id}":   {"GET": getCommand, "DELETE": killCommand},
		container + "/terminal":                {"GET": s.openTerminal},
		container + "/suspend":                 {"POST": s.suspend},
		container + "/resume":                  {"POST": s.resume},
		container + "/fork":                    {"POST": s.fork},
		portRoute:                              {"": s.proxy},
		"/usage":                               {"GET": s.getUsage},
		"/openapi.yaml":                        {"GET": getOpenAPI},
		MCPRoute:                               {"POST": s.serveMCP},
	}
}

// New returns a server of all routes, or of only some.
func New(gate *tenant.Gate, only ...string) *Server {
	s := &Server{gate: gate, mux: http.NewServeMux(), ports: newPortTransport()}
	s.conns = connections{limit: gate.Settings.Limits.Connections, open: map[net.Conn]*connection{}}
	s.mux.Handle("/", s.route(map[string]handler{"": func(c call) (any, error) {
		return nil, fmt.Errorf("%w: there is no route %.200q; all start with %s", backend.ErrNotFound, c.r.URL.Path, Base)
	}}))
	for path, methods := range s.routes() {
		if len(only) == 0 || slices.Contains(only, path) {
			s.mux.Handle(Base+path, s.route(methods))
		}
	}
	return s
}

func (s *Server) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	w, r, done := withStallLimit(w, r, time.Duration(s.gate.Settings.Limits.Stall))
	defer done()
	w.Header().Set("X-Request-Id", "req_"+rand.Text())
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.Header().Set("Cache-Control", "no-store")
	s.mux.ServeHTTP(w, r)
}

func (s *Server) route(methods map[string]handler) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		c := call{w: w, r: r}
		if result, err := s.dispatch(&c, methods); err != nil {
			s.fail(c, err)
		} else if result != nil {
			writeJSON(w, http.StatusOK, result)
		}
	}
}

func (s *Server) dispatch(c *call, methods map[string]handler) (any, error) {
	token, ctx, err := s.identify(c.r)
	if err != nil {
		return nil, err
	}
	c.account = s.gate.Account(token)
	if err := s.checkOrigin(c.r); err != nil {
		return nil, err
	}
	// The count lasts from before a body is read until its answer has been sent, since both take memory.
	leave, err := c.account.Admit()
	if err != nil {
		return nil, err
	}
	context.AfterFunc(c.r.Context(), leave)
	defer s.conns.use(c.r)()
	if c.container() != "" {
		ctx, c.notice = backend.WithNotice(ctx)
		c.w = noticeWriter{c.w, c.notice}
	}
	c.r = c.r.WithContext(ctx)
	var allowed []string
	for method, handle := range methods {
		if method == c.r.Method || method == "" {
			return handle(*c)
		}
		allowed = append(allowed, method)
	}
	slices.Sort(allowed)
	c.w.Header().Set("Allow", strings.Join(allowed, ", "))
	return nil, fmt.Errorf("%w: use %s", errMethod, strings.Join(allowed, " or "))
}

func getOpenAPI(c call) (any, error) {
	c.w.Header().Set("Content-Type", "application/yaml")
	_, _ = c.w.Write(OpenAPI) // The client has gone.
	return nil, nil
}

func (s *Server) serveMCP(c call) (any, error) {
	if err := limitBody(c, s.gate.Settings.Limits.Body); err != nil {
		return nil, err
	}
	// The calls of a batch would run side by side, as one request. MCP has dropped them.
	body := bufio.NewReader(c.r.Body)
	start, _ := body.Peek(64) // The handler meets the same error.
	if !bytes.HasPrefix(bytes.TrimSpace(start), []byte("{")) {
		return nil, tenant.Invalid("the body must be one JSON-RPC message, and not a batch")
	}
	c.r.Body = io.NopCloser(body)
	mcp.ServeHTTP(c.w, c.r, s.gate, c.account)
	return nil, nil
}
