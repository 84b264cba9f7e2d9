package cli

import (
	"os"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/agentvm/agentvm/internal/api/tokens"
	"github.com/agentvm/agentvm/internal/audit"
	"github.com/agentvm/agentvm/internal/usage"
)

// apiSettings returns the flag of a new settings file.
func apiSettings(t *testing.T, text string) string {
	path := t.TempDir() + "/api.toml"
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return "--settings=" + path
}

func TestTokenIsKeptOnlyAsAHash(t *testing.T) {
	dir := t.TempDir() + "/tokens"
	flag := apiSettings(t, "token_dir = '"+dir+"'")
	stdout, _, _ := run("token", "create", "ci_bot", flag)
	token := strings.TrimSpace(stdout)
	if name, err := tokens.Store(dir).Check(token); name != "ci_bot" {
		t.Fatalf("%q is of %q: %v", token, name, err)
	}
	content, _ := os.ReadFile(dir + "/ci_bot.json")
	if info, err := os.Stat(dir + "/ci_bot.json"); err != nil || info.Mode() != 0o600 || strings.Contains(string(content), token[len(token)-10:]) {
		t.Errorf("the file is %v, %v: %s", info, err, content)
	}
	for _, step := range [][2]string{
		{"create ci_bot", "--replace"}, {"create ../a", "cannot name"}, {"ls", "ci_bot"}, {"rm ci_bot", ""}, {"rm ci_bot", "no token"}, {"ls --json", "[]"},
	} {
		if stdout, stderr, _ := run(append(strings.Fields("token "+step[0]), flag)...); !strings.Contains(stdout+stderr, step[1]) {
			t.Errorf("%s: %s%s", step[0], stdout, stderr)
		}
	}
}

func TestFailedTokenListPrintsNothing(t *testing.T) {
	dir := t.TempDir()
	put(t, dir+"/damaged.json", "{")
	flag := apiSettings(t, "token_dir = '"+dir+"'")
	for _, format := range []string{"--json=false", "--json"} {
		if stdout, stderr, status := run("token", "ls", format, flag); stdout != "" || status != 1 || !strings.Contains(stderr, "damaged.json") {
			t.Errorf("%s: status %d, stdout %q, stderr %q", format, status, stdout, stderr)
		}
	}
}

func TestServersRefuseToStartWithBadSettings(t *testing.T) {
	_, config := scratchNode(t)
	absent := "node.containerd = '" + t.TempDir() + "/absent.sock'\n"
	for _, c := range []struct{ args, text, want string }{
		{"serve", "", "give --image"},
		{"serve --image a", "policies = ['missing']", "missing"},
		{"mcp --image a", "quota.sandbox = 1", "line 2"},
		{"mcp --image a --as Alice", "", "cannot name"},
		{"mcp --image a --as alice --listen 127.0.0.1:0", "", "do not go with"},
	} {
		if _, stderr, status := run(append(strings.Fields(c.args), config, apiSettings(t, absent+c.text))...); status == 0 || !strings.Contains(stderr, c.want) {
			t.Errorf("%s: %q, status %d", c.args, stderr, status)
		}
	}
}

func TestUsageIsPricedByToken(t *testing.T) {
	node, config := scratchNode(t)
	synctest.Test(t, func(t *testing.T) {
		for id, token := range []string{"alice", "bob", "alice", ""} {
			who := audit.Identity{Sandbox: string(rune('a' + id)), Namespace: "default"}
			m := usage.Start(node, usage.Subject{Identity: who, VCPUs: 2, Labels: map[string]string{"token": token}}, func() usage.Counters { return usage.Counters{} })
			time.Sleep(18 * time.Second)
			if err := m.Close(); err != nil {
				t.Fatal(err)
			}
		}
	})
	flag := apiSettings(t, "rates = {currency = 'EUR', vcpu_hour = 1.5}")
	for args, want := range map[string]string{
		"--by token": "token cost;alice 0.03;bob 0.015;", "--token alice": "sandbox cost;a 0.015;c 0.015;", "--by namespace": "namespace cost;default 0.06;",
	} {
		stdout, stderr, _ := run(append(strings.Fields("usage --format csv "+args), config, flag)...)
		got := ""
		for line := range strings.Lines(stdout) {
			cells := strings.Split(line, ",")
			got += cells[0] + " " + cells[len(cells)-2] + ";"
		}
		if got != want {
			t.Errorf("%s: %q, want %q; %s", args, got, want, stderr)
		}
	}
}
