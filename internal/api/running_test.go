package api_test

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/coder/websocket"
	"github.com/openai/openai-go/v3/responses"

	"github.com/agentvm/agentvm/internal/api/backend"
	"github.com/agentvm/agentvm/test/apitest"
)

func TestCodeIsShapedLikeOpenAIs(t *testing.T) {
	r := newRig(t)
	r.fake.Code = func(_ context.Context, code backend.Code) backend.CodeResult {
		if code.Source == "chart" {
			return backend.CodeResult{
				Outcome: backend.Completed, Stdout: code.Timeout.String(), Stderr: "warned\n", Value: "42", Images: [][]byte{[]byte("PNG")},
				Files: []backend.File{{ID: "cfile_1", Path: "/mnt/data/a", Source: backend.FromCode}},
			}
		}
		return backend.CodeResult{Outcome: backend.Outcome(code.Source), Error: &backend.CodeError{Name: "E", Value: code.Timeout.String()}}
	}
	alice := r.serve().alice
	code := "POST " + alice.Create() + "/code"
	a := alice.Want(200, code, `{"code":"chart","timeout_seconds":1.5}`)
	var call responses.ResponseCodeInterpreterToolCall
	r.check(json.Unmarshal([]byte(a.Body), &call))
	r.equal("the call", []any{call.Status, call.Outputs[0].AsLogs().Logs, call.Outputs[1].AsImage().URL}, "[completed 1.5s\nwarned\n42 data:image/png;base64,UE5H]")
	r.equal("its parts", []string{a.Get("result"), a.Get("error"), a.Get("files.0.path")}, "[42 <nil> /mnt/data/a]")
	for outcome, status := range map[string]string{"failed": "failed", "timed_out": "incomplete", "interrupted": "incomplete"} {
		a := alice.Want(200, code, `{"code":"`+outcome+`"}`)
		r.equal(outcome, []string{a.Get("status"), a.Get("outcome"), a.Get("outputs.0.logs")}, []string{status, outcome, "E: 5m0s"})
	}
	for _, body := range []string{`{}`, `{"code":"","timeout_seconds":0}`, `{"code":"","timeout_seconds":3601}`, `{"code":"","timeout_seconds":"5"}`} {
		alice.Want(400, code, body)
	}
}

func TestCommands(t *testing.T) {
	r := newRig(t)
	alice := r.serve().alice
	commands := alice.Create() + "/commands"
	for body, want := range map[string]string{
		`{"command":"ls *"}`: `0 ["/bin/sh" "-c" "ls *"] in "" with map[] and "" for 5m0s`,
		`{"argv":["cat"],"cwd":"/","env":{"A":"b"},"stdin":"in","timeout_seconds":2}`: `0 ["cat"] in "/" with map[A:b] and "in" for 2s`,
		`{"argv":["serve"],"background":true}`:                                        `<nil> ["serve"] in "" with map[] and "" for 0s`,
	} {
		a := alice.Want(200, "POST "+commands, body)
		r.equal(body, a.Get("exit_code")+" "+a.Get("stdout"), want)
	}
	r.equal("in the background", alice.Want(200, "GET "+commands+"/cmd_1", "").Get("status"), "running")
	r.equal("killed", alice.Want(200, "DELETE "+commands+"/cmd_1", "").Get("exit_code"), 137)
	alice.Want(404, "GET "+commands+"/cmd_2", "")
	for _, body := range []string{`{}`, `{"command":"a","argv":["a"]}`, `{"command":["a"]}`, `{"command":"a","stream":true,"background":true}`} {
		alice.Want(400, "POST "+commands, body)
	}
}

