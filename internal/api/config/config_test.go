package config

import (
	"fmt"
	"os"
	"reflect"
	"strings"
	"testing"

	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/usage"
)

func TestManualsExampleLoadsAndItNamesEveryKey(t *testing.T) {
	manual, err := os.ReadFile("../../../docs/api.md")
	if err != nil {
		t.Fatal(err)
	}
	_, example, _ := strings.Cut(string(manual), "```toml\n")
	example, _, _ = strings.Cut(example, "```")
	for _, text := range []string{example, "\xef\xbb\xbf" + strings.ReplaceAll(example, "\n", "\r\n")} {
		s, err := Parse("api.toml", []byte(text))
		if got := fmt.Sprint(s.Grant("alice"), s.Grant("bob").Sandboxes); err != nil || got != "{{50 32Gi 64} [coding] [pandas]} 20" {
			t.Errorf("%s, %v", got, err)
		}
	}
	for _, key := range settings.KeysOf(reflect.TypeFor[Settings](), "") {
		if last := key[strings.LastIndex(key, ".")+1:]; !strings.Contains(string(manual), last+"`") && !strings.Contains(string(manual), "`"+last+".") {
			t.Errorf("the manual lacks %s", key)
		}
	}
}

func TestOnlyChoiceIsTheDefault(t *testing.T) {
	for text, want := range map[string]string{
		"images.a = 'r'": "a/", "[templates.t]": "/t", "images.a = 'r'\n[templates.t]": "a/", "images = {a = 'r', b = 'r'}": "/",
	} {
		if s, err := Parse("api.toml", []byte(text)); err != nil || s.Defaults.Image+"/"+s.Defaults.Template != want {
			t.Errorf("%s: %+v, %v", text, s.Defaults, err)
		}
	}
}

func TestMistakesAreNamed(t *testing.T) {
	for text, want := range map[string]string{
		"version = 2":                  "only 1",
		"\n[quota]\nsandbox = 1":       `line 3: unknown setting "quota.sandbox"; the nearest is "quota.sandboxes"`,
		"[tokens.bob]\nmemroy = '1g'":  `"tokens.NAME.memory"`,
		"\xff\xfea\x00":                "UTF-16",
		"tls_cert = '/a'":              "go together",
		"token_dir = 'tokens'":         "absolute",
		"origins = ['app.example']":    "https://app.example",
		"widest_policy = '../a'":       "policy's name",
		"defaults.image = 'a'":         "[images]",
		"defaults.template = 'a'":      "[templates.a]",
		"[templates.'a/b']":            "templates",
		"defaults.timeout = 300":       "defaults.timeout needs a unit",
		"defaults.timeout = '2h'":      "over its limit",
		"defaults.expires_after='off'": "cannot be off",
		"defaults.expires_after='90s'": "whole minutes",
		"defaults.memory = 4":          "at least 128Mi",
		"defaults.memory = '64g'":      "over the limit",
		"limits.file = -1":             "at least",
		"limits.body = 'lots'":         "line 1",
		"[quota]\nsandboxes = '5'":     `line 2: quota.sandboxes is the text "5", but must be a whole number`,
		"[tokens.b]\npolicies = 'a'":   "line 2: tokens.b.policies is the text \"a\", but must be a list",
		"limits.connections = 0":       "1 or more",
		"quota.sandboxes = -1":         "0 or more",
		"tokens.Bob.sandboxes = 1":     "cannot name a token",
		"tokens.b.templates = ['t']":   "[templates.t]",
		"rates.gib_hour = nan":         "each price",
		"rates.gib_hour = -1":          "each price",
		"billing.url = 'https://a'":    "go together",
		"node.subnet = '10.0.0.0'":     "node.subnet",

		"billing = {url = 'http://a.example', secret_file = '/a'}": "https://",
	} {
		if _, err := Parse("api.toml", []byte(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: %v, want %q", text, err, want)
		}
	}
}

func TestLowLimitsLowerTheBuiltInDefaults(t *testing.T) {
	s, err := Parse("api.toml", []byte(`limits = {timeout = "30s", memory = "512Mi", expires_after = "5m"}`))
	if got := fmt.Sprint(s.Defaults.Timeout, s.Defaults.Memory, s.Defaults.ExpiresAfter); err != nil || got != "30s 512Mi 5m0s" {
		t.Errorf("%s, %v", got, err)
	}
}

func TestEachRateCounts(t *testing.T) {
	rates := Rates{"USD", 1, 10, 100, 1e3, 1e4, 1e5, 1e6, 1e7}
	const hour, gib = 3600, 1 << 30
	if cost := rates.Cost(usage.Amounts{
		RunningSeconds: hour, VCPUSeconds: 2 * hour, GiBSeconds: 3 * hour, UsedCPUSeconds: 4 * hour, UsedGiBSeconds: 5 * hour,
		SnapshotGiBSeconds: 6 * hour, Sent: 7 * gib, Received: 8 * gib,
	}); cost != 87654321 {
		t.Errorf("the cost is %f", cost)
	}
}
