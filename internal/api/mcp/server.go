// Package mcp offers a token's sandboxes as tools of the Model Context Protocol.
//
// It has no sessions. A call that names no sandbox gets the token's newest one of a set name, so a restart of the
// server loses nothing.
package mcp

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net/http"
	"time"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/agentvm/agentvm/internal/api/backend"
	"github.com/agentvm/agentvm/internal/api/tenant"
	"github.com/agentvm/agentvm/internal/api/transcript"
	"github.com/agentvm/agentvm/internal/sys/version"
)

// DefaultSandbox is the name of the sandbox for calls that give no ID.
const DefaultSandbox = "mcp"

const instructions = `These tools run code in a sandbox: a Linux virtual machine that keeps its files, processes and Python variables
between calls. Just call run_code or run_command; a sandbox is made when one is first needed. Files are in /mnt/data, which is
also the working directory. The network may be closed or limited. A sandbox that is not used for a while expires.`

var schemas = sdk.NewSchemaCache()

// tools are those of one token.
type tools struct {
	gate    *tenant.Gate
	account *tenant.Account
	// name is the default sandbox's.
	name string
	// request ends when the client has gone, which the SDK tells only the calls of its newest protocol.
	request context.Context
}

func (t tools) server() *sdk.Server {
	server := sdk.NewServer(&sdk.Implementation{Name: "agentvm", Version: version.Version}, &sdk.ServerOptions{Instructions: instructions, SchemaCache: schemas})
	t.addRunning(server)
	t.addFiles(server)
	t.addSandboxes(server)
	return server
}

// ServeStream serves one client on a pair of pipes, until it closes in or ctx ends.
func ServeStream(ctx context.Context, in io.Reader, out io.Writer, gate *tenant.Gate, account *tenant.Account, sandbox string) error {
	// A longer line ends the session, so there is room for the largest file.
	limits := gate.Settings.Limits
	transport := &sdk.IOTransport{Reader: io.NopCloser(in), Writer: unclosed{out}, MaxLineLength: int(limits.Body + limits.File/3*4)}
	if err := (tools{gate, account, sandbox, ctx}).server().Run(ctx, transport); ctx.Err() == nil {
		return err
	}
	return nil
}

type unclosed struct{ io.Writer }

func (unclosed) Close() error { return nil }

// ServeHTTP answers one request of streamable HTTP, whose token and origin the caller has checked.
func ServeHTTP(w http.ResponseWriter, r *http.Request, gate *tenant.Gate, account *tenant.Account) {
	server := tools{gate, account, cmp.Or(r.URL.Query().Get("sandbox"), DefaultSandbox), r.Context()}.server()
	sdk.NewStreamableHTTPHandler(func(*http.Request) *sdk.Server { return server }, &sdk.StreamableHTTPOptions{
		Stateless: true, PropagateRequestCancellation: true, MaxRequestBodyBytes: int64(gate.Settings.Limits.Body),
		// That would refuse a reverse proxy's requests, and a page that rebinds a name has no token.
		DisableLocalhostProtection: true,
	}).ServeHTTP(w, r)
}

// reply is a tool's result. It has no structured form, which some clients would show in place of the images.
type reply struct {
	text   string
	media  []sdk.Content
	failed bool
}

// add registers a tool, whose arguments are In's fields.
func add[In any](t tools, server *sdk.Server, tool *sdk.Tool, run func(context.Context, In) (reply, error)) {
	sdk.AddTool(server, tool, func(ctx context.Context, _ *sdk.CallToolRequest, in In) (*sdk.CallToolResult, any, error) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		defer context.AfterFunc(t.request, cancel)()
		r, err := run(ctx, in)
		if err != nil && !tenant.Public(err) {
			if ctx.Err() == nil {
				t.gate.Log.Error("a tool failed", "tool", tool.Name, "token", t.account.Token, "error", err)
			}
			err = errors.New("the server failed; its log has the reason")
		}
		if err != nil {
			r = reply{text: transcript.Join(r.text, err.Error()), failed: true}
		}
		return &sdk.CallToolResult{Content: append([]sdk.Content{&sdk.TextContent{Text: r.text}}, r.media...), IsError: r.failed}, nil, nil
	})
}

// target is the argument that chooses a sandbox.
type target struct {
	SandboxID string `json:"sandbox_id,omitempty" jsonschema:"Leave out for the default sandbox, which is made when needed"`
}

func (t target) sandboxID() string { return t.SandboxID }

// addInSandbox registers a tool that works in a sandbox, and makes the default one if need be.
func addInSandbox[In interface{ sandboxID() string }](t tools, server *sdk.Server, tool *sdk.Tool, run func(context.Context, string, In) (reply, error)) {
	add(t, server, tool, func(ctx context.Context, in In) (reply, error) {
		id, made := in.sandboxID(), false
		if id == "" {
			box, isNew, err := t.account.Named(ctx, t.name)
			if err != nil {
				return reply{}, err
			}
			id, made = box.ID, isNew
		}
		ctx, notice := backend.WithNotice(ctx)
		r, err := run(ctx, id, in)
		at, restarted := notice.Restarted()
		r.text = transcript.Join(r.text,
			// A model whose last sandbox has expired must learn that its files are gone.
			note(made, "This was done in a new sandbox, "+id+", which is now the default."),
			note(restarted, "The sandbox was restarted at "+at.UTC().Format(time.RFC3339)+
				". Its files are kept, but its earlier processes, background commands and Python variables are gone."),
		)
		return r, err
	})
}

// note is a remark of ours beside a sandbox's output, if it applies.
func note(applies bool, text string) string {
	if !applies {
		return ""
	}
	return "[" + text + "]"
}