func TestStreamKeepsCharactersWhole(t *testing.T) {
	r := newRig(t)
	r.fake.Command = func(_ context.Context, c backend.Command, stream func(backend.Chunk) error) (backend.CommandResult, error) {
		if c.Argv[0] == "missing" {
			return backend.CommandResult{}, backend.ErrInvalid
		}
		for i, piece := range []string{"a\xf0\x9f", "\xc3", "\x98", "\xa9", "\x80\n\n\xe2"} {
			if err := stream(backend.Chunk{Stderr: i%2 == 1, Data: []byte(piece)}); err != nil {
				return backend.CommandResult{}, err
			}
		}
		return backend.CommandResult{Outcome: backend.Completed, ExitCode: 3}, map[string]error{"crash": backend.ErrSandbox}[c.Argv[0]]
	}
	doc, err := apitest.Document()
	r.check(err)
	alice := r.serve().alice
	commands := "POST " + alice.Create() + "/commands"
	alice.Want(400, commands, `{"argv":["missing"],"stream":true}`)
	for program, last := range map[string]string{"fine": "exit 3 <nil>", "crash": "error <nil> sandbox_failed"} {
		var got []string
		for event := range strings.SplitSeq(strings.TrimSpace(alice.Want(200, commands, `{"argv":["`+program+`"],"stream":true}`).Body), "\n\n") {
			name, data, _ := strings.Cut(strings.TrimPrefix(event, "event: "), "\ndata: ")
			var value any
			r.check(json.Unmarshal([]byte(data), &value))
			r.check(doc.Components.Schemas["CommandEvent"].Value.VisitJSON(value))
			if a := (apitest.Answer{Body: data}); strings.HasPrefix(name, "std") {
				got = append(got, name+" "+a.Get("text"))
			} else {
				got = append(got, name+" "+a.Get("command.exit_code")+" "+a.Get("error.code"))
			}
		}
		r.equal(program, got, []string{"stdout a", "stderr é", "stdout 😀\n\n", "stdout \uFFFD", last})
	}
}

// echoTerminal prints its spec, echoes its input and resizes, and exits on "q".
type echoTerminal struct {
	io.Reader
	screen net.Conn
}

func newEchoTerminal(spec backend.TerminalSpec) backend.Terminal {
	near, far := net.Pipe()
	return echoTerminal{io.MultiReader(strings.NewReader(fmt.Sprint(spec.Argv, spec.Rows, spec.Columns)), near), far}
}

func (e echoTerminal) Write(keys []byte) (int, error) {
	if string(keys) == "q" {
		return 1, e.Close()
	}
	return e.screen.Write(keys)
}

func (e echoTerminal) Resize(rows, columns uint16) error {
	_, err := fmt.Fprint(e.screen, rows, columns)
	return err
}

func (e echoTerminal) Close() error  { return e.screen.Close() }
func (e echoTerminal) ExitCode() int { return 7 }

// exchange sends a message unless it is empty, and returns the next message received, or the socket's close status.
func (r *rig) exchange(conn *websocket.Conn, message string) string {
	if kind := websocket.MessageBinary; message != "" {
		if message[0] == '{' {
			kind = websocket.MessageText
		}
		r.check(conn.Write(r.Context(), kind, []byte(message)))
	}
	_, data, err := conn.Read(r.Context())
	if err != nil {
		return websocket.CloseStatus(err).String()
	}
	return string(data)
}

func TestTerminal(t *testing.T) {
	r := newRig(t)
	r.fake.Terminal = newEchoTerminal
	alice := r.serve().alice
	container := alice.Create()
	alice.Want(400, "GET "+container+"/terminal", "")
	alice.Want(400, "GET "+container+"/terminal?rows=70000", "", "Upgrade", "websocket")

	conn := alice.Socket(container + "/terminal?command=top&rows=50")
	for _, step := range [][2]string{
		{"", "[/bin/sh -c top] 50 80"}, {"\xff\x03", "\xff\x03"}, {`{"type":"input","text":"ls"}`, "ls"}, {`{"type":"resize","rows":9,"columns":8}`, "9 8"},
		{"q", `{"type":"exit","exit_code":7}`}, {"", "StatusNormalClosure"},
	} {
		r.equal("after "+step[0], r.exchange(conn, step[0]), step[1])
	}

	browser, protocol := alice, "bearer."+alice.Token
	browser.Token = ""
	conn = browser.Socket(container+"/terminal", "agentvm.terminal", protocol)
	r.equal("the browser's terminal", conn.Subprotocol()+r.exchange(conn, ""), "agentvm.terminal[] 24 80")
	r.equal("a bad message", r.exchange(conn, `{"type":"resize"}`), "StatusUnsupportedData")
	browser.Want(401, "GET "+container+"/ports/80/terminal", "", "Sec-WebSocket-Protocol", protocol)
}

func TestResponseTellsOfARestartInItsHeader(t *testing.T) {
	r := newRig(t)
	r.fake.Command = func(ctx context.Context, _ backend.Command, _ func(backend.Chunk) error) (backend.CommandResult, error) {
		backend.NoteRestart(ctx, time.Unix(1700000000, 0))
		return backend.CommandResult{ID: "cmd_0", Outcome: backend.Completed}, nil
	}
	alice := r.serve().alice
	answer := alice.Want(200, "POST "+alice.Create()+"/commands", `{"command":"true"}`)
	r.equal("the header and the field", []string{answer.Header.Get("X-Sandbox-Restarted-At"), answer.Get("restarted")}, "[1700000000 true]")
}
