//go:build e2e

package e2e

import (
	"bytes"
	_ "embed"
	"fmt"
	"image/png"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"strings"
	"testing"
	"time"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/agentvm/agentvm/test/apitest"
)

//go:embed api_session.py
var apiSession string

func TestAPIOpenAIPythonClient(t *testing.T) {
	r := onAPI(t, apiInterpreter)
	r.start("serve")
	target, err := url.Parse(strings.TrimSuffix(r.api.URL, "/v1"))
	r.check(err)
	proxy := httputil.NewSingleHostReverseProxy(target)
	proxy.Transport = apitest.Client{T: t} // This transport checks the traffic, and adds no token.
	checked := httptest.NewServer(proxy)
	r.Cleanup(checked.Close)

	session := r.command("examples-python", "-c", apiSession)
	session.Env = append(os.Environ(), "OPENAI_API_KEY="+r.api.Token, "OPENAI_BASE_URL="+checked.URL+"/v1")
	r.equal("the session", r.succeeded("the session", r.finish(session)), "done")
}

func TestAPIKilledServerLosesNoVariable(t *testing.T) {
	r := onAPI(t, apiInterpreter)
	r.start("serve")
	container := r.api.Create()
	r.code(container, "import os, time; x = 41")
	// run starts code, and returns once the code is running.
	run := func(mark, source string) <-chan apitest.Answer {
		ended, api := make(chan apitest.Answer, 1), r.api
		go func() {
			ended <- api.Do("POST "+container+"/code", fmt.Sprintf(`{"code":%q}`, "open('"+mark+"', 'w').close()\n"+source))
		}()
		r.sh(container, "until [ -e "+mark+" ]; do sleep 0.1; done")
		return ended
	}

	cut := run("first", "while not os.path.exists('go'): time.sleep(0.1)\nx += 1")
	r.crash()
	r.equal("the status of the request that was cut off", (<-cut).Status, 0)
	r.api.Upload(200, container, "go", "")
	r.equal("the variable", r.code(container, "x").Get("result"), "42")

	endless := run("second", "time.sleep(9999)")
	r.api.Want(200, "POST "+container+"/interrupt", "")
	r.equal("the interrupted run", (<-endless).Get("outcome"), "interrupted")
	timed := r.api.Want(200, "POST "+container+"/code", `{"code":"time.sleep(9999)","timeout_seconds":1}`)
	r.equal("the run that timed out", timed.Get("outcome"), "timed_out")
	r.equal("the variable after those", r.code(container, "x").Get("result"), "42")
}

func (r *apiRig) stdioTools() apitest.Tools {
	server := r.command(append([]string{"agentvm", "mcp", "--as", "alice"}, r.flags...)...)
	server.Stderr = r.Output()
	return apitest.Connect(r.T, &sdk.CommandTransport{Command: server, TerminateDuration: limit(5 * time.Second)})
}

func (r *apiRig) httpTools() apitest.Tools {
	r.start("mcp")
	return r.api.MCP("")
}

// Each MCP transport continues the other's work, since both reach the same default sandbox of the token.
func TestAPIMCPCommandsAndFiles(t *testing.T) {
	r := onAPI(t, busybox)
	for i, tools := range []apitest.Tools{r.stdioTools(), r.httpTools()} {
		tools.Call("write_file", fmt.Sprintf(`{"path":"d/%d","content":"%d"}`, i, i), false, "1 bytes")
		tools.Call("run_command", `{"command":"cat d/* >all; ls missing"}`, true, "Exit code 1")
		tools.Call("list_files", `{"path":"d"}`, false, "/mnt/data/d/0")
		tools.Call("read_file", `{"path":"../../etc/passwd"}`, true, "/mnt/data")
		text, _ := tools.Call("read_file", `{"path":"all"}`, false, "")
		r.equal("the file", text, "01"[:i+1])
		r.check(tools.Close())
	}
}

func TestAPIMCPCodeChartAndFork(t *testing.T) {
	r := onAPI(t, apiInterpreter)
	for i, tools := range []apitest.Tools{r.stdioTools(), r.httpTools()} {
		tools.Call("run_code", `{"code":"runs = globals().get('runs', 0) + 1; f'run {runs}'"}`, false, fmt.Sprint("run ", i+1))
		_, media := tools.Call("run_code", `{"code":"import matplotlib.pyplot as plt; plt.plot([1, runs]); plt.show()"}`, false, "Images: 1")
		chart, err := png.Decode(bytes.NewReader(media[0].(*sdk.ImageContent).Data))
		r.check(err)
		r.equal("whether the chart has a size", chart.Bounds().Dx() > 300, true)
		tools.Call("run_code", `{"code":"1/0"}`, true, "ZeroDivisionError")

		text, _ := tools.Call("fork_sandbox", `{}`, false, "sandbox_id: ")
		fork := fmt.Sprintf(`"sandbox_id":%q}`, strings.Fields(text)[1])
		tools.Call("run_code", `{"code":"runs += 100; f'run {runs}'",`+fork, false, fmt.Sprint("run ", i+101))
		tools.Call("run_code", `{"code":"f'run {runs}.'"}`, false, fmt.Sprintf("run %d.", i+1))
		tools.Call("delete_sandbox", "{"+fork, false, "Deleted")
		r.check(tools.Close())
	}
}
