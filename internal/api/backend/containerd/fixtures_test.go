package containerd

import (
	"encoding/json"
	"testing"
	"time"

	"github.com/agentvm/agentvm/internal/api/backend"
	"github.com/agentvm/agentvm/test/fixtures"
)

func writeJSON(t *testing.T, path string, value any) {
	content, err := json.Marshal(value)
	fixtures.Must(t, err)
	fixtures.Write(t, path, content)
}

func TestStoredLabels(t *testing.T) {
	moment := time.Date(2026, 1, 2, 3, 4, 5, 0, time.UTC)
	want := &box{phase: ready, user: "1000", origin: "first", Sandbox: backend.Sandbox{ID: "one", Created: moment, LastActive: moment, Parent: "parent", Spec: backend.Spec{
		Owner: "alice", Name: "work", Image: "registry.example/a:1", Template: "pandas", Memory: 1 << 30, Disk: 1 << 32,
		ExpiresAfter: time.Hour, IdleSuspend: time.Minute, MaxLifetime: 8 * time.Hour,
		Network: backend.Network{Widest: "public", Policy: "coding", AllowedDomains: []string{"a.example", "b.example"}, Secrets: []backend.Secret{{Name: "KEY", Domain: "a.example"}}},
	}}}
	fixtures.Keep(t, "api-labels", func(t *testing.T, dir string) {
		writeJSON(t, dir+"/labels.json", want.labels())
	}, func(t *testing.T, dir string) {
		var labels map[string]string
		fixtures.Must(t, json.Unmarshal(fixtures.Read(t, dir+"/labels.json"), &labels))
		b, err := readLabels("one", moment, labels)
		fixtures.Must(t, err)
		fixtures.Equal(t, "the sandbox", b, want)
	})
}
