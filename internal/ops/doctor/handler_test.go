package doctor

import (
	"strings"
	"testing"

	"github.com/agentvm/agentvm/internal/ops/install"
)

func TestJudgeHandlers(t *testing.T) {
	with := []install.Daemon{{Name: "containerd", Config: "/a", Registered: true}}
	without := []install.Daemon{{Name: "containerd", Config: "/b"}}
	stale := []install.Daemon{{Name: "RKE2", Config: "/c", Registered: true, Restart: "restart it"}}
	for name, c := range map[string]struct {
		handlers      install.Handlers
		status, words string
	}{
		"nothing runs":            {install.Handlers{}, Warn, "neither"},
		"only nerdctl":            {install.Handlers{Containerd: true}, OK, "need no handler"},
		"Docker lacks it":         {install.Handlers{Docker: without}, Warn, "/b"},
		"CRI without a kubelet":   {install.Handlers{Containerd: true, CRI: without}, Warn, "/b"},
		"a node has it":           {install.Handlers{Kubernetes: true, CRI: with, Docker: without}, OK, "/a"},
		"only another daemon has": {install.Handlers{Kubernetes: true, CRI: append(with, without...), Docker: with}, Fail, "/b"},
		"CRI is off":              {install.Handlers{Kubernetes: true, Containerd: true, Docker: with}, Fail, "serves CRI"},
		"CRI-O":                   {install.Handlers{Kubernetes: true, CRI: with, OtherRuntime: "crio.sock"}, Fail, "crio.sock"},
		"not restarted":           {install.Handlers{Kubernetes: true, CRI: stale}, Warn, "restart it"},
	} {
		if got := judgeHandlers(c.handlers); got.Status != c.status || !strings.Contains(got.Detail+got.Fix, c.words) {
			t.Errorf("%s: got %+v, want %s with %q", name, got, c.status, c.words)
		}
	}
}
