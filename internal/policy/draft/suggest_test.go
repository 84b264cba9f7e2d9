package draft

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/agentvm/agentvm/internal/audit"
)

func TestSuggestionCoversNamesThatShareAnAddress(t *testing.T) {
	var run Run
	addr := netip.MustParseAddr("198.51.100.1")
	for step := range strings.FieldsSeq("a.test b.test b.test:443 b.test:443 c.test c.test:22 d.test !no.test:80 !x\\nallow:80") {
		r := audit.Record{Event: audit.Lookup, Target: step, Verdict: audit.Allow, Address: addr, Answers: []netip.Addr{addr}}
		if strings.Contains(step, ":") {
			r.Event = audit.Connect
		}
		if denied, ok := strings.CutPrefix(step, "!"); ok {
			r.Target, r.Verdict = denied, audit.Deny
		}
		run.Add(r)
	}
	const want = `version: 1
allow:
  - "a.test:443"
  - "b.test:443"
  - "c.test:22"
  - "d.test:53"  # only looked up
# Denied in that run, and left out:
#   no.test:80
`
	if got := run.Policy(); got != want {
		t.Error(got)
	}
}
