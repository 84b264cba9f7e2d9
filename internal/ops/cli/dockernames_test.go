package cli

import (
	"io"
	"net"
	"net/http"
	"os"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/agentvm/agentvm/internal/sandbox/inventory"
)

// mockDocker serves where DOCKER_HOST points, and returns the count of its requests.
func mockDocker(t *testing.T, handle http.HandlerFunc) *atomic.Int32 {
	socket := t.TempDir() + "/s"
	t.Setenv("DOCKER_HOST", "unix://"+socket)
	listener, err := net.Listen("unix", socket)
	if err != nil {
		t.Fatal(err)
	}
	var requests atomic.Int32
	server := http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		requests.Add(1)
		handle(w, r)
	})}
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(func() { _ = server.Close() })
	return &requests
}

func answer(body string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, body) }
}

func putSandbox(t *testing.T, dir, namespace, id string) {
	record := inventory.Record{Version: 1, ID: id, Namespace: namespace, Status: "running", ShimPID: os.Getpid()}
	if err := inventory.WriteJSON(dir+"/sandboxes/"+namespace+id+".json", record); err != nil {
		t.Fatal(err)
	}
}

func TestDockerNames(t *testing.T) {
	dir, config := node(t)
	requests := mockDocker(t, answer(`[{"Id": "aaa", "Names": ["/db", "/web/alias"]}, {"Id": "bbb", "Names": ["/ended"]}]`))
	putSandbox(t, dir, "default", "aaa")
	if stdout, _, _ := run("ls", config); requests.Load() != 0 {
		t.Errorf("Docker was asked about a container that is not its own:\n%s", stdout)
	}

	putSandbox(t, dir, "moby", "aaa")
	putSandbox(t, dir, "moby", "ccc")
	if stdout, _, _ := run("ls", "--json", config); strings.Count(stdout, `"name": "db"`) != 1 || requests.Load() != 1 {
		t.Errorf("after %d requests:\n%s", requests.Load(), stdout)
	}

	if err := os.MkdirAll(dir+"/audit/moby/bbb", 0o700); err != nil {
		t.Fatal(err)
	}
	put(t, dir+"/audit/moby/bbb/audit.jsonl", `{"version": 1, "target": "seen.test"}`+"\n")
	if stdout, stderr, _ := run("audit", "ended", config); !strings.Contains(stdout, "seen.test") {
		t.Errorf("the log of a stopped container: %s%s", stdout, stderr)
	}
}

func TestLsNeedsNoDocker(t *testing.T) {
	for name, start := range map[string]func(*testing.T){
		"absent":   func(t *testing.T) { t.Setenv("DOCKER_HOST", "unix://"+t.TempDir()+"/s") },
		"refusing": func(t *testing.T) { mockDocker(t, answer(`{"message": "authorization denied"}`)) },
		"silent": func(t *testing.T) {
			mockDocker(t, func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() })
		},
	} {
		t.Run(name, func(t *testing.T) {
			start(t)
			dir, config := node(t)
			putSandbox(t, dir, "moby", "aaa")
			if stdout, stderr, status := run("ls", config); status != 0 || !strings.Contains(stdout, "aaa") {
				t.Errorf("status %d: %s%s", status, stdout, stderr)
			}
		})
	}
}
