package shim

import (
	"testing"
	"time"

	"github.com/agentvm/agentvm/internal/sandbox"
	"github.com/agentvm/agentvm/test/fixtures"
)

func TestStoredDebts(t *testing.T) {
	footprint := sandbox.Footprint{
		Cgroup: "/default/web", Netns: "/run/netns/web", Dir: "/var/lib/agentvm/jails/web-0123456789ab", Record: "/run/agentvm/sandboxes/web-0123456789ab.json",
	}
	exit := Exit{Status: 7, At: time.Date(2026, 1, 2, 3, 4, 5, 0, time.UTC)}
	fixtures.Keep(t, "bundle", func(t *testing.T, dir string) {
		fixtures.Must(t, writeDebts(dir+"/running", &footprint), writeDebts(dir+"/joined", nil))
		(&container{bundle: dir + "/exited", founder: true, pod: &pod{sandbox: &sandbox.Sandbox{Footprint: footprint}}}).keepExit(exit)
	}, func(t *testing.T, dir string) {
		for bundle, want := range map[string]debts{"running": {Sandbox: &footprint}, "joined": {}, "exited": {Sandbox: &footprint, Exit: &exit}} {
			owed, err := readDebts(dir + "/" + bundle)
			fixtures.Must(t, err)
			owed.Version = 0
			fixtures.Equal(t, bundle, owed, want)
		}
	})
}
