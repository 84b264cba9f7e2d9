//go:build e2e

package e2e

import (
	"bufio"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"path"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/coder/websocket"
	"github.com/openai/openai-go/v3"
	"github.com/openai/openai-go/v3/responses"
)

func TestAPIOpenAIGoClient(t *testing.T) {
	r := onAPI(t, busybox)
	w := r.startWorld()
	r.configure(fmt.Sprintf("widest_policy = %q", r.policy("allow: [api.test, other.test]\ntrust: ["+r.write(r.TempDir()+"/ca.pem", string(w.CA))+"]")))
	r.start("serve")
	containers := r.api.OpenAI().Containers
	r.api.Want(403, "POST /containers", `{"name":"a","network_policy":{"type":"allowlist","allowed_domains":["untrusted.test"]}}`)
	box, err := containers.New(r.ctx, openai.ContainerNewParams{
		Name: "go", MemoryLimit: "1g", ExpiresAfter: openai.ContainerNewParamsExpiresAfter{Anchor: "last_active_at", Minutes: 90},
		NetworkPolicy: openai.ContainerNewParamsNetworkPolicyUnion{OfAllowlist: &responses.ContainerNetworkPolicyAllowlistParam{
			AllowedDomains: []string{"api.test"},
			DomainSecrets:  []responses.ContainerNetworkPolicyDomainSecretParam{{Domain: "api.test", Name: "KEY", Value: secret}},
		}},
	})
	r.check(err)
	container := "/containers/" + box.ID
	placeholder := r.sh(container, "wget -qO/dev/null http://api.test/; if wget -qO- http://other.test/; then exit 1; fi; echo $KEY")
	r.equal("whether the sandbox has a placeholder", placeholder != "" && placeholder != secret, true)

	content := strings.Repeat(rand.Text()+"\x00\xff", scaled(40000))
	_, err = containers.Files.New(r.ctx, box.ID, openai.ContainerFileNewParams{File: openai.File(strings.NewReader(content), "in/data.bin", "application/octet-stream")})
	r.check(err)
	r.api.Upload(400, container, "../outside", "a")
	r.sh(container, "cp in/data.bin copy.bin")
	var files []openai.ContainerFileListResponse
	pages := containers.Files.ListAutoPaging(r.ctx, box.ID, openai.ContainerFileListParams{Limit: openai.Int(1)})
	for pages.Next() {
		files = append(files, pages.Current())
	}
	r.check(pages.Err())
	if len(files) != 2 || files[0].Path != "/mnt/data/copy.bin" || files[0].Source != "assistant" || files[1].Source != "user" {
		r.Fatalf("the files are %v", files)
	}
	download, err := containers.Files.Content.Get(r.ctx, box.ID, files[0].ID)
	r.check(err)
	copied, err := io.ReadAll(download.Body)
	r.check(errors.Join(err, download.Body.Close()))
	r.equal("whether the copy is the same", string(copied) == content, true)
	r.check(containers.Files.Delete(r.ctx, box.ID, files[0].ID))
	r.api.Want(404, "GET "+container+"/files/"+files[0].ID, "")
	r.equal("code without Python", r.api.Want(400, "POST "+container+"/code", `{"code":"1"}`).Get("error.code"), "no_kernel")

	bob := r.api
	bob.Token = r.must("agentvm", "token", "create", "bob", r.flags[0], r.flags[1])
	bob.Want(404, "DELETE "+container, "")
	listed, err := containers.List(r.ctx, openai.ContainerListParams{})
	r.check(err)
	r.equal("the list", fmt.Sprintf("%d %s %d", len(listed.Data), listed.Data[0].MemoryLimit, listed.Data[0].ExpiresAfter.Minutes), "1 1g 90")
	r.check(containers.Delete(r.ctx, box.ID))
	r.api.Want(404, "GET "+container, "")
}

