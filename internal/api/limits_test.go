package api_test

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/agentvm/agentvm/internal/api/backend"
	"github.com/agentvm/agentvm/test/apitest"
)

// begin sends a request's headers and the start of its body, and then stalls.
func (r *rig) begin(c apitest.Client, route, rest string) net.Conn {
	base, err := url.Parse(c.URL)
	r.check(err)
	conn, err := net.Dial("tcp", base.Host)
	r.check(err)
	r.Cleanup(func() { _ = conn.Close() })
	r.check(conn.SetDeadline(time.Now().Add(20 * time.Second)))
	_, err = fmt.Fprintf(conn, "%s HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer %s\r\n%s", strings.Replace(route, " ", " /v1", 1), c.Token, rest)
	r.check(err)
	return conn
}

func (r *rig) status(conn net.Conn) int {
	r.Helper()
	response, err := http.ReadResponse(bufio.NewReader(conn), nil)
	r.check(err)
	r.check(response.Body.Close())
	return response.StatusCode
}

func TestLargeBodiesAreRefusedUnread(t *testing.T) {
	r := newRig(t, `limits = {body = "1k", file = "2k", stall = "1h"}`)
	r.web(func(_ http.ResponseWriter, r *http.Request) { _, _ = io.Copy(io.Discard, r.Body) })
	alice := r.serve().alice
	container := alice.Create()
	const form = "Content-Type: multipart/form-data; boundary=b\r\n"
	for _, route := range []string{"/containers", "/mcp", container + "/code", container + "/files", container + "/ports/80/"} {
		r.equal(route, r.status(r.begin(alice, "POST "+route, form+"Content-Length: 20000\r\n\r\n")), 413)
	}
	chunk := "--b\r\nContent-Disposition: form-data; name=file; filename=a\r\n\r\n" + strings.Repeat("a", 20000)
	for _, route := range []string{container + "/code", container + "/files", container + "/ports/80/"} {
		conn := r.begin(alice, "POST "+route, fmt.Sprintf("%sTransfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n", form, len(chunk), chunk))
		r.equal(route+" without a length", r.status(conn), 413)
	}
	alice.Upload(200, container, "fits", strings.Repeat("a", 2048))
	r.contains("the refusal", alice.Upload(413, container, "over", strings.Repeat("a", 2049)).Body, "2048 bytes")
	r.equal("the files", alice.Want(200, "GET "+container+"/files", "").Get("data.#"), 1)
	alice.Token = "wrong"
	r.equal("without a token", r.status(r.begin(alice, "POST /containers", "Content-Length: 10\r\n\r\n")), 401)
}

func TestStalledClientsAreDroppedButSlowCodeIsNot(t *testing.T) {
	t.Parallel()
	r := newRig(t, `limits.stall = "1s"`)
	killed := make(chan struct{})
	r.fake.Command = func(_ context.Context, _ backend.Command, stream func(backend.Chunk) error) (result backend.CommandResult, err error) {
		defer close(killed)
		for data := []byte(strings.Repeat("y", 1<<16)); err == nil; {
			err = stream(backend.Chunk{Data: data})
		}
		return result, err
	}
	r.fake.Code = func(context.Context, backend.Code) backend.CodeResult {
		time.Sleep(2 * time.Second)
		return backend.CodeResult{Outcome: backend.Completed}
	}
	alice := r.serve().alice
	container := alice.Create()
	const yes = `{"command":"yes","stream":true}`
	r.begin(alice, "POST "+container+"/commands", fmt.Sprintf("Content-Length: %d\r\n\r\n%s", len(yes), yes))
	header, body := r.begin(alice, "GET /containers", ""), r.begin(alice, "POST /containers", "Content-Length: 9\r\n\r\n{")
	alice.Want(200, "POST "+container+"/code", `{"code":""}`)
	r.equal("a body that stops", r.status(body), 408)
	_, err := io.ReadAll(header)
	r.check(err)
	select {
	case <-killed:
	case <-time.After(20 * time.Second):
		t.Error("a command whose output is not read goes on")
	}
}

func TestQuotasHoldAcrossServers(t *testing.T) {
	r := newRig(t, `quota = {sandboxes = 3, memory = "100g"}`, `tokens.bob = {sandboxes = 10, memory = "5g"}`)
	r.fake.Creating = func() error {
		time.Sleep(100 * time.Millisecond)
		return nil
	}
	servers := []server{r.serve(), r.serve()}
	parent := servers[0].alice.Create()
	var racing sync.WaitGroup
	for i := range 12 {
		for _, try := range []func() apitest.Answer{
			func() apitest.Answer { return servers[i%2].alice.Do("POST /containers", `{"name":"a"}`) },
			func() apitest.Answer { return servers[i%2].alice.Do("POST "+parent+"/fork", "") },
			func() apitest.Answer {
				return servers[i%2].bob.Do("POST /containers", `{"name":"a","memory_limit":"2g"}`)
			},
		} {
			racing.Go(func() {
				if a := try(); a.Status != 200 && (a.Status != 429 || a.Header.Get("X-Should-Retry") != "false") {
					t.Errorf("status %d: %s", a.Status, a.Body)
				}
			})
		}
	}
	racing.Wait()
	alice, bob := servers[0].alice, servers[0].bob
	r.equal("alice's sandboxes", alice.Want(200, "GET /containers", "").Get("data.#"), 3)
	r.equal("bob's sandboxes", bob.Want(200, "GET /containers", "").Get("data.#"), 2)
	bob.Create(`"memory_limit":"1g"`)

	alice.Want(200, "POST "+parent+"/suspend", "")
	alice.MCP("").Call("run_code", `{"code":"1"}`, true, "may have 3 sandboxes")
	r.fake.Set(alices(parent), backend.Expired)
	alice.Create()
}

func TestFailedAndDeadCreatesFreeTheirRoom(t *testing.T) {
	r := newRig(t, `quota.sandboxes = 1`, `tokens.bob.sandboxes = 0`)
	var tried atomic.Bool
	r.fake.Creating = func() error {
		if !tried.Swap(true) {
			return errors.New("no luck")
		}
		return nil
	}
	s := r.serve()
	s.alice.Want(500, "POST /containers", `{"name":"a"}`)
	r.check(os.WriteFile(r.node.RunDir+"/api-locks/alice.claim-v1.DEAD.1024", nil, 0o600))
	s.alice.Create()
	s.bob.Want(429, "POST /containers", `{"name":"a"}`)
	left, err := os.ReadDir(r.node.RunDir + "/api-locks")
	r.check(err)
	r.equal("the locks left", left, "[]")
}

func TestRequestsAtOneTimeAreBounded(t *testing.T) {
	r := newRig(t, `quota.requests = 1`)
	started, finish := make(chan struct{}), make(chan struct{})
	r.fake.Code = func(context.Context, backend.Code) backend.CodeResult {
		close(started)
		<-finish
		return backend.CodeResult{Outcome: backend.Completed}
	}
	s := r.serve()
	container, ended := s.alice.Create(), make(chan int)
	go func() { ended <- s.alice.Do("POST "+container+"/code", `{"code":""}`).Status }()
	<-started
	r.equal("a second request", s.alice.Do("GET "+container+"/files", "").Status, 429)
	r.equal("an interrupt", s.alice.Do("POST "+container+"/interrupt", "").Status, 200)
	r.equal("another token's request", s.bob.Do("POST /containers", `{"name":"a"}`).Status, 200)
	close(finish)
	r.equal("the first request", <-ended, 200)
	s.alice.Want(200, "GET "+container+"/files", "")
}
