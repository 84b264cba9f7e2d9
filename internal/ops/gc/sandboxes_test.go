package gc

import (
	"maps"
	"os"
	"slices"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/agentvm/agentvm/internal/sandbox/inventory"
	"github.com/agentvm/agentvm/test/fixtures"
)

func TestOnlyATaskWithoutABundleLosesItsLease(t *testing.T) {
	kept := map[string]string{
		"cni/bridge/lock": "", "cni/bridge/last_reserved_ip.0": "default-lost", "bundles/known/config.json": "{}",
		"cni/bridge/10.4.0.3": "default-known\r\neth0", "cni/bridge/10.4.0.4": "default-lost-not\r\neth0",
		"cni/bridge/10.4.0.5": "other-lost\r\neth0", "cni/pods/10.5.0.2": "lost\r\neth0",
	}
	node, top := newNode(t, kept, map[string]string{"cni/bridge/10.4.0.2": "default-lost\r\neth0", "cni/bridge/fd00::2": "default-lost\r\neth0"})
	for _, id := range []string{"lost", "known"} {
		jail := inventory.Footprint{Dir: top + "/state/jails/" + id + "-000000000001", Cgroup: "/agentvm-test-absent"}
		hook := specs.Hook{Path: "/bin/sh", Args: []string{"sh", "-c", "echo >$0", top + "/poststop-" + id}}
		fixtures.Must(t, jail.WriteTask(inventory.Task{
			ID: id, Namespace: "default", Bundle: top + "/bundles/" + id, Spec: &specs.Spec{Hooks: &specs.Hooks{Poststop: []specs.Hook{hook}}},
		}))
	}
	run := func(dryRun bool) []Leftover {
		found, err := (&collector{node: node, dryRun: dryRun, leasesDir: top + "/cni"}).run()
		fixtures.Must(t, err)
		return found
	}
	before := filesIn(t, top)
	planned := run(true)
	fixtures.Equal(t, "the files after a dry run", filesIn(t, top), before)
	fixtures.Equal(t, "what was removed", run(false), planned)
	fixtures.Equal(t, "the number of leftovers", len(planned), 4)
	kept["poststop-lost"] = ""
	fixtures.Equal(t, "the files", filesIn(t, top), slices.Sorted(maps.Keys(kept)))
}

func TestTaskOfAnotherReleaseStays(t *testing.T) {
	node, top := newNode(t, map[string]string{"state/jails/newer-000000000001/task.json": `{"version":9}`})
	if _, err := Run(node, false); err == nil {
		t.Error("gc does not name it")
	}
	_, err := os.Stat(top + "/state/jails/newer-000000000001/task.json")
	fixtures.Must(t, err)
}

func TestOnlyOurServingShimsAreMatched(t *testing.T) {
	for commandLine, want := range map[string]bool{
		"/bin/containerd-shim-agentvm-v2\x00-namespace\x00ns\x00-id\x00web\x00-debug=false\x00serve\x00":  true,
		"/bin/containerd-shim-agentvm-v2\x00-namespace\x00ns\x00-id\x00web\x00-debug=false\x00delete\x00": false,
		"/bin/containerd-shim-runc-v2\x00-namespace\x00ns\x00-id\x00web\x00-debug=false\x00serve\x00":     false,
		"less\x00containerd-shim-agentvm-v2\x00":                                                          false, "": false,
	} {
		if got, ok := parseShimCommand(commandLine); ok != want || ok && got != (container{"ns", "web"}) {
			t.Errorf("%q: got %v, %v", commandLine, got, ok)
		}
	}
}