func TestAPITerminalStreamAndPort(t *testing.T) {
	r := onAPI(t, busybox)
	r.start("serve")
	container := r.api.Create()

	terminal := r.api.Socket(container + "/terminal?rows=30")
	r.check(terminal.Write(r.ctx, websocket.MessageText, []byte(`{"type":"resize","rows":40,"columns":100}`)))
	r.check(terminal.Write(r.ctx, websocket.MessageBinary, []byte("until stty size | grep '0 100'; do sleep 0.1; done; echo $((6*7)) $PWD; exit 5\n")))
	var screen strings.Builder
	for {
		_, data, err := terminal.Read(r.ctx)
		if screen.Write(data); err != nil {
			r.equal("how the socket closed", websocket.CloseStatus(err), websocket.StatusNormalClosure)
			break
		}
	}
	r.contains("the screen", screen.String(), "40 100", "42 /mnt/data", `{"type":"exit","exit_code":5}`)

	// The first event comes while the command still waits for its file.
	response, err := r.api.HTTP().Post(r.api.URL+container+"/commands", "application/json",
		strings.NewReader(`{"command":"echo early; until [ -e go ]; do sleep 0.1; done; echo late >&2; exit 3","stream":true}`))
	r.check(err)
	events := bufio.NewReader(response.Body)
	first, err := events.ReadString('}')
	r.check(err)
	r.contains("the first event", first, "event: stdout", `"early\n"`)
	r.api.Upload(200, container, "go", "")
	rest, err := io.ReadAll(events)
	r.check(errors.Join(err, response.Body.Close()))
	r.contains("the other events", string(rest), "event: stderr", `"late\n"`, "event: exit", `"exit_code":3`)

	r.api.Want(502, "GET "+container+"/ports/8000/", "")
	r.api.Upload(200, container, "cgi-bin/env", "#!/bin/sh\nprintf 'Content-Type: text/html\\r\\n\\r\\n'; env; head -c $CONTENT_LENGTH\n")
	server := r.api.Want(200, "POST "+container+"/commands", `{"command":"chmod +x cgi-bin/env; httpd -f -p 127.0.0.1:8000","background":true}`).Get("id")
	r.within(10*time.Second, "the port answers", func() bool { return r.api.Do("GET "+container+"/ports/8000/go", "").Status == 200 })
	r.api.Want(200, "POST "+container+"/suspend", "")
	page := r.api.Want(200, "POST "+container+"/ports/8000/cgi-bin/env?a=b", "the body")
	r.contains("the page", page.Body, "QUERY_STRING=a=b", "the body")
	r.equal("whether the sandbox saw the token", strings.Contains(page.Body, r.api.Token), false)
	r.equal("the killed server", r.api.Want(200, "DELETE "+container+"/commands/"+server, "").Get("status"), "killed")
}

func TestAPIKilledServerLosesNoSandboxFileOrJob(t *testing.T) {
	r := onAPI(t, busybox)
	r.configure("quota.sandboxes = 2")
	r.start("serve")
	container := r.api.Create()
	file := r.api.Upload(200, container, "kept", "before").Get("id")
	job := r.api.Want(200, "POST "+container+"/commands", `{"command":"until [ -e go ]; do sleep 0.2; done; cat kept","background":true}`).Get("id")
	asleep := "/containers/" + r.api.Want(200, "POST "+container+"/fork", "").Get("id")
	r.api.Want(200, "POST "+asleep+"/suspend", "")

	r.crash()
	r.equal("the states", r.status(container)+" "+r.status(asleep), "running suspended")
	r.api.Want(429, "POST /containers", `{"name":"a"}`)
	for _, each := range []string{container, asleep} {
		r.equal("the file", r.api.Want(200, "GET "+each+"/files/"+file+"/content", "").Body, "before")
		r.api.Upload(200, each, "go", "")
		r.within(10*time.Second, "the job ends", func() bool {
			a := r.api.Want(200, "GET "+each+"/commands/"+job, "")
			return a.Get("status")+" "+a.Get("stdout") == "completed before"
		})
	}
}

func TestAPISpentBalanceSuspends(t *testing.T) {
	r := onAPI(t, busybox)
	var spent atomic.Bool
	hook := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = fmt.Fprintf(w, `{"allow":%t}`, !spent.Load()) }))
	r.Cleanup(hook.Close)
	r.undo("rm", "-rf", "/var/lib/agentvm/billing-holds")
	r.configure("rates.running_hour = 3600", fmt.Sprintf("billing = {url = %q, secret_file = %q, interval = '1s', timeout = %q}",
		hook.URL, r.write(r.TempDir()+"/secret", rand.Text()), limit(5*time.Second)))
	r.start("serve")
	since := time.Now().Unix()
	container := r.api.Create()
	ended := make(chan int, 1)
	go func() {
		ended <- r.api.Do("POST "+container+"/commands", `{"command":"echo kept >/dev/shm/f; sleep 9999"}`).Status
	}()
	r.sh(container, "until [ -s /dev/shm/f ]; do sleep 0.1; done")

	spent.Store(true)
	r.equal("the command that was running", <-ended, 402)
	r.within(20*time.Second, "it is suspended", func() bool { return r.status(container) == "suspended" })
	r.killShim(container)
	r.crash()
	r.api.Want(402, "POST "+container+"/resume", "")
	r.api.Want(402, "POST /containers", `{"name":"a"}`)
	r.within(20*time.Second, "it is still suspended", func() bool { return r.status(container) == "suspended" })

	spent.Store(false)
	r.within(10*time.Second, "it may wake", func() bool { return r.api.Do("POST "+container+"/resume", "").Status == 200 })
	r.equal("its memory", r.sh(container, "cat /dev/shm/f"), "kept")
	used := r.api.Want(200, fmt.Sprint("GET /usage?since=", since), "")
	r.contains("the usage", used.Body, path.Base(container))
	if cost := used.Get("total.cost"); cost == "0" || cost != used.Get("total.running_seconds") {
		r.Errorf("the usage is %s", used.Body)
	}
	r.contains("the operator's report", r.must("agentvm", "usage", "--by", "token", r.flags[0], r.flags[1]), "alice", "USD")
}
