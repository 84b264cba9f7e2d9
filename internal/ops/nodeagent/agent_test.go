package nodeagent

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/agentvm/agentvm/internal/audit"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/atomicfile"
)

const goodPolicy = "version: 1\nallow: [a.example]\n"

// rig is a node and an API server. Its facts are what they have been told, and what they are to answer.
type rig struct {
	*testing.T
	dir   string
	node  settings.Node
	agent *Agent

	mu    sync.Mutex
	facts map[string]string
}

func (r *rig) set(name, value string) { r.update(name, func(string) string { return value }) }

func (r *rig) get(name string) string { return r.update(name, func(old string) string { return old }) }

func (r *rig) update(name string, change func(string) string) string {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.facts[name] = change(r.facts[name])
	return r.facts[name]
}

func (r *rig) fault(name string) error {
	if words := r.get(name); words != "" {
		return errors.New(words)
	}
	return nil
}

func (r *rig) Install(_ context.Context, settings []byte, ranges []netip.Prefix) error {
	if r.set("ranges", fmt.Sprint(ranges)); settings != nil {
		r.set("settings", string(settings))
	}
	r.set("installed", "yes")
	return r.fault("install fault")
}

func (r *rig) Uninstall(context.Context) error {
	if r.get("uninstall fault") == "" {
		r.set("installed", "")
	}
	return r.fault("uninstall fault")
}

func (r *rig) Doctor(context.Context) error     { return r.fault("doctor fault") }
func (r *rig) Settings() (settings.Node, error) { return r.node, nil }

// stream is a fact that grows.
type stream struct {
	*rig
	name string
}

func (s stream) Write(p []byte) (int, error) {
	s.update(s.name, func(old string) string { return old + string(p) })
	return len(p), nil
}

func (r *rig) ServeHTTP(w http.ResponseWriter, request *http.Request) {
	if request.Header.Get("Authorization") != "Bearer "+r.get("token") {
		http.Error(w, `{"message": "the token has expired"}`, http.StatusUnauthorized)
		return
	}
	switch request.Method + " " + request.URL.Path + " " + request.Header.Get("Content-Type") + r.get("old server") {
	case "GET /api/v1/nodes/one ", "GET /api/v1/nodes/one yes":
		_, _ = w.Write([]byte(`{"spec": {"podCIDRs": ["10.244.1.0/24"]}}`))
	case "GET /apis/networking.k8s.io/v1/servicecidrs ":
		_, _ = w.Write([]byte(`{"items": [{"spec": {"cidrs": ["10.96.0.0/16", "fd00::/108"]}}]}`))
	case "PATCH /api/v1/nodes/one application/merge-patch+json":
		var patch struct{ Metadata map[string]map[string]string }
		if err := json.NewDecoder(request.Body).Decode(&patch); err != nil {
			r.Error(err)
		}
		r.set("label", patch.Metadata["labels"][ReadyLabel])
		r.set("status", patch.Metadata["annotations"][StatusAnnotation])
		_, _ = w.Write([]byte("{}"))
	default:
		http.NotFound(w, request)
	}
}

func newRig(t *testing.T) *rig {
	dir := t.TempDir()
	r := &rig{T: t, dir: dir, facts: map[string]string{"token": "first"}}
	r.node = settings.Node{StateDir: dir + "/state", PolicyDir: dir + "/policies", SecretDir: dir + "/secrets", AuditSize: 1 << 20}
	server := httptest.NewTLSServer(r)
	t.Cleanup(server.Close)
	r.write("account/ca.crt", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})))
	r.write("account/token", "first\n")
	cluster, err := NewCluster(server.Listener.Addr().String(), dir+"/account", "one")
	r.check(err)
	r.agent = &Agent{
		Host: r, Cluster: cluster, Volumes: dir + "/volumes", Interval: 2 * time.Millisecond, Audit: stream{r, "audit"}, Log: log.New(stream{r, "log"}, "", 0),
	}
	for _, volume := range []string{"settings", "policies", "secrets"} {
		r.project(volume)
	}
	return r
}

func (r *rig) check(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

func (r *rig) write(path, content string) {
	r.check(atomicfile.Place(r.dir+"/"+path, []byte(content), 0o644))
}

// project gives a volume new keys and values, as the kubelet does.
func (r *rig) project(volume string, pairs ...string) {
	dir, version := filepath.Join(r.agent.Volumes, volume), ".."+rand.Text()
	old, _ := os.Readlink(dir + "/..data")
	r.check(os.MkdirAll(filepath.Join(dir, version), 0o755))
	for i := 0; i < len(pairs); i += 2 {
		r.check(os.WriteFile(filepath.Join(dir, version, pairs[i]), []byte(pairs[i+1]), 0o644))
	}
	r.check(os.Symlink(version, dir+"/..next"))
	r.check(os.Rename(dir+"/..next", dir+"/..data"))
	if old != "" {
		r.check(os.RemoveAll(filepath.Join(dir, old)))
	}
}

func (r *rig) start(run func(context.Context)) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { run(ctx) })
	stop = func() { cancel(); running.Wait() }
	r.Cleanup(stop)
	return stop
}

// await waits until a fact, or a file if the name has a slash, holds the words. If there are none, it must be empty.
func (r *rig) await(name string, words ...string) {
	r.Helper()
	for end := time.Now().Add(20 * time.Second); ; time.Sleep(time.Millisecond) {
		got := r.get(name)
		if strings.Contains(name, "/") {
			content, _ := os.ReadFile(r.dir + "/" + name)
			got = string(content)
		}
		met := (got == "") == (len(words) == 0)
		for _, word := range words {
			met = met && strings.Contains(got, word)
		}
		if met {
			return
		} else if time.Now().After(end) {
			r.Fatalf("%s is %q, want %q. The log:\n%s", name, got, words, r.get("log"))
		}
	}
}

