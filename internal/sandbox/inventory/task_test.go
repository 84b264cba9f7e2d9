package inventory

import (
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/agentvm/agentvm/test/fixtures"
)

func TestStoredTask(t *testing.T) {
	task := Task{
		ID: "web", Namespace: "default", Bundle: "/run/containerd/io.containerd.runtime.v2.task/default/web",
		Spec: &specs.Spec{Version: "1.3.0", Hooks: &specs.Hooks{Poststop: []specs.Hook{{Path: "/bin/hook", Args: []string{"hook", "down"}}}}},
	}
	fixtures.Keep(t, "jail-task", func(t *testing.T, dir string) {
		fixtures.Must(t, Footprint{Dir: dir, Cgroup: "/default/web", Netns: "/run/netns/web"}.WriteTask(task))
	}, func(t *testing.T, dir string) {
		got, err := Footprint{Dir: dir}.ReadTask()
		fixtures.Must(t, err)
		want := task
		want.Version, want.Cgroup, want.Netns, want.ShimPID = got.Version, "/default/web", "/run/netns/web", max(got.ShimPID, 1)
		fixtures.Equal(t, "the task", got, want)
	})
}
