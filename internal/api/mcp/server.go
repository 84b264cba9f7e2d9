// Package mcp offers a token's sandboxes as tools of the Model Context Protocol.
//
// The server keeps no sessions. A call without a sandbox ID goes to the token's newest sandbox with the default name, so a
// restart of the server loses nothing.
package mcp

import (
	"bufio"
	"bytes"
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

// tools implements the tools for one token.
type tools struct {
	account *tenant.Account
	// name is the name of the default sandbox.
	name string
	// request ends when the client disconnects. The SDK cancels a call for that reason only under its newest protocol version.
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
func ServeStream(ctx context.Context, in io.Reader, out io.Writer, account *tenant.Account, sandbox string) error {
	// A line over the limit ends the session, so the limit leaves room for the largest file in base64.
	limits := account.Gate.Settings.Limits
	transport := &sdk.IOTransport{Reader: io.NopCloser(in), Writer: unclosed{out}, MaxLineLength: int(limits.Body + limits.File/3*4)}
	if err := (tools{account, sandbox, ctx}).server().Run(ctx, transport); ctx.Err() == nil {
		return err
	}
	return nil
}

type unclosed struct{ io.Writer }

func (unclosed) Close() error { return nil }

// ServeHTTP serves one request of MCP's streamable HTTP transport. The caller has checked the token and the origin, and
// must send any error to the client.
func ServeHTTP(w http.ResponseWriter, r *http.Request, account *tenant.Account) error {
	limit := account.Gate.Settings.Limits.Body
	if r.ContentLength > int64(limit) {
		return tenant.BodyTooLarge(limit)
	}
	// The calls of a batch would run in parallel but count as one request. Current MCP has no batches.
	body := bufio.NewReader(r.Body)
	start, _ := body.Peek(64) // The SDK's read gets the same error.
	if !bytes.HasPrefix(bytes.TrimSpace(start), []byte("{")) {
		return backend.Invalid("the body must be one JSON-RPC message, and not a batch")
	}
	r.Body = io.NopCloser(body)
	server := tools{account, cmp.Or(r.URL.Query().Get("sandbox"), DefaultSandbox), r.Context()}.server()
	sdk.NewStreamableHTTPHandler(func(*http.Request) *sdk.Server { return server }, &sdk.StreamableHTTPOptions{
		Stateless: true, PropagateRequestCancellation: true, MaxRequestBodyBytes: int64(limit),
		// This protection would refuse a reverse proxy's requests. A DNS rebinding attack fails anyway, for lack of a token.
		DisableLocalhostProtection: true,
	}).ServeHTTP(w, r)
	return nil
}

// reply is a tool's result. It has no structured content, because some clients would show that in place of the images.
type reply struct {
	// notes follows text, and is the only part that is kept if the tool returns an error.
	text, notes string
	media       []sdk.Content
	failed      bool
}

// add registers a tool whose arguments are In's fields.
func add[In any](t tools, server *sdk.Server, tool *sdk.Tool, run func(context.Context, In) (reply, error)) {
	sdk.AddTool(server, tool, func(ctx context.Context, _ *sdk.CallToolRequest, in In) (*sdk.CallToolResult, any, error) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		defer context.AfterFunc(t.request, cancel)()
		r, err := run(ctx, in)
		if _, public := errors.AsType[backend.PublicError](err); err != nil && !public {
			if ctx.Err() == nil {
				t.account.Gate.Log.Error("a tool failed", "tool", tool.Name, "token", t.account.Token, "error", err)
			}
			err = errors.New("the server failed; its log has the reason")
		}
		if err != nil {
			r = reply{text: transcript.Join(r.notes, err.Error()), failed: true}
		}
		return &sdk.CallToolResult{Content: append([]sdk.Content{&sdk.TextContent{Text: transcript.Join(r.text, r.notes)}}, r.media...), IsError: r.failed}, nil, nil
	})
}

// target is the argument that chooses a sandbox.
type target struct {
	SandboxID string `json:"sandbox_id,omitempty" jsonschema:"Leave out for the default sandbox, which is made when needed"`
}

func (t target) sandboxID() string { return t.SandboxID }

// addInSandbox registers a tool that works in a sandbox, and creates the default sandbox when it is needed.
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
		at := notice.Restarted()
		r.notes = transcript.Join(
			// A model whose last sandbox has expired must learn that its files are gone.
			note(made, "This was done in a new sandbox, "+id+", which is now the default."),
			note(!at.IsZero(), "The sandbox was restarted at "+at.UTC().Format(time.RFC3339)+
				". Its files are kept, but its earlier processes, background commands and Python variables are gone."),
		)
		return r, err
	})
}

// note returns text in brackets, which set it apart from the sandbox's output, or "" if it does not apply.
func note(applies bool, text string) string {
	if !applies {
		return ""
	}
	return "[" + text + "]"
}
