package sandbox

import (
	"testing"
	"time"

	"github.com/agentvm/agentvm/internal/sandbox/inventory"
	"github.com/agentvm/agentvm/test/fixtures"
)

func TestStoredCleanupFile(t *testing.T) {
	footprint := inventory.Footprint{
		Cgroup: "/default/web", Netns: "/run/netns/web", Dir: "/var/lib/agentvm/jails/web-0123456789ab", Record: "/run/agentvm/sandboxes/web-0123456789ab.json",
	}
	exit := Exit{Status: 7, At: time.Date(2026, 1, 2, 3, 4, 5, 0, time.UTC)}
	fixtures.Keep(t, "bundle", func(t *testing.T, dir string) {
		fixtures.Must(t, cleanup{Sandbox: &footprint}.write(dir+"/running"), cleanup{}.write(dir+"/joined"))
		fixtures.Must(t, cleanup{Sandbox: &footprint, Exit: &exit}.write(dir+"/exited"))
	}, func(t *testing.T, dir string) {
		for bundle, want := range map[string]cleanup{"running": {Sandbox: &footprint}, "joined": {}, "exited": {Sandbox: &footprint, Exit: &exit}} {
			got, err := readCleanupFile(dir + "/" + bundle)
			fixtures.Must(t, err)
			got.Version = 0
			fixtures.Equal(t, bundle, got, want)
		}
	})
}
