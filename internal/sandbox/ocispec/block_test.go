package ocispec

import (
	"os"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/rootfs/share"
)

func TestProtectedPathsMayNotLandOnADisk(t *testing.T) {
	root := t.TempDir()
	for link, to := range map[string]string{"ws": "/work", "cache": "data", "conf": "/etc"} {
		if err := os.Symlink(to, root+"/"+link); err != nil {
			t.Fatal(err)
		}
	}
	for _, block := range []bool{true, false} {
		translation := &Translation{rootInGuest: block, Shares: []share.Share{{Source: root}}, Guest: &specs.Spec{
			Mounts: []specs.Mount{{Destination: "/work"}, {Destination: "/data/bound"}},
		}}
		onRoot := map[bool]string{true: "the block root"}[block]
		check := translation.Protectable(onRoot, []settings.VolumeMount{
			{Name: "v", Path: "/data"}, {Name: "inner", Path: "/work/deps/cache"},
		})
		for path, want := range map[string]string{
			"git": "", "/work/.mcp.json": "", "/ws/.mcp.json": "", "/data/bound/x": "",
			"/data/x": "the volume v", "/cache/x": "the volume v", "/work/deps": "the volume inner",
			"/etc/passwd": onRoot, "/conf/x": onRoot, "/workshop": onRoot,
		} {
			if err := check(share.Rules{Protect: []string{path}}); (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), path+", but the host cannot enforce that on "+want) {
				t.Errorf("%s, with a block root %t: got %v, want %q", path, block, err, want)
			}
		}
		for entry, refused := range map[string]bool{"**/.env*": false, "/work/src/*.key": false, "/data/**/*.key": true, "/etc/shadow": block} {
			if err := check(share.Rules{Hide: []string{entry}}); (err != nil) != refused || refused && !strings.Contains(err.Error(), "hides "+entry) {
				t.Errorf("hiding %s, with a block root %t: got %v", entry, block, err)
			}
		}
	}
}
