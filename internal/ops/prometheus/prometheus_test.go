package prometheus

import (
	"bytes"
	"os"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"

	"github.com/agentvm/agentvm/internal/audit"
	"github.com/agentvm/agentvm/internal/sandbox/inventory"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/usage"
)

func TestPage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		node := settings.Node{StateDir: t.TempDir(), RunDir: t.TempDir()}
		for name, version := range map[string]int{"live": 1, "newer": 99} {
			record := inventory.Record{Version: version, Status: "suspended", ShimPID: os.Getpid()}
			if err := inventory.WriteJSON(node.RunDir+"/sandboxes/"+name+".json", record); err != nil {
				t.Fatal(err)
			}
		}
		for _, id := range []string{"twice", "twice", "gone"} {
			subject := usage.Subject{Identity: audit.Identity{Sandbox: id, Name: "a\"b\\c\n\xff"}, VCPUs: 2, Memory: gib}
			m := usage.Start(node, subject, func() usage.Counters { return usage.Counters{Memory: 77, Sent: 5} })
			stop := func() { _ = m.Close() }
			defer stop()
			if id == "gone" {
				stop()
			}
		}
		time.Sleep(3500 * time.Millisecond)

		page, err := Page(node, func(c audit.Identity) string { return c.Name })
		if err == nil {
			t.Error("the unreadable sandbox is not reported")
		}
		parser := expfmt.NewTextParser(model.LegacyValidation)
		families, err := parser.TextToMetricFamilies(bytes.NewReader(page))
		if err != nil {
			t.Fatalf("%v:\n%s", err, page)
		}
		for name, want := range map[string]float64{"vcpu_seconds_total": 6, "memory_byte_seconds_total": 3 * gib, "sent_bytes_total": 5} {
			series := families["agentvm_sandbox_"+name].GetMetric()
			if len(series) != 1 || series[0].GetCounter().GetValue() != want || series[0].GetLabel()[2].GetValue() != "a\"b\\c\\n\ufffd" {
				t.Errorf("%s: %v", name, series)
			}
		}
		for _, want := range []string{`{status="suspended"} 1`, `{status="running"} 0`, "agentvm_scrape_incomplete 1", `pod_namespace=""} 77`} {
			if !bytes.Contains(page, []byte(want+"\n")) {
				t.Errorf("it lacks %s:\n%s", want, page)
			}
		}
	})
}
