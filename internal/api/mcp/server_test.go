package mcp_test

import (
	"context"
	"io"
	"log/slog"
	"testing"
	"time"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/agentvm/agentvm/internal/api/backend"
	"github.com/agentvm/agentvm/internal/api/config"
	"github.com/agentvm/agentvm/internal/api/mcp"
	"github.com/agentvm/agentvm/internal/api/tenant"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/test/apitest"
)

// The tools themselves are tested over HTTP, in package api.
func TestStreamEndsDuringACall(t *testing.T) {
	for _, how := range []string{"signal", "hang-up"} {
		t.Run(how, func(t *testing.T) {
			started := make(chan struct{})
			fake := &apitest.Fake{Code: func(ctx context.Context, _ backend.Code) backend.CodeResult {
				close(started)
				<-ctx.Done()
				return backend.CodeResult{}
			}}
			s := config.Default()
			s.UseImage("base")
			gate, err := tenant.New(fake, &s, settings.Node{RunDir: t.TempDir()}, slog.New(slog.DiscardHandler))
			if err != nil {
				t.Fatal(err)
			}
			in, requests := io.Pipe()
			answers, out := io.Pipe()
			ctx, signal := context.WithCancel(t.Context())
			defer signal()
			ended := make(chan error, 1)
			go func() { ended <- mcp.ServeStream(ctx, in, out, gate.Account("alice"), "own") }()

			tools := apitest.Connect(t, &sdk.IOTransport{Reader: answers, Writer: requests})
			go tools.CallTool(t.Context(), &sdk.CallToolParams{Name: "run_code", Arguments: map[string]string{"code": "1"}}) //nolint:errcheck // It is cut off.
			<-started
			tools.Call("list_sandboxes", "{}", false, `"own" running`)
			if how == "signal" {
				signal()
			} else {
				_ = requests.Close()
			}
			select {
			case err := <-ended:
				if err != nil {
					t.Error(err)
				}
			case <-time.After(10 * time.Second):
				t.Error("the server goes on")
			}
			_ = out.Close()
		})
	}
}
