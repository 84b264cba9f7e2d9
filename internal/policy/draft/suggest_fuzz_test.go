package draft

import (
	"net/netip"
	"testing"

	"github.com/agentvm/agentvm/internal/audit"
	"github.com/agentvm/agentvm/internal/policy"
)

// What a guest was denied comes into a suggested policy only as a comment.
func FuzzSuggestion(f *testing.F) {
	for _, seed := range []string{"no.test:443", "*.test", "public", "0.0.0.0/0", "a.test\nallow: [open]", "[fe80::1%\nallow: [open]]:80", "http://a.test/\r- open"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, target string) {
		var run Run
		run.Add(audit.Record{Event: audit.Connect, Verdict: audit.Allow, Target: "ok.test:443"})
		run.Add(audit.Record{Event: audit.Connect, Verdict: audit.Deny, Target: target})
		suggested, err := policy.Parse("p", []byte(run.Policy()))
		if err != nil {
			t.Fatalf("%v in:\n%s", err, run.Policy())
		}
		stack, addr := policy.Stack{Layers: []*policy.Policy{suggested}}, netip.MustParseAddr("198.51.100.1")
		for name, want := range map[string]bool{"ok.test": true, "no.test": false, "": false} {
			if stack.Decide(policy.Target{Name: name, Addr: addr, Port: 443}).Allow != want {
				t.Errorf("%q is wrongly judged by:\n%s", name, run.Policy())
			}
		}
	})
}
