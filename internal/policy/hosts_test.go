package policy

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/agentvm/agentvm/internal/settings"
)

func TestParseHosts(t *testing.T) {
	got := ParseHosts("# a comment\n127.0.0.1 localhost\n0.0.0.0 ads.test\n169.254.169.254 meta.test\nnonsense a.test\n" +
		"198.51.100.9\tWiki.Test. b@d wiki # old.test\r\n::ffff:198.51.100.9 mapped.test\n2001:db8::9 wiki.test")
	if text := fmt.Sprint(got.ByAddress); text != "map[198.51.100.9:[wiki.test wiki mapped.test] 2001:db8::9:[wiki.test]]" {
		t.Errorf("got %s", text)
	}
}

func TestPodsAliasOpensNothingInALayerThatIsImposed(t *testing.T) {
	for _, c := range []struct {
		policy         string
		byPod, imposed bool
		to, want       string
	}{
		{"allow: [a.test]", true, false, "a.test 198.51.100.9 443", "p: allow a.test"},
		{"allow: [a.test]", false, true, "a.test 198.51.100.9 443", "p: allow a.test"},
		{"allow: [a.test]", true, true, "a.test 198.51.100.9 443", "p: 198.51.100.9 is from the pod's hostAliases"},
		{"allow: [a.test]", true, true, "a.test 64:ff9b::198.51.100.9 443", "p: 198.51.100.9 is from the pod's hostAliases"},
		{"allow: [a.test]", true, true, "a.test 198.51.100.10 443", "p: allow a.test"},
		{"allow: [a.test, 198.51.100.9]", true, true, "a.test 198.51.100.9 443", "p: allow 198.51.100.9"},
		{"allow: [public]\ndeny: [a.test]", true, true, "a.test 198.51.100.9 443", "p: deny a.test"},
		{"allow: [a.test]", false, false, "a.test 10.9.9.9 443", "p: 10.9.9.9 is a private address"},
	} {
		s := stackOf(t, c.policy)
		s.Place.Hosts = ParseHosts("198.51.100.9 a.test\n10.9.9.9 a.test")
		if s.Place.Hosts.ByPod = c.byPod; c.imposed {
			s.Imposed = []string{"p"}
		}
		// The gateway decides by a copy that has come through JSON.
		var copied Stack
		encoded, _ := json.Marshal(s)
		if err := json.Unmarshal(encoded, &copied); err != nil {
			t.Fatal(err)
		}
		if d := copied.Decide(target(c.to)); !strings.HasPrefix(d.Rule, c.want) || d.Allow != strings.HasPrefix(c.want, "p: allow") {
			t.Errorf("%+v: %+v", c, d)
		}
	}
}

func TestNodesAndClustersNetworksAreNotTheInternet(t *testing.T) {
	for _, c := range []struct{ policy, allowed, denied string }{
		{Public, "- 3fff:0:0:2::1 22, - 3fff:c::1 22, - 11.2.0.1 22, - 11.1.1.1 22, - 198.51.100.1 22", "- 3fff:0:0:1::1 22, - 11.1.0.1 22, - 64:ff9b::11.1.0.1 22"},
		{"allow: [a.test]", "a.test 3fff:0:0:2::1 443", "a.test 3fff:0:0:1::1 443, a.test 3fff:c::1 443, a.test 11.1.0.1 443, a.test 11.2.0.1 443"},
		{"allow: [a.test, '3fff::/20']", "a.test 3fff:0:0:1::1 443, a.test 3fff:c::1 443", "a.test 11.1.0.1 443"},
	} {
		s := stackOf(t, c.policy)
		s.Place = Place{Links: prefixes("3fff:0:0:1::/64", "11.1.0.0/24", "198.51.100.0/24"), Near: prefixes("3fff:c::/48", "11.2.0.0/16")}
		for list, want := range map[string]bool{c.allowed: true, c.denied: false} {
			for text := range strings.SplitSeq(list, ", ") {
				if d := s.Decide(target(text)); d.Allow != want {
					t.Errorf("%q, %s: %+v", c.policy, text, d)
				}
			}
		}
	}
}

func TestCeilingsNetworksAndOverridesAreImposed(t *testing.T) {
	node := settings.Default()
	node.Ceiling, node.NamespaceCeilings = "top", map[string]string{"dev": "low"}
	for want, r := range map[string]Request{
		"top":         {Choices: []Choice{{Policy: "team", Namespace: "ops"}}},
		"net set low": {Choices: []Choice{{Policy: "team", Namespace: "dev"}}, Networks: []string{"net"}, Override: "set"},
	} {
		if got := strings.TrimSpace(strings.Join(NewLibrary(node).Imposed(r), " ")); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
