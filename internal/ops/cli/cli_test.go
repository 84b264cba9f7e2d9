package cli

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/agentvm/agentvm/internal/sandbox/inventory"
)

func run(args ...string) (stdout, stderr string, status int) { return runWith("", args...) }

func runWith(stdin string, args ...string) (stdout, stderr string, status int) {
	var out, errs strings.Builder
	status = Run(args, strings.NewReader(stdin), &out, &errs)
	return out.String(), errs.String(), status
}

func TestLs(t *testing.T) {
	dir := t.TempDir()
	config := "--config=" + dir + "/config.toml"
	if err := os.WriteFile(dir+"/config.toml", fmt.Appendf(nil, "run_dir = %q", dir), 0o600); err != nil {
		t.Fatal(err)
	}
	if stdout, _, status := run("ls", "--json", config); stdout != "[]\n" || status != 0 {
		t.Errorf("an empty node: %q, status %d", stdout, status)
	}

	const noSuchPID = 1 << 22
	for name, record := range map[string]inventory.Record{
		"live":  {Version: 1, ID: "live", Name: "web\x1b[2J", Status: "running", ShimPID: os.Getpid(), VMM: "qemu", Emulated: true},
		"dead":  {Version: 1, ID: "dead", Status: "running", ShimPID: noSuchPID},
		"newer": {Version: 99},
	} {
		if err := inventory.WriteJSON(dir+"/sandboxes/"+name+".json", record); err != nil {
			t.Fatal(err)
		}
	}
	stdout, stderr, status := run("ls", config)
	for _, want := range []string{`web\x1b[2J`, "running", "qemu (emulated)", "lost"} {
		if !strings.Contains(stdout, want) {
			t.Errorf("the table lacks %q:\n%s", want, stdout)
		}
	}
	if status != 1 || !strings.Contains(stderr, "newer.json has format version 99") {
		t.Errorf("an unreadable record: %q, status %d", stderr, status)
	}
}

func TestMisuseFails(t *testing.T) {
	for args, want := range map[string]string{
		"docter": "doctor", "ls extra": "extra", "ls --jsno": "--jsno", "node": "runs in a pod",
		"install --dry-run --cluster-cidrs 10.0.0.0": "not a range", "install --dry-run --cni-dir bin": "absolute",
	} {
		if _, stderr, status := run(strings.Fields(args)...); status == 0 || !strings.Contains(stderr, want) {
			t.Errorf("%s: %q, status %d", args, stderr, status)
		}
	}
}
