package cli

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/agentvm/agentvm/internal/audit"
)

// node returns a directory, and the flag for settings that keep everything in it.
func node(t *testing.T) (dir, flag string) {
	dir = t.TempDir()
	put(t, dir+"/config.toml", fmt.Sprintf("policy_dir = '%[1]s/policies'\nsecret_dir = '%[1]s/secrets'\nstate_dir = '%[1]s'\nrun_dir = '%[1]s'", dir))
	return dir, "--config=" + dir + "/config.toml"
}

func put(t *testing.T, path, content string) {
	if err := os.WriteFile(path, []byte(content), 0o700); err != nil {
		t.Fatal(err)
	}
}

func TestInitFillsInTheOperatorsRegistries(t *testing.T) {
	dir, config := node(t)
	put(t, dir+"/pip", "#!/bin/sh\necho \"global.index-url='https://me:hunter2@pip.corp.test/simple'\"\necho \"global.extra-index-url='http://extra.test:8080/a'\"")
	put(t, dir+"/go", "#!/bin/sh\n[ $2 = GOPROXY ] && echo https://go.corp.test/x,direct || echo sum.test+key")
	t.Setenv("PATH", dir)
	if _, stderr, status := run("policy", "init", "github", config); status != 0 || !strings.Contains(stderr, "npm is not on PATH") {
		t.Fatalf("status %d: %s", status, stderr)
	}
	if written, _ := os.ReadFile(dir + "/policies/github.yaml"); strings.Contains(string(written), "hunter2") {
		t.Error("the registry's password was written")
	}
	if _, stderr, status := run("policy", "init", "github", config); status == 0 || !strings.Contains(stderr, "--force") {
		t.Errorf("a second init: %s", stderr)
	}
	for destination, want := range map[string]string{
		"pip.corp.test:443": "allow pip.corp.test:443\nrule: github: allow pip.corp.test:443 (line", "extra.test:8080": "allow", "https://go.corp.test/": "allow",
		"sum.test": "allow", "api.github.com:443": "for the credential GITHUB_TOKEN", "extra.test:80": "deny extra.test:80\nrule: github: no allow rule matches",
		"169.254.169.254:80": "never allowed",
	} {
		if stdout, stderr, _ := run("policy", "explain", "github", destination, config); !strings.Contains(stdout, want) {
			t.Errorf("%s: %s%s", destination, stdout, stderr)
		}
	}
	for _, name := range []string{"python", "node"} {
		run("policy", "init", name, config)
		if _, stderr, status := run("policy", "check", dir+"/policies/"+name+".yaml"); status != 0 || stderr != "" {
			t.Errorf("%s: %s", name, stderr)
		}
	}
}

func TestSecretSet(t *testing.T) {
	dir, config := node(t)
	for _, c := range []struct {
		name, stdin string
		status      int
	}{{"token", "value\r\n", 0}, {"token", "", 1}, {"token", "two\nlines", 1}, {"../token", "x", 1}} {
		_, _, status := runWith(c.stdin, "secret", "set", c.name, config)
		content, _ := os.ReadFile(dir + "/secrets/token")
		if info, _ := os.Stat(dir + "/secrets/token"); status != c.status || string(content) != "value" || info.Mode() != 0o600 {
			t.Errorf("%+v: status %d, and the file has %q", c, status, content)
		}
	}
}

func TestPick(t *testing.T) {
	all := []audit.Identity{
		{Sandbox: "abc1", Namespace: "x", Name: "web"}, {Sandbox: "abc2", Namespace: "x", Name: "web"}, {Sandbox: "abc1", Namespace: "x"},
		{Sandbox: "same", Namespace: "x"}, {Sandbox: "same", Namespace: "y"}, {Sandbox: "abc", Namespace: "z"},
		{Sandbox: "p1", Namespace: "k8s.io", Name: "pod", PodNamespace: "a"}, {Sandbox: "p2", Namespace: "k8s.io", Name: "pod", PodNamespace: "b"},
	}
	for asked, want := range map[string]int{
		"web": 0, "abc2": 1, "abc": 5, "x/abc1": 0, "y/sa": 4, "ab": -1, "same": -1, "": -1, "other": -1, "pod": -1, "b/pod": 7, "k8s.io/p1": 6,
	} {
		if got, err := pick(all, asked); got != want || (err == nil) != (want >= 0) {
			t.Errorf("%q: got %d, %v", asked, got, err)
		}
	}
}
