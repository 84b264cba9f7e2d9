//go:build e2e

package e2e

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/agentvm/agentvm/internal/api/backend"
	"github.com/agentvm/agentvm/internal/api/backend/containerd"
	"github.com/agentvm/agentvm/test/apitest"
	"github.com/agentvm/agentvm/test/e2e/world"
)

const apiInterpreter = "agentvm.test/interpreter:latest"

// apiRig drives the real server with the token alice. All its traffic is checked against the OpenAPI document.
type apiRig struct {
	*rig
	api apitest.Client
	// flags choose the settings and the image.
	flags  []string
	server *exec.Cmd
	// log collects the logs of all the servers that the rig starts.
	log *buffer
}

// onAPI prepares the settings and the token, but starts no server.
func onAPI(t *testing.T, image string) *apiRig {
	if _, err := client.GetImage(t.Context(), image); err != nil {
		t.Skipf("this needs `test/with-env --image interpreter`: %v", err)
	}
	r := &apiRig{rig: onAgentvm(t), log: &buffer{}, flags: []string{"--settings", t.TempDir() + "/api.toml", "--image", image}}
	if image == apiInterpreter { // The first use of this image builds its disk.
		var cancel context.CancelFunc
		r.ctx, cancel = context.WithTimeout(context.Background(), limit(3*time.Minute))
		t.Cleanup(cancel)
	}
	r.configure()
	r.api = apitest.Client{T: t, Token: r.must("agentvm", "token", "create", "alice", r.flags[0], r.flags[1])}
	r.Cleanup(r.deleteAll)
	return r
}

func (r *apiRig) configure(lines ...string) {
	r.write(r.flags[1], fmt.Sprintf("token_dir = '%s.tokens'\ndefaults.timeout = '1h'\nnode.resolvers = [%q]\n%s\n", r.flags[1], world.Resolver, strings.Join(lines, "\n")))
}

func (r *apiRig) deleteAll() {
	ctx := context.Background()
	service, err := containerd.Open(ctx, containerd.Config{})
	r.check(err)
	all, err := service.List(ctx, backend.AnyOwner)
	r.check(err)
	for _, box := range all {
		r.check(service.Delete(ctx, backend.Ref{Owner: box.Owner, ID: box.ID}))
	}
	r.check(service.Close())
}

// start runs `agentvm serve` or `agentvm mcp` on a free port.
func (r *apiRig) start(command string) {
	server := r.command(append([]string{"agentvm", command, "--listen", "127.0.0.1:0"}, r.flags...)...)
	server.Stderr, server.Cancel = io.MultiWriter(r.Output(), r.log), func() error { return server.Process.Signal(syscall.SIGTERM) }
	server.WaitDelay = limit(10 * time.Second)
	stdout, err := server.StdoutPipe()
	r.check(err)
	r.check(server.Start())
	r.Cleanup(func() {
		if server.ProcessState == nil {
			_ = server.Cancel() // The test's deadline may have ended it.
			if err := server.Wait(); !server.ProcessState.Success() {
				r.Errorf("the server ended with %v", err)
			}
		}
	})
	url, err := bufio.NewReader(stdout).ReadString('\n')
	r.check(err)
	r.server, r.api.URL = server, strings.TrimSuffix(strings.TrimSpace(url), "/mcp")
}

func (r *apiRig) killServer() {
	r.check(r.server.Process.Signal(os.Kill))
	r.equal("the server's end", fmt.Sprint(r.server.Wait()), "signal: killed")
}

// crash kills the server, and starts another.
func (r *apiRig) crash() {
	r.killServer()
	r.start("serve")
}

// sh returns the output of a script that must succeed.
func (r *apiRig) sh(container, script string) string {
	r.Helper()
	a := r.api.Want(200, "POST "+container+"/commands", fmt.Sprintf(`{"argv":["sh","-ec",%q]}`, script))
	if a.Get("exit_code") != "0" {
		r.Fatalf("%s: %s", script, a.Body)
	}
	return strings.TrimSpace(a.Get("stdout"))
}

func (r *apiRig) code(container, source string) apitest.Answer {
	r.Helper()
	return r.api.Want(200, "POST "+container+"/code", fmt.Sprintf(`{"code":%q}`, source))
}

func (r *apiRig) status(container string) string {
	r.Helper()
	return r.api.Want(200, "GET "+container, "").Get("status")
}
