package install

import (
	"context"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/agentvm/agentvm/internal/sandbox/inventory"
	"github.com/agentvm/agentvm/internal/settings"
)

// node is a tree to install into, and a release to install.
type node struct {
	*testing.T
	Options
	Request
}

var isOfADaemon = regexp.MustCompile(`containerd|docker|bin/(k3s|rke2)`).MatchString

// newNode adds Docker to files that have no daemon.
func newNode(t *testing.T, files map[string]string) *node {
	n := &node{T: t, Options: Options{Root: t.TempDir()}, Request: Request{Source: t.TempDir(), Firecracker: Firecracker{Skip: true}}}
	for _, name := range required {
		n.put(filepath.Join(n.Source, name), "first "+name)
	}
	for path, content := range files {
		n.write(path, content)
	}
	if !slices.ContainsFunc(slices.Collect(maps.Keys(files)), isOfADaemon) {
		n.write("/usr/bin/dockerd", "")
	}
	return n
}

func (n *node) check(err error) {
	n.Helper()
	if err != nil {
		n.Fatal(err)
	}
}

func (n *node) put(path, content string) {
	n.Helper()
	n.check(os.MkdirAll(filepath.Dir(path), 0o755))
	n.check(os.WriteFile(path, []byte(content), 0o755))
}

func (n *node) write(path, content string) { n.put(n.Root+path, content) }

func (n *node) read(path string) string {
	content, _ := os.ReadFile(n.Root + path)
	return string(content)
}

// tree has the content and mode of each file, and the target of each link.
func (n *node) tree() map[string]string {
	all := map[string]string{}
	n.check(filepath.Walk(n.Root, func(path string, info fs.FileInfo, err error) error {
		if name := strings.TrimPrefix(path, n.Root); err == nil && !info.IsDir() {
			if all[name], err = os.Readlink(path); err != nil {
				all[name], err = fmt.Sprint(info.Mode(), n.read(name)), nil
			}
		}
		return err
	}))
	return all
}

func (n *node) same(when string, want map[string]string) {
	n.Helper()
	if got := n.tree(); !maps.Equal(got, want) {
		n.Errorf("%s, the files are\n%q, want\n%q", when, got, want)
	}
}

func (n *node) tryInstall() (string, error) {
	var out strings.Builder
	n.Out = &out
	_, err := Install(context.Background(), n.Options, n.Request)
	return out.String(), err
}

func (n *node) tryUninstall(force bool) (string, error) {
	var out strings.Builder
	n.Out = &out
	err := Uninstall(context.Background(), n.Options, force)
	return out.String(), err
}

func (n *node) install() string {
	n.Helper()
	out, err := n.tryInstall()
	n.check(err)
	return out
}

func (n *node) uninstall() string {
	n.Helper()
	out, err := n.tryUninstall(false)
	n.check(err)
	return out
}

func (n *node) contains(got any, wants ...string) {
	n.Helper()
	for _, want := range wants {
		if !strings.Contains(fmt.Sprint(got), want) {
			n.Errorf("%q is not in:\n%v", want, got)
		}
	}
}

// roundTrip checks what holds of every install, and passes the installed node to look.
func (n *node) roundTrip(look func()) {
	n.Helper()
	before := n.tree()
	n.DryRun = true
	n.contains(n.install(), "would copy the programs")
	n.same("after a dry run", before)
	n.DryRun = false
	n.install()
	installed := n.tree()
	look()
	n.contains(n.install(), "no file needs a change")
	n.same("after a second install", installed)
	n.DryRun = true
	n.contains(n.uninstall(), "would remove /usr/local/bin/agentvm")
	n.same("after a dry uninstall", installed)
	n.DryRun = false
	n.uninstall()
	n.same("after uninstall", before)
	n.contains(n.uninstall(), "not installed")
}

// refuses checks that an install fails and changes nothing.
func (n *node) refuses(wants ...string) {
	n.Helper()
	before := n.tree()
	_, err := n.tryInstall()
	n.contains(err, wants...)
	n.same("after a failure", before)
}

func TestPlacesTheRelease(t *testing.T) {
	n := newNode(t, map[string]string{"/etc/agentvm/policies/mine.yaml": "kept", "/var/lib/agentvm/audit/log": "kept", "/usr/lib/cni/bridge": ""})
	n.put(n.Source+"/bin/unrelated", "")
	n.roundTrip(func() {
		for _, name := range required {
			n.contains(n.read("/usr/local/"+name), "first "+name)
		}
		n.contains(n.read("/usr/lib/cni/agentvm-egress"), "first bin/agentvm-egress")
		for path := range n.tree() {
			if strings.Contains(path, "unrelated") || strings.HasPrefix(path, "/etc/") && !strings.Contains(path, "mine") && path != dockerConfig {
				t.Errorf("a node with only Docker got %s", path)
			}
		}
		self, err := filepath.EvalSymlinks(n.Root + "/usr/local/bin/agentvm")
		n.check(err)
		if prefix := PrefixOf(self); prefix != n.Root+"/usr/local" {
			t.Errorf("the prefix of %s is %q", self, prefix)
		}
	})
}

