package audit

import (
	"fmt"
	"strings"
	"testing"
	"unicode"

	"github.com/agentvm/agentvm/internal/settings"
)

func smallNode(t *testing.T) settings.Node {
	node := settings.Default()
	node.StateDir, node.AuditSize = t.TempDir(), 1<<20
	return node
}

func fill(l *Log, from, to int) {
	for i := from; i < to; i++ {
		l.Add(Record{Event: Connect, Verdict: Allow, Target: fmt.Sprint(i), Detail: strings.Repeat("x", 200)})
	}
}

func read(t *testing.T, trail Trail, follow func() bool) (all []Record) {
	if err := trail.Read(t.Context(), follow, func(r Record) error { all = append(all, r); return nil }); err != nil {
		t.Fatal(err)
	}
	return all
}

func never() bool { return false }

func TestFollowerMissesNothingAcrossRotations(t *testing.T) {
	node, identity := smallNode(t), Identity{Sandbox: "id", Namespace: "ns"}
	l, written := New(node, identity), 0
	all := read(t, TrailOf(node, identity), func() bool {
		fill(l, written, written+400)
		written += 400
		return written < 2000
	})
	for i, r := range all {
		if r.Target != fmt.Sprint(i) || r.Identity != identity || r.Version != 1 {
			t.Fatalf("record %d is %+v", i, r)
		}
	}
	kept := read(t, TrailOf(node, identity), never)
	if len(all) != 2000 || len(kept) > 800 || kept[len(kept)-1].Target != "1999" || !TrailOf(node, identity).Truncated() {
		t.Errorf("%d records were followed, and %d are kept", len(all), len(kept))
	}
}

func TestTrailKeepsAPodsIdentity(t *testing.T) {
	node, identity := smallNode(t), Identity{Sandbox: "id", Namespace: "k8s.io", Name: "pod", PodNamespace: "team"}
	fill(New(node, identity), 0, 1)
	if all, err := List(node); err != nil || len(all) != 1 || all[0].Identity != identity {
		t.Errorf("got %+v, %v", all, err)
	}
}

func TestFloodIsCountedAndHidesNoDenial(t *testing.T) {
	node, identity := smallNode(t), Identity{Sandbox: "id", Namespace: "ns"}
	l := New(node, identity)
	l.allowed[Allow].SetLimit(0)
	l.allowed[Allow].SetBurst(10)
	fill(l, 0, 100)
	l.Add(Record{Event: Lookup, Verdict: Deny, Target: "a\x1b[2J\nb"})
	all := read(t, TrailOf(node, identity), never)
	if len(all) != 12 || all[10].Count != 90 || all[11].Target != `a\x1b[2J\nb` {
		t.Errorf("got %+v", all)
	}
}

func TestOldestEndedLogsGoFirst(t *testing.T) {
	pruneEvery = 0
	node := smallNode(t)
	for i := range 10 {
		l := New(node, Identity{Sandbox: fmt.Sprint(i), Namespace: "ns", Name: "name"})
		if fill(l, 0, 600); i > 0 {
			_ = l.Close()
		} else {
			defer func() { _ = l.Close() }()
		}
	}
	trails, err := List(node)
	if err != nil || len(trails) > 5 || trails[0].Sandbox != "9" || trails[0].Name != "name" || trails[len(trails)-1].Sandbox != "0" {
		t.Errorf("got %+v, %v", trails, err)
	}
}

// A guest's text stays inside its own field of one record, of a bounded size.
func FuzzRecord(f *testing.F) {
	f.Add("a.test\"}\n{\"verdict\":\"allow", "\x1b[2J\xff")
	f.Add(strings.Repeat("<", 5000), "\u2028")
	f.Fuzz(func(t *testing.T, target, detail string) {
		node, identity := smallNode(t), Identity{Sandbox: "id", Namespace: "ns"}
		l, trail := New(node, identity), TrailOf(node, identity)
		l.Add(Record{Event: Lookup, Verdict: Deny, Target: target, Detail: detail})
		if err := l.Close(); err != nil {
			t.Fatal(err)
		}
		all := read(t, trail, never)
		if len(all) != 1 || all[0].Verdict != Deny || len(all[0].Target+all[0].Detail) > 3<<10 || strings.ContainsFunc(all[0].Target+all[0].Detail, unicode.IsControl) {
			t.Errorf("the log has %+v", all)
		}
	})
}
