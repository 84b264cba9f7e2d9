package api_test

import (
	"context"
	"io"
	"net/http"
	"path"
	"strings"
	"testing"
	"time"

	"github.com/coder/websocket"

	"github.com/agentvm/agentvm/internal/api/backend"
	"github.com/agentvm/agentvm/internal/api/tokens"
	"github.com/agentvm/agentvm/test/apitest"
)

func TestRemovedTokensRequestsAreCutShort(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	begun, ended := make(chan struct{}, 5), make(chan struct{}, 5)
	linger := func(ctx context.Context) {
		begun <- struct{}{}
		select {
		case <-ctx.Done():
		case <-time.After(20 * time.Second):
			t.Error("a removed token's request goes on")
		}
		ended <- struct{}{}
	}
	r.fake.Terminal = newEchoTerminal
	r.fake.Code = func(ctx context.Context, _ backend.Code) backend.CodeResult {
		linger(ctx)
		return backend.CodeResult{Outcome: backend.Completed}
	}
	r.fake.Command = func(ctx context.Context, _ backend.Command, stream func(backend.Chunk) error) (backend.CommandResult, error) {
		_ = stream(backend.Chunk{Data: []byte("a")})
		linger(ctx)
		return backend.CommandResult{Outcome: backend.Completed}, ctx.Err()
	}
	r.web(func(w http.ResponseWriter, request *http.Request) {
		if request.URL.Path == "/events" {
			_ = http.NewResponseController(w).Flush()
			linger(request.Context())
		} else if conn, err := websocket.Accept(w, request, nil); err == nil {
			linger(conn.CloseRead(t.Context()))
		}
	})
	s := r.serve()
	container := s.alice.Create()
	terminal, bobs := s.alice.Socket(container+"/terminal"), s.bob.Socket(s.bob.Create()+"/terminal")
	r.exchange(terminal, "")
	r.exchange(bobs, "")
	s.alice.Socket(container + "/ports/80/live")
	start := func(route, body string, headers ...string) <-chan apitest.Answer {
		answer := make(chan apitest.Answer, 1)
		go func() { answer <- s.alice.Do(route, body, headers...) }()
		return answer
	}
	code, command := start("POST "+container+"/code", `{"code":""}`), start("POST "+container+"/commands", `{"command":"a","stream":true}`)
	events := start("GET "+container+"/ports/80/events", "")
	tool := start("POST /mcp", `{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"run_code","arguments":{"code":"","sandbox_id":"`+
		path.Base(container)+`"}}}`, "Accept", "application/json, text/event-stream")
	r.eventually("all have begun", func() bool { return len(begun) == cap(begun) })

	r.check(tokens.Store(r.settings.TokenDir).Remove("alice"))
	r.eventually("all have ended", func() bool { return len(ended) == cap(ended) })
	r.equal("the code's status", (<-code).Status, 401)
	r.contains("the command's events", (<-command).Body, "invalid_api_key")
	r.contains("the port's answer", (<-events).Body, "unexpected EOF")
	if <-tool; t.Failed() {
		return // The terminal would never close.
	}
	r.equal("the terminal", r.exchange(terminal, ""), "StatusPolicyViolation")
	r.equal("another token's terminal", r.exchange(bobs, "ls"), "ls")
}

func TestReplacedSecretKeepsNoPartOfTheQuota(t *testing.T) {
	t.Parallel()
	r := newRig(t, `quota.requests = 1`)
	r.web(func(w http.ResponseWriter, request *http.Request) {
		if conn, err := websocket.Accept(w, request, nil); err == nil {
			_ = conn.CloseNow()
		}
	})
	alice := r.serve().alice
	container := alice.Create()
	// The port closes its side, and the client leaves its side open.
	answer, err := io.ReadAll(r.begin(alice, "GET "+container+"/ports/80/",
		"Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Key: "+strings.Repeat("A", 22)+"==\r\n\r\n"))
	r.check(err)
	r.contains("the answer", string(answer), "101 Switching")
	alice.Want(429, "GET "+container+"/files", "")

	alice.Token, err = tokens.Store(r.settings.TokenDir).Create("alice", true)
	r.check(err)
	r.eventually("the new secret has room", func() bool { return alice.Do("GET "+container+"/files", "").Status == 200 })
}
