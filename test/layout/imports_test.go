// Package layout checks the direction of the project's imports, and the manual's links and the tests that it names.
package layout

import (
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"
)

const module = "github.com/agentvm/agentvm/"

// layers lists the folders from the top layer to the bottom one. A package may import its own layer and those below it.
var layers = [][]string{
	{"cmd", "examples"},
	{"internal/ops"},
	{"internal/api", "shim", "pkg"},
	{"internal/sandbox"},
	{"internal/vm", "rootfs", "cni-plugin", "internal/usage", "agent"},
	{"internal/host", "internal/policy", "internal/audit"},
	{"internal/wire", "internal/settings"},
	{"internal/sys"},
}

func isIn(path string, folders ...string) bool {
	return slices.ContainsFunc(folders, func(folder string) bool { return strings.HasPrefix(path+"/", folder+"/") })
}

// layerOf returns -1 for a package in no layer.
func layerOf(path string) int {
	return slices.IndexFunc(layers, func(folders []string) bool { return isIn(path, folders...) })
}

// list maps each of the product's packages to one of go list's fields, with the module's prefix cut from the paths.
func list(t *testing.T, field string) map[string][]string {
	output, err := exec.Command("go", "list", "-tags", "no_grpc", "-f", `{{.ImportPath}} {{join .`+field+` " "}}`, "../../...").Output()
	if err != nil {
		t.Fatalf("list the packages: %v", err)
	}
	packages := map[string][]string{}
	for line := range strings.Lines(strings.ReplaceAll(string(output), module, "./")) {
		if paths := strings.Fields(line); !isIn(paths[0], "./test") {
			packages[paths[0][2:]] = paths[1:]
		}
	}
	return packages
}

func TestImportsRunDownTheLayers(t *testing.T) {
	for from, imports := range list(t, "Imports") {
		if layerOf(from) < 0 {
			t.Errorf("%s is in no layer", from)
		}
		for _, path := range imports {
			to, ours := strings.CutPrefix(path, "./")
			switch {
			case ours && layerOf(to) < layerOf(from):
				t.Errorf("%s imports %s, which is not in its layer or below", from, to)
			case ours && isIn(from, "agent") && !isIn(to, "agent", "internal/wire"):
				t.Errorf("%s runs in the guest, and imports the host's %s", from, to)
			case ours && isIn(to, "agent") && !isIn(from, "agent", "cmd/agent"):
				t.Errorf("%s runs on the host, and imports the guest's %s", from, to)
			case isIn(from, "internal/sandbox") && isIn(path, "github.com/containerd/containerd"):
				t.Errorf("%s is in the core, and imports %s", from, path)
			}
		}
	}
}

// These programs run once for each sandbox, so every library that they link costs start time and memory.
func TestProgramsOfASandboxStaySmall(t *testing.T) {
	const large = `google.golang.org/grpc|github.com/spf13/cobra|github.com/containerd/containerd/v2/client`
	linked := list(t, "Deps")
	for program, forbidden := range map[string]string{
		"cmd/agent":                      large + `|net/http|github.com/containerd/containerd.*`,
		"cmd/agentvm-anchor":             `.*\..*|fmt`,
		"cmd/agentvm-fs":                 large + `|net/http`,
		"cmd/agentvm-toolbox":            large + `|net/http`,
		"cmd/agentvm-gateway":            large,
		"cmd/containerd-shim-agentvm-v2": large + `|github.com/hanwen/.*|\./cni-plugin/gateway|\./internal/api.*`,
	} {
		if len(linked[program]) == 0 {
			t.Errorf("there is no program %s", program)
		}
		for _, path := range linked[program] {
			if regexp.MustCompile(`^(` + forbidden + `)$`).MatchString(path) {
				t.Errorf("%s links %s", program, path)
			}
		}
	}
}
