package api_test

import (
	"context"
	"encoding/base64"
	"path"
	"strings"
	"sync"
	"testing"
	"time"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/agentvm/agentvm/internal/api"
	"github.com/agentvm/agentvm/internal/api/backend"
)

const png = "\x89PNG\r\n\x1a\n\x00"

func TestToolsNeedNoSetUp(t *testing.T) {
	r := newRig(t, `limits.output = "1k"`)
	r.fake.Code = func(_ context.Context, code backend.Code) backend.CodeResult {
		if code.Source == "loop" {
			return backend.CodeResult{Outcome: backend.TimedOut, Stdout: "so far"}
		}
		return backend.CodeResult{Outcome: backend.Completed, Value: "42", Images: [][]byte{[]byte(png)}}
	}
	tools := r.serve().alice.MCP("")
	_, media := tools.Call("run_code", `{"code":"plot()"}`, false, "42\n[Images: 1.]\n[This was done in a new sandbox")
	r.equal("the chart", media[0], &sdk.ImageContent{MIMEType: "image/png", Data: []byte(png)})
	tools.Call("run_code", `{"code":"loop"}`, true, "so far\n[The code ran out of time")
	tools.Call("run_code", `{"code":"1","timeout_seconds":9999}`, true, "at most 3600")
	tools.Call("run_code", `{}`, true, "code")
	tools.Call("run_command", `{"command":"ls","cwd":"/"}`, false, `"ls"] in "/"`)
	tools.Call("run_command", `{"command":"serve","background":true}`, false, "Running, as cmd_1")
	tools.Call("check_command", `{"command_id":"cmd_1","kill":true}`, false, "Exit code 137")

	tools.Call("write_file", `{"path":"d/a.txt","content":"héllo"}`, false, "/mnt/data/d/a.txt (6 bytes)")
	text, _ := tools.Call("read_file", `{"path":"/mnt/data/d/a.txt"}`, false, "")
	r.equal("the text", text, "héllo")
	tools.Call("write_file", `{"path":"a.png","base64":true,"content":"`+base64.StdEncoding.EncodeToString([]byte(png))+`"}`, false, "9 bytes")
	_, media = tools.Call("read_file", `{"path":"a.png"}`, false, "not UTF-8")
	r.equal("the picture", media[0], &sdk.ImageContent{MIMEType: "image/png", Data: []byte(png)})
	tools.Call("write_file", `{"path":"b","base64":true,"content":"AP8="}`, false, "2 bytes")
	_, media = tools.Call("read_file", `{"path":"b"}`, false, "not UTF-8")
	r.equal("the bytes", media[0].(*sdk.EmbeddedResource).Resource.Blob, []byte{0, 255})
	tools.Call("write_file", `{"path":"b","base64":true,"content":"?"}`, true, "not base64")
	tools.Call("write_file", `{"path":"b","content":"`+strings.Repeat("a", 1025)+`"}`, false, "1025 bytes")
	tools.Call("read_file", `{"path":"b"}`, true, "the limit is 1024")
	tools.Call("list_files", `{}`, false, "/mnt/data/a.png (9 bytes)\n/mnt/data/b (1025 bytes)\n/mnt/data/d/a.txt")

	fork, _ := tools.Call("fork_sandbox", `{}`, false, "sandbox_id: cntr_")
	tools.Call("create_sandbox", `{"image":"base"}`, false, "sandbox_id: cntr_")
	tools.Call("read_file", `{"path":"d/a.txt"}`, false, "héllo") // The default is still the first.
	tools.Call("delete_sandbox", `{"sandbox_id":"`+strings.Fields(fork)[1]+`"}`, false, "Deleted")
	text, _ = tools.Call("list_sandboxes", `{}`, false, `"mcp" running base`)
	r.equal("the sandboxes", strings.Count(text, "cntr_"), 2)
}

func TestDefaultSandboxIsMadeOnceAndFoundAgain(t *testing.T) {
	r := newRig(t)
	r.fake.Creating = func() error {
		time.Sleep(100 * time.Millisecond)
		return nil
	}
	full, only := r.serve(), r.serve(api.MCPRoute)
	only.alice.Want(404, "GET /containers", "")
	var racing sync.WaitGroup
	for _, s := range []server{full, only, full, only} {
		tools := s.alice.MCP("")
		racing.Go(func() {
			if result, err := tools.CallTool(t.Context(), &sdk.CallToolParams{Name: "list_files"}); err != nil || result.IsError {
				t.Errorf("%v, %v", result, err)
			}
		})
	}
	racing.Wait()
	listed := full.alice.Want(200, "GET /containers", "")
	r.equal("the sandboxes", listed.Get("data.#"), 1)

	full.alice.MCP("?sandbox=other").Call("list_files", "{}", false, "new sandbox")
	full.bob.MCP("").Call("list_files", "{}", false, "new sandbox")
	r.fake.Set(alices(path.Base(listed.Get("first_id"))), backend.Expired)
	full.alice.MCP("").Call("list_files", "{}", false, "new sandbox")
}

// Most clients still open with an initialize request.
func TestToolsWorkOnAnOlderProtocol(t *testing.T) {
	r := newRig(t)
	alice := r.serve().alice
	for _, step := range [][2]string{
		{`"initialize","params":{"protocolVersion":"2025-06-18","capabilities":{},"clientInfo":{"name":"a","version":"1"}}`, `"protocolVersion":"2025-06-18"`},
		{`"tools/call","params":{"name":"run_code","arguments":{"code":"echoed"}}`, "echoed"},
	} {
		a := alice.Want(200, "POST /mcp", `{"jsonrpc":"2.0","id":1,"method":`+step[0]+"}",
			"Accept", "application/json, text/event-stream", "MCP-Protocol-Version", "2025-06-18")
		r.contains("the answer", a.Body, step[1])
	}
}
