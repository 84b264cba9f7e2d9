// Package layout holds the direction of the project's imports, and the manual to the tests that it names.
package layout

import (
	"os/exec"
	"regexp"
	"strings"
	"testing"
)

const module = "github.com/agentvm/agentvm/"

func TestImports(t *testing.T) {
	const heavy = `net/http|google.golang.org/grpc|github.com/spf13/.*|github.com/containerd/containerd/v2/client`
	for _, rule := range []struct{ from, ours, forbidden string }{
		{"cmd/agent", `agent.*|internal/wire.*`, heavy + `|github.com/containerd/containerd.*`},
		{"cmd/agentvm-anchor", ``, `.*\..*/.*|fmt`},
		{"cmd/agentvm-fs", `rootfs/.*|internal/(wire.*|lean|syscalls|tail)`, heavy},
		{"cmd/agentvm-toolbox", `internal/(sandboxes/steward|tail)`, heavy},
		{"cmd/containerd-shim-agentvm-v2", `shim.*|rootfs/(share|podvolumes|image)|internal/.*|cni-plugin/(protocol|rules|warden)`, strings.TrimPrefix(heavy, `net/http|`) + `|github.com/hanwen/.*`},
		{"cmd/agentvm-gateway", `cni-plugin/(gateway|protocol)|internal/(audit|policy|redirect|sys/rpc|settings|suggest|syscalls|tail)`, ``},
		{"internal/...", `rootfs/(share|image)|internal/.*|cni-plugin/(protocol|rules|warden)`, ``},
	} {
		output, err := exec.Command("go", "list", "-tags", "no_grpc", "-deps", "../../"+rule.from).Output()
		if err != nil {
			t.Fatalf("list the imports of %s: %v", rule.from, err)
		}
		allowed, forbidden := regexp.MustCompile(`^(`+rule.from+`|`+rule.ours+`)$`), regexp.MustCompile(`^(`+rule.forbidden+`)$`)
		for path := range strings.FieldsSeq(string(output)) {
			if name, ours := strings.CutPrefix(path, module); ours && !allowed.MatchString(name) || !ours && forbidden.MatchString(path) {
				t.Errorf("%s imports %s", rule.from, path)
			}
		}
	}
}
