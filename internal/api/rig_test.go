package api_test

import (
	"context"
	"fmt"
	"log/slog"
	"path"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/agentvm/agentvm/internal/api"
	"github.com/agentvm/agentvm/internal/api/backend"
	"github.com/agentvm/agentvm/internal/api/config"
	"github.com/agentvm/agentvm/internal/api/tenant"
	"github.com/agentvm/agentvm/internal/api/tokens"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/test/apitest"
)

// rig is a node with fake sandboxes and the tokens alice and bob, on which servers can be started.
type rig struct {
	*testing.T
	fake     *apitest.Fake
	node     settings.Node
	settings config.Settings
	tokens   map[string]string
}

func newRig(t *testing.T, lines ...string) *rig {
	dir := t.TempDir()
	s, err := config.Parse("api.toml", fmt.Appendf(nil, "token_dir = '%s/tokens'\n%s", dir, strings.Join(lines, "\n")))
	r := &rig{t, &apitest.Fake{}, settings.Node{StateDir: dir + "/state", RunDir: dir + "/run"}, s, map[string]string{}}
	r.check(err)
	r.settings.Listen = "127.0.0.1:0"
	r.settings.UseImage("base")
	for _, name := range []string{"alice", "bob"} {
		r.tokens[name], err = tokens.Store(s.TokenDir).Create(name, false)
		r.check(err)
	}
	return r
}

// server is a running server, with a client for each token.
type server struct {
	alice, bob apitest.Client
	stop       func()
}

func (r *rig) serve(only ...string) server {
	s := r.settings
	gate, err := tenant.New(r.fake, &s, r.node, slog.New(slog.NewTextHandler(r.Output(), nil)))
	r.check(err)
	listener, address, err := api.Listen(&s)
	r.check(err)
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { gate.Maintain(ctx) })
	running.Go(func() {
		if err := api.New(gate, only...).Serve(ctx, listener); err != nil {
			r.Error(err)
		}
	})
	stop := func() {
		cancel()
		running.Wait()
	}
	r.Cleanup(stop)
	return server{apitest.Client{T: r.T, URL: address, Token: r.tokens["alice"]}, apitest.Client{T: r.T, URL: address, Token: r.tokens["bob"]}, stop}
}

func alices(container string) backend.Ref {
	return backend.Ref{Owner: "alice", ID: path.Base(container)}
}

// box returns one of alice's sandboxes, straight from the backend.
func (r *rig) box(container string) backend.Sandbox {
	r.Helper()
	box, err := r.fake.Get(r.Context(), alices(container))
	r.check(err)
	return box
}

func (r *rig) check(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

// equal compares values as they print.
func (r *rig) equal(what string, got, want any) {
	r.Helper()
	if fmt.Sprint(got) != fmt.Sprint(want) {
		r.Errorf("%s is %q, want %q", what, fmt.Sprint(got), fmt.Sprint(want))
	}
}

func (r *rig) contains(what, got, want string) {
	r.Helper()
	if !strings.Contains(got, want) {
		r.Errorf("%s lacks %q: %s", what, want, got)
	}
}

func (r *rig) eventually(what string, met func() bool) {
	r.Helper()
	for end := time.Now().Add(30 * time.Second); !met(); time.Sleep(20 * time.Millisecond) {
		if time.Now().After(end) {
			r.Fatal("never:", what)
		}
	}
}

// containerRoutes returns a valid request for each route below a container that holds the file a.txt and a background command.
func containerRoutes(container string) (requests [][]string) {
	fill := strings.NewReplacer("/containers/{container_id}", container, "{file_id}", backend.FileID("/mnt/data/a.txt"),
		"{command_id}", "cmd_1", "{port}", "80", "{path}", "")
	special := map[string][]string{
		"POST /code":     {`{"code":"1"}`},
		"POST /commands": {`{"command":"true"}`},
		"POST /files":    {"--b\r\nContent-Disposition: form-data; name=file; filename=b\r\n\r\nb\r\n--b--", "Content-Type", "multipart/form-data; boundary=b"},
		"GET /terminal":  {"", "Upgrade", "websocket"},
	}
	for _, route := range api.Routes() {
		if method, rest, ok := strings.Cut(route, "/containers/{container_id}"); ok {
			request := append([]string{fill.Replace(route)}, special[method+rest]...)
			if len(request) == 1 {
				request = append(request, "")
			}
			requests = append(requests, request)
		}
	}
	return requests
}

// furnished creates a container with the file and the command that containerRoutes needs.
func furnished(c apitest.Client) string {
	container := c.Create()
	c.Upload(200, container, "a.txt", "a")
	c.Want(200, "POST "+container+"/commands", `{"command":"sleep 9","background":true}`)
	return container
}
