package nodeagent

import (
	"testing"
	"time"

	"github.com/agentvm/agentvm/internal/audit"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/test/fixtures"
)

func TestStoredState(t *testing.T) {
	files := []string{"/etc/agentvm/policies/coding.yaml"}
	feed := audit.Feed{Positions: map[string]audit.Position{
		"k8s.io/c0ffee": {Head: "a first line", Offset: 100, Size: 4096, Changed: time.Date(2026, 1, 2, 3, 4, 5, 0, time.UTC)},
	}}
	fixtures.Keep(t, "node-agent", func(t *testing.T, dir string) {
		node := settings.Node{StateDir: dir}
		fixtures.Must(t, stateOf(node, "files").save(files), stateOf(node, "audit").save(feed))
	}, func(t *testing.T, dir string) {
		node := settings.Node{StateDir: dir}
		var owned []string
		var reached audit.Feed
		fixtures.Must(t, stateOf(node, "files").load(&owned), stateOf(node, "audit").load(&reached))
		fixtures.Equal(t, "the files", owned, files)
		fixtures.Equal(t, "the feed", reached, feed)
	})
}