func TestUpgradeKeepsAReleaseWhileItRuns(t *testing.T) {
	n := newNode(t, nil)
	cat, err := os.ReadFile("/bin/cat")
	n.check(err)
	const shim = "/bin/containerd-shim-agentvm-v2"
	n.put(n.Source+shim, string(cat))
	n.install()
	running := &exec.Cmd{Path: n.Root + "/usr/local" + shim, Args: []string{"cat"}}
	input, err := running.StdinPipe()
	n.check(err)
	n.check(running.Start())
	oldHelper := filepath.Join(process(running.Process.Pid).link("exe"), "../../lib/agentvm/agentvm-gateway")

	n.put(n.Source+"/lib/agentvm/agentvm-gateway", "second")
	n.contains(n.install(), "stays while it is in use")
	n.contains(n.read("/usr/local/lib/agentvm/agentvm-gateway"), "second")
	n.contains(n.read(strings.TrimPrefix(oldHelper, n.Root)), "first")

	n.check(input.Close())
	n.check(running.Wait())
	n.install()
	if releases, _ := os.ReadDir(n.Root + "/usr/local/" + releasesDir); len(releases) != 1 {
		t.Errorf("the releases are %v", releases)
	}
}

func TestUpgradeRemovesLinksToFilesThatTheReleaseLacks(t *testing.T) {
	const dropped, replaced = "/lib/agentvm/dropped", "/lib/agentvm/replaced"
	n := newNode(t, nil)
	n.put(n.Source+dropped, "first")
	n.put(n.Source+replaced, "first")
	n.install()
	for _, path := range []string{n.Source + dropped, n.Source + replaced, n.Root + "/usr/local" + replaced} {
		n.check(os.Remove(path))
	}
	n.write("/usr/local"+replaced, "the operator's")

	n.contains(n.install(), "remove /usr/local"+dropped)
	if _, err := os.Lstat(n.Root + "/usr/local" + dropped); !os.IsNotExist(err) {
		t.Errorf("the link is still there: %v", err)
	}
	n.contains(n.read("/usr/local"+replaced), "the operator's")
	n.contains(n.read("/usr/local/lib/agentvm/agentvm-gateway"), "first")
	n.contains(n.install(), "no file needs a change")
}

func TestRepairsADamagedRelease(t *testing.T) {
	n := newNode(t, nil)
	n.install()
	installed := n.tree()
	n.write("/usr/local/lib/agentvm/vmlinux", "damaged")
	n.check(os.Remove(n.Root + "/usr/local/bin/agentvm"))
	n.install()
	n.same("after a repair", installed)
}

func TestAFailedStepTakesBackTheOthers(t *testing.T) {
	n := newNode(t, map[string]string{
		containerdConfig: "version = 2\n", dockerConfig: "{}", "/usr/local/bin/agentvm": "copied by hand",
		"/usr/local/lib/agentvm/vmlinux/in-the-way": "",
	})
	n.refuses("vmlinux", "all changes were taken back")
}

func TestRefusals(t *testing.T) {
	n := newNode(t, nil)
	n.install()
	n.Prefix = "/usr"
	n.refuses("installed under /usr/local")
	n.Prefix = "relative"
	n.refuses("absolute")
	n.Prefix = ""
	n.check(os.Remove(n.Source + "/lib/agentvm/vmlinux"))
	n.refuses("not complete", "vmlinux")

	held, err := newPlan(n.Options)
	n.check(err)
	n.refuses("another install")
	held.unlock()
	n.write(receiptPath("/usr/local"), `{"version": 2}`)
	n.refuses("format version 2")
}

func TestRefusesANodeWithNoDaemon(t *testing.T) {
	n := newNode(t, nil)
	n.check(os.Remove(n.Root + "/usr/bin/dockerd"))
	n.refuses("found no containerd", "--containerd-config", "nothing was changed")
	n.ContainerdConfig = "/etc/k0s/containerd.toml"
	n.roundTrip(func() { n.contains(n.read(n.ContainerdConfig), runtimeType) })
}

func TestUninstallWaitsForSandboxes(t *testing.T) {
	n := newNode(t, nil)
	n.Prefix = "/usr"
	n.install()
	n.Prefix = ""
	record := inventory.Record{Version: 1, ID: "job", Namespace: "default", Status: "running", ShimPID: os.Getpid()}
	n.check(inventory.WriteJSON(n.Root+settings.Default().RunDir+"/sandboxes/job.json", record))
	installed := n.tree()
	_, err := n.tryUninstall(false)
	n.contains(err, "default/job", "--force")
	n.same("after a refusal", installed)
	out, err := n.tryUninstall(true)
	n.check(err)
	n.contains(out, "default/job", "remove /usr/bin/agentvm")
}

func TestUninstallLeavesWhatOthersPutInOurPlace(t *testing.T) {
	n := newNode(t, nil)
	n.install()
	n.check(os.Remove(n.Root + "/opt/cni/bin/agentvm-egress"))
	n.write("/opt/cni/bin/agentvm-egress", "theirs")
	n.write("/usr/local/lib/agentvm/notes", "theirs")
	n.uninstall()
	if left := n.tree(); len(left) != 3 { // The third is dockerd.
		t.Errorf("left: %q", left)
	}
}
