package gc

import (
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/filelock"
	"github.com/agentvm/agentvm/internal/usage"
	"github.com/agentvm/agentvm/test/fixtures"
)

// noPID is beyond the kernel's limit.
const noPID = 1 << 23

func record(version, shim int) string {
	return fmt.Sprintf(`{"version":%d,"status":"running","shim_pid":%d}`, version, shim)
}

func newNode(t *testing.T, files ...map[string]string) (settings.Node, string) {
	top := t.TempDir()
	for _, some := range files {
		for name, content := range some {
			fixtures.Write(t, filepath.Join(top, name), []byte(content))
		}
	}
	return settings.Node{DeadlineFactor: 1, StateDir: top + "/state", RunDir: top + "/run"}, top
}

func filesIn(t *testing.T, top string) (names []string) {
	fixtures.Must(t, fs.WalkDir(os.DirFS(top), ".", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() && !strings.HasSuffix(name, ".lock") {
			names = append(names, name)
		}
		return err
	}))
	slices.Sort(names)
	return names
}

func TestOnlyLeftoversGo(t *testing.T) {
	image := func(digit string) string { return "state/images/" + strings.Repeat(digit, 32) }
	kept := map[string]string{
		"state/jails/starting-000000000001/vm/x": "", "state/jails/lost+found/x": "",
		"state/jails/unlocked-000000000002/x": "", "run/sandboxes/unlocked-000000000002.json": record(1, os.Getpid()),
		"state/jails/hidden-pid-000000000003/x": "", "run/sandboxes/hidden-pid-000000000003.json": record(1, noPID),
		"run/sandboxes/elsewhere-000000000004.sock": "",
		"state/saved/_/damaged/manifest.json":       "{", "state/saved/team/newer/manifest.json": `{"version":9}`,
		"state/volumes/_/damaged/disk.ext4": "", "state/volumes/.scratch-busy/disk.ext4": "",
		image("a") + "/record.json": `{"version":1}`, image("a") + "/image.erofs": "", image("b") + "/partial": "",
		"state/vmms/1234/firecracker": "", "state/vmms/1234/.new-busy": "",
		"state/audit/default/gone/audit.jsonl": "", "state/templates/key/memory": "", "outside/x": "",
	}
	garbage := map[string]string{
		"state/jails/rebooted-000000000005/vm/suspended/memory": strings.Repeat("m", 1<<16),
		"state/jails/killed-000000000006/x":                     "", "run/sandboxes/killed-000000000006.json": record(1, noPID),
		"run/sandboxes/killed-000000000006.sock": "", "run/sandboxes/no-jail-000000000007.json": record(1, noPID),
		"state/saved/team/.removed-1/memory": "", "state/volumes/.scratch-1/disk.ext4": "", "state/vmms/1234/.new-old": "",
		image("a") + "/partial": "", image("c") + "/record.json": `{"version":1,"layers":[{"path":"/no/such/layer"}]}`,
		"state/templates/key/.new-old": "",
	}
	node, top := newNode(t, kept, garbage)
	for _, busy := range []string{"state/jails/starting-000000000001", "state/jails/hidden-pid-000000000003", "state/volumes/.scratch-busy"} {
		unlock, err := filelock.Existing(filepath.Join(top, busy), filelock.IfFree)
		fixtures.Must(t, err)
		defer unlock()
	}
	unlock, err := filelock.Try(filepath.Join(top, image("b")+".lock"))
	fixtures.Must(t, err)
	defer unlock()
	old := time.Now().Add(-2 * time.Hour)
	fixtures.Must(t, os.Chtimes(top+"/state/vmms/1234/.new-old", old, old), os.Chtimes(top+"/state/templates/key/.new-old", old, old),
		os.Symlink(top+"/outside", top+"/state/jails/link-000000000008"), os.Symlink(top+"/outside", top+"/state/jails/killed-000000000006/link"))
	kept["state/jails/link-000000000008"] = ""

	before := filesIn(t, top)
	planned, err := Run(node, true)
	fixtures.Must(t, err)
	fixtures.Equal(t, "the files after a dry run", filesIn(t, top), before)
	removed, err := Run(node, false)
	fixtures.Must(t, err)
	fixtures.Equal(t, "what was removed", removed, planned)
	fixtures.Equal(t, "the files", filesIn(t, top), slices.Sorted(maps.Keys(kept)))
	if len(removed) != 9 || !slices.Contains(removed, Leftover{Sandbox, top + "/state/jails/rebooted-000000000005", 1 << 16}) {
		t.Errorf("it has removed %v", removed)
	}
	again, err := Run(node, false)
	fixtures.Must(t, err)
	fixtures.Equal(t, "what a second run removes", again, nil)
}

func TestSandboxOfAnotherReleaseStaysAndIsNamed(t *testing.T) {
	files := map[string]string{"state/jails/newer-000000000001/x": "", "run/sandboxes/newer-000000000001.json": record(9, noPID)}
	node, top := newNode(t, files, map[string]string{"state/volumes/.scratch-1/x": ""})
	if _, err := Run(node, false); err == nil || !strings.Contains(err.Error(), "newer-000000000001.json has format version 9") {
		t.Errorf("the error is %v", err)
	}
	fixtures.Equal(t, "the files", filesIn(t, top), slices.Sorted(maps.Keys(files)))
}

func TestOpenUsageReachesTheLedger(t *testing.T) {
	node, top := newNode(t, map[string]string{"state/usage/open/dead.json": `{"version":1,"records":[{"version":1,"id":"dead-1","run":"dead"}]}`})
	for _, dryRun := range []bool{true, false} {
		found, err := Run(node, dryRun)
		fixtures.Must(t, err)
		fixtures.Equal(t, "the leftovers", found, []Leftover{{Kind: Usage, Path: top + "/state/usage/open/dead.json"}})
		var open []bool
		fixtures.Must(t, usage.Read(t.Context(), node, usage.Window{}, func(r usage.Record) { open = append(open, r.Open) }))
		fixtures.Equal(t, "whether the record is open", open, []bool{dryRun})
	}
}

func TestNodeWithoutStateIsLeftSo(t *testing.T) {
	node, top := newNode(t)
	found, err := Run(node, false)
	entries, listErr := os.ReadDir(top)
	fixtures.Must(t, err, listErr)
	fixtures.Equal(t, "the leftovers and the directories", len(found)+len(entries), 0)
}
