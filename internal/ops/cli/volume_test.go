package cli

import (
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/stored"
	"github.com/agentvm/agentvm/rootfs/disk"
)

// scratchNode returns a node in directories of its own, and the flag that selects it.
func scratchNode(t *testing.T) (settings.Node, string) {
	dir := t.TempDir()
	if err := os.WriteFile(dir+"/config.toml", fmt.Appendf(nil, "run_dir = %q\nstate_dir = %q", dir+"/run", dir+"/state"), 0o600); err != nil {
		t.Fatal(err)
	}
	node, err := settings.Load(dir + "/config.toml")
	if err != nil {
		t.Fatal(err)
	}
	return node, "--config=" + dir + "/config.toml"
}

func TestVolumeCommands(t *testing.T) {
	node, config := scratchNode(t)
	expect := func(args string, wantStatus int, want string) string {
		t.Helper()
		stdout, stderr, status := run(append(strings.Fields("volume "+args), config)...)
		if status != wantStatus || !strings.Contains(stdout+stderr, want) {
			t.Errorf("%s: status %d, %q, %q; want %q", args, status, stdout, stderr, want)
		}
		return stdout
	}
	expect("create data", 0, "data\n")
	expect("create data --namespace team --size 32Mi", 0, "team/data\n")
	expect("create team/data", 1, "already exists")
	expect("create team/data --namespace other", 1, "not in the namespace")
	expect("create x --namespace ..", 1, "not a Kubernetes namespace")
	expect("create x --size lots", 1, "not a size")
	expect("create x --size 10", 1, "from 16Mi")

	claim, err := disk.VolumesOf(node).Claim(stored.Ref{Name: "data"}, "web\x1b[2J")
	if err != nil {
		t.Fatal(err)
	}
	expect("ls", 0, `web\x1b[2J`)
	claim.Release()
	var listed []disk.Volume
	err = json.Unmarshal([]byte(expect("ls --json", 0, "")), &listed)
	if err != nil || len(listed) != 2 || listed[0].Size != 10<<30 || listed[0].Holder != "" || listed[1].Size != 32<<20 || listed[1].Used == 0 {
		t.Errorf("listed %+v, %v", listed, err)
	}
	expect("rm data absent team/data", 1, "no volume absent")
	expect("ls --json", 0, "[]")
}