func TestTheLabelFollowsDoctor(t *testing.T) {
	r := newRig(t)
	r.set("label", "true")
	r.set("install fault", "no download")
	r.set("doctor fault", "no KVM")
	r.start(r.agent.Run)
	r.await("status", "no download")
	r.await("label")
	r.await("ranges", "[10.244.1.0/24 10.96.0.0/16 fd00::/108]")
	r.set("install fault", "")
	r.await("status", "no KVM")
	r.await("label")

	r.set("token", "second")
	r.await("log", "the token has expired")
	r.set("doctor fault", "")
	r.write("account/token", "second")
	r.await("label", "true")
	r.await("status", "ok")

	r.set("doctor fault", "no such VMM")
	r.project("settings", settingsKey, "vmm = 'qemu'")
	r.await("settings", "qemu")
	r.await("label")
}

func TestSettingsGoWithAConfigMapThatWasBroken(t *testing.T) {
	r := newRig(t)
	r.agent.Interval = 20 * time.Millisecond // The regular check then comes too late for the test.
	r.set("settings", "from an earlier agent")
	r.project("settings", settingsKey, "default_vcpu = 2")
	r.start(r.agent.Run)
	r.await("status", "default_vcpu")
	r.project("settings")
	r.await("settings")
}

func TestAServerWithoutServiceCIDRs(t *testing.T) {
	r := newRig(t)
	r.set("old server", "yes")
	if ranges, err := r.agent.Cluster.ranges(context.Background()); err != nil || fmt.Sprint(ranges) != "[10.244.1.0/24]" {
		t.Errorf("got %v, %v", ranges, err)
	}
}

func TestFilesAreKeptInStep(t *testing.T) {
	r := newRig(t)
	r.write("policies/local.yaml", "the node's")
	r.write("policies/same.yaml", goodPolicy)
	r.project("settings", settingsKey, "default_vcpus = 1")
	r.project("policies", "a.yaml", goodPolicy, "b.yaml", goodPolicy, "same.yaml", goodPolicy)
	r.project("secrets", "key", "hunter-one")
	stop := r.start(r.agent.Run)
	r.await("status", "ok")
	r.await("policies/a.yaml", goodPolicy)
	r.await("secrets/key", "hunter-one")
	for path, mode := range map[string]os.FileMode{"/secrets": 0o700, "/secrets/key": 0o600} {
		if info, err := os.Stat(r.dir + path); err != nil || info.Mode().Perm() != mode {
			t.Errorf("%s: %v, %v", path, info, err)
		}
	}

	r.project("settings", settingsKey, "default_vcpu = 2")
	r.project("secrets", "key", "hunter-two")
	r.project("policies", "a.yaml", "version: 1\nalow: []\n", "b.yaml", goodPolicy+"# new\n", "local.yaml", goodPolicy, "open.yaml", goodPolicy, "c.yml", goodPolicy)
	r.await("status", "default_vcpu", "a.yaml in the policies was not taken: line 2", "its own", "built-in", "end in .yaml")
	r.await("log", "alow")
	r.await("label", "true")
	r.await("settings", "default_vcpus = 1")
	r.await("policies/a.yaml", goodPolicy)
	r.await("policies/b.yaml", "# new")
	r.await("policies/open.yaml")
	r.await("secrets/key", "hunter-two")

	// A volume that cannot be read is not an empty one.
	r.check(os.Remove(r.agent.Volumes + "/policies/..data"))
	r.await("status", "..data")
	r.await("policies/a.yaml", goodPolicy)

	stop()
	for _, volume := range []string{"settings", "policies", "secrets"} {
		r.project(volume)
	}
	r.start(r.agent.Run)
	r.await("status", "ok")
	for _, gone := range []string{"policies/a.yaml", "policies/b.yaml", "secrets/key", "settings"} {
		r.await(gone)
	}
	r.await("policies/local.yaml", "the node's")
	r.await("policies/same.yaml", goodPolicy)
	if strings.Contains(r.get("log"), "hunter") {
		t.Errorf("the log has a secret:\n%s", r.get("log"))
	}
}

func TestAuditIsPrintedOnceAcrossARestart(t *testing.T) {
	r := newRig(t)
	for _, id := range []string{"before", "after"} {
		sandbox := audit.New(r.node, audit.Identity{Sandbox: id, Namespace: "k8s.io"})
		sandbox.Add(audit.Record{Event: audit.Connect, Verdict: audit.Deny, Target: id + ".early"})
		stop := r.start(r.agent.Run)
		r.await("audit", id+".early")
		sandbox.Add(audit.Record{Event: audit.Connect, Verdict: audit.Deny, Target: id + ".late"})
		r.await("audit", `"sandbox":"`+id, id+".late")
		stop()
		r.check(sandbox.Close())
	}
	if printed := r.get("audit"); strings.Count(printed, "\n") != 4 {
		t.Errorf("printed:\n%s", printed)
	}
}

func TestRetireWaitsForSandboxes(t *testing.T) {
	r := newRig(t)
	r.project("secrets", "key", "value")
	stop := r.start(r.agent.Run)
	r.await("label", "true")
	stop()
	r.await("label", "true")

	r.set("uninstall fault", "sandboxes are running")
	r.start(r.agent.Uninstall)
	r.await("log", "sandboxes are running")
	r.await("label")
	r.await("secrets/key", "value")
	r.set("uninstall fault", "")
	r.await("log", "agentvm is uninstalled")
	for _, gone := range []string{"status", "installed", "secrets/key"} {
		r.await(gone)
	}
}
