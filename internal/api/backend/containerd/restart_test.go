package containerd

import (
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/agentvm/agentvm/internal/api/backend"
	"github.com/agentvm/agentvm/internal/sandbox/control"
	"github.com/agentvm/agentvm/internal/sandbox/inventory"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/rpc"
	"github.com/agentvm/agentvm/test/fixtures"
)

// onEmptyNode returns a service with temporary directories and no containerd.
func onEmptyNode(t *testing.T) *service {
	s := offline(t, nil)
	s.node.StateDir, s.node.RunDir, s.Log = t.TempDir(), t.TempDir(), slog.New(slog.NewTextHandler(t.Output(), nil))
	return s
}

func TestImageNames(t *testing.T) {
	for name, want := range map[string]string{
		"a.test/box":      "a.test/box a.test/box:latest",
		"a.test:5000/box": "a.test:5000/box a.test:5000/box:latest",
		"a.test/box:1":    "a.test/box:1",
	} {
		fixtures.Equal(t, "the names of "+name, strings.Join(imageNames(name), " "), want)
	}
	if names := imageNames("python"); len(names) != 3 || !strings.HasSuffix(names[2], "/library/python:latest") {
		t.Errorf("a short name gives %q", names)
	}
}

func TestEarlierReleasesSandboxKeepsTheSecretsThatItStillHas(t *testing.T) {
	s := onEmptyNode(t)
	kept := backend.Secret{Domain: "a.test", Name: "KEPT"}
	b := &box{Sandbox: backend.Sandbox{ID: "id", Spec: backend.Spec{Network: backend.Network{Secrets: []backend.Secret{kept, {Domain: "a.test", Name: "LOST"}}}}}}
	old := filepath.Join(s.dirOf(b.ID), "secrets")
	fixtures.Must(t, errors.Join(os.MkdirAll(old, 0o700), os.WriteFile(old+"/KEPT", []byte("real"), 0o600), s.upgrade(b)))
	fixtures.Must(t, errors.Join(os.RemoveAll(s.node.RunDir), s.upgrade(b)))
	remaining, err := s.remainingSecrets(b)
	fixtures.Must(t, err)
	fixtures.Equal(t, "the secrets", remaining, []backend.Secret{kept})
	fixtures.Equal(t, "the value", string(fixtures.Read(t, s.secretsDir(b.ID)+"/KEPT")), "real")
}

func TestRestartDoesNotRenewTheLifetime(t *testing.T) {
	for _, b := range []*box{
		{phase: ready, deadline: time.Now().Add(time.Hour)},
		{phase: ready, Sandbox: backend.Sandbox{Created: time.Now().Add(-7 * time.Hour), Spec: backend.Spec{MaxLifetime: 8 * time.Hour}}},
	} {
		left, err := time.ParseDuration(plan{box: b, restart: true}.annotations()[settings.MaxLifetimeAnnotation])
		if err != nil || left > time.Hour || left < time.Hour/2 || b.hasExpired() {
			t.Errorf("%+v starts again with a lifetime of %s, %v", b, left, err)
		}
	}
	if b := (&box{phase: ready, deadline: time.Now().Add(-time.Second)}); !b.hasExpired() {
		t.Error("a sandbox outlives its deadline")
	}
}

func TestOneSandboxsRecordIsFoundWithoutReadingTheOthers(t *testing.T) {
	s, id := onEmptyNode(t), sandboxID.new()
	dir := filepath.Join(s.node.RunDir, "sandboxes")
	record := inventory.Record{Version: 1, ID: id, Namespace: s.Namespace, Status: "running", ShimPID: os.Getpid()}
	fixtures.Must(t, inventory.WriteJSON(filepath.Join(dir, id[:12]+"-0123456789ab.json"), record))
	fixtures.Write(t, filepath.Join(dir, "another-0123456789ab.json"), []byte("not JSON"))
	if found, err := inventory.Find(s.node, s.Namespace, id); err != nil || found[id].ID != id {
		t.Errorf("found %v, %v", found, err)
	}
	if found, err := inventory.Find(s.node, "other", id); err != nil || len(found) > 0 {
		t.Errorf("another namespace has %v, %v", found, err)
	}
}

func TestConcurrentExecsKeepToTheLimit(t *testing.T) {
	s := onEmptyNode(t)
	fixtures.Must(t, os.MkdirAll(s.dirOf("id"), 0o700))
	var reserved atomic.Int64
	var all sync.WaitGroup
	for range 2 * maxExecs {
		all.Go(func() {
			if unlock, err := s.reserveExec("id", execID.new()); err == nil {
				reserved.Add(1)
				unlock()
			} else if !errors.Is(err, backend.ErrQuota) {
				t.Error(err)
			}
		})
	}
	all.Wait()
	fixtures.Equal(t, "the execs", reserved.Load(), int64(maxExecs))
}

func TestASandboxHasOneCollectorAtATime(t *testing.T) {
	s, id := onEmptyNode(t), sandboxID.new()
	s.collectExecs(t.Context(), id)
	if _, underWay := s.collecting.LoadOrStore(id, true); underWay {
		t.Fatal("a finished collector still blocks the next")
	}
	dir := s.execDir(id, execID.new())
	if err := os.MkdirAll(dir, 0o700); err != nil {
		t.Fatal(err)
	}
	s.collectExecs(t.Context(), id)
	if _, err := os.Stat(dir + lockSuffix); !os.IsNotExist(err) {
		t.Errorf("a second collector has locked the exec: %v", err)
	}
}

func TestAGuestsRefusalIsLogged(t *testing.T) {
	s, id := onEmptyNode(t), sandboxID.new()
	var log strings.Builder
	s.Log = slog.New(slog.NewTextHandler(&log, nil))
	path := filepath.Join(s.node.RunDir, "sandboxes", id[:12]+"-0123456789ab.json")
	record := inventory.Record{Version: 1, ID: id, Namespace: s.Namespace, Status: "running", ShimPID: os.Getpid(), Users: 1}
	fixtures.Must(t, inventory.WriteJSON(path, record))
	handlers := rpc.Handlers{}
	control.SaveTemplate.Handle(handlers, func(control.Template) (rpc.Nothing, error) {
		return rpc.Nothing{}, control.ErrGuestRefused.WithMessage("a shared file is open")
	})
	listener, err := control.Listen(inventory.ControlSocket(path), handlers)
	fixtures.Must(t, err)
	t.Cleanup(func() { _ = listener.Close() })

	if err := callShim(t.Context(), s, id, control.SaveTemplate, control.Template{}); !errors.Is(err, backend.ErrSandbox) {
		t.Errorf("the caller got %v", err)
	}
	if !strings.Contains(log.String(), id) || !strings.Contains(log.String(), "a shared file is open") {
		t.Errorf("the log is %q", &log)
	}
}
