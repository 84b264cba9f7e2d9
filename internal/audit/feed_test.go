package audit

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"testing"

	"github.com/agentvm/agentvm/internal/settings"
)

func TestFeedGivesEachRecordOnce(t *testing.T) {
	node := settings.Node{StateDir: t.TempDir(), AuditSize: 1 << 20}
	logs := []*Log{New(node, Identity{Sandbox: "a", Namespace: "n"}), New(node, Identity{Sandbox: "b", Namespace: "n"})}
	written, seen, gaps := 0, map[string]int{}, 0
	add := func(count int) {
		for range count {
			written++
			for _, log := range logs {
				log.Add(Record{Event: Connect, Verdict: Allow, Target: fmt.Sprint(written)})
			}
		}
	}
	// Each read is by a new feed, which has only what the last one stored.
	stored := []byte("{}")
	read := func(limit int) error {
		var feed Feed
		if err := json.Unmarshal(stored, &feed); err != nil {
			t.Fatal(err)
		}
		_, err := feed.Next(node, func(r Record) error {
			if limit--; limit < 0 {
				return os.ErrClosed
			}
			if r.Event == Dropped {
				gaps++
			} else if seen[r.Sandbox]++; gaps == 0 && r.Target != fmt.Sprint(seen[r.Sandbox]) {
				t.Fatalf("record %d of %s is %s", seen[r.Sandbox], r.Sandbox, r.Target)
			}
			return nil
		})
		stored, _ = json.Marshal(feed)
		return err
	}
	// A part holds about 450 records.
	for _, count := range []int{0, 1, 0, 3, 1000, 500, 1} {
		add(count)
		if err := read(2); count > 1 && !errors.Is(err, os.ErrClosed) {
			t.Fatalf("a reader that fails: %v", err)
		}
		if err := read(1 << 20); err != nil || seen["a"] != written || seen["b"] != written || gaps != 0 {
			t.Fatalf("read %v of %d, with %d gaps: %v", seen, written, gaps, err)
		}
	}
	add(3000)
	if err := read(1 << 20); err != nil || gaps != 2 {
		t.Errorf("records that were rotated away left %d gaps: %v", gaps, err)
	}
}
