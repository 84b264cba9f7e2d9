package usage

import (
	"os"
	"strings"
	"testing"
	"time"

	"github.com/agentvm/agentvm/internal/settings"
)

var noon = time.Date(2026, 1, 2, 12, 0, 0, 0, time.UTC)

func TestClockStep(t *testing.T) {
	for _, step := range []time.Duration{-time.Hour, time.Hour} {
		tally := newTally(subject, noon)
		stepped := noon.Add(time.Second + step)
		tally.advance(time.Second, stepped)
		tally.advance(time.Second, stepped.Add(time.Second))
		c := tally.checkpoint()
		if c.Total.RunningSeconds != 2 || !c.Records[0].End.Equal(noon.Add(time.Second)) || !c.Current().Start.Equal(stepped) {
			t.Errorf("a step of %s: %+v", step, c)
		}
	}
}

func TestCounterThatFalls(t *testing.T) {
	tally := newTally(subject, noon)
	for _, n := range []uint64{5, 0, 7} {
		tally.observe(Counters{CPU: time.Duration(n) * time.Second, Received: n, DiskRead: 2 * n, DiskWritten: 3 * n})
	}
	if want := (Amounts{UsedCPUSeconds: 7, Received: 7, DiskRead: 14, DiskWritten: 21}); tally.total != want {
		t.Errorf("counted %+v", tally.total)
	}
}

func TestAdjacentWindowsAddUp(t *testing.T) {
	r := Record{Start: noon, End: noon.Add(5 * time.Minute), Amounts: Amounts{RunningSeconds: 300, Sent: 1000}}
	a, b := noon.Add(100*time.Second), noon.Add(200*time.Second)
	var sum Amounts
	for _, w := range []Window{{Until: a}, {a, b}, {Since: b}} {
		part := w.Clip(r)
		if sum.Add(part.Amounts); !w.overlaps(r) || part.Sent/10 != 33 || part.End.Sub(part.Start) != 100*time.Second {
			t.Errorf("%v has %+v", w, part)
		}
	}
	if sum != r.Amounts || (Window{Until: r.Start}).overlaps(r) || (Window{Since: r.End}).overlaps(r) {
		t.Errorf("the parts add up to %+v, or a window beside the record overlaps it", sum)
	}
}

func TestDamagedLedger(t *testing.T) {
	onNode(t, func(t *testing.T, node settings.Node) {
		runOnce := func() {
			m := Start(node, subject, busy())
			pass(time.Second)
			must(t, m.Close())
		}
		path := node.StateDir + "/usage/2000-01-01/00.jsonl"
		add := func(text string) []byte {
			content, err := os.ReadFile(path)
			must(t, err)
			must(t, os.WriteFile(path, append(content, text...), 0o600))
			return content
		}
		runOnce()
		add(`{"version":1,"id":"` + strings.Repeat("torn", 3000))
		if got := reported(t, node); got != busyFor(1) {
			t.Errorf("with a torn line: %+v", got)
		}
		runOnce()
		wantSettled(t, node, busyFor(2))

		whole := string(add(""))
		for line, want := range map[string]string{"{]": "is damaged", "{}": "is damaged", `{"version":2,"run":7}`: "has format version 2"} {
			must(t, os.WriteFile(path, []byte(line+"\n"+whole+whole), 0o600))
			count := 0
			err := Read(t.Context(), node, Window{}, func(Record) { count++ })
			if count != 2 || err == nil || !strings.Contains(err.Error(), "line 1 of "+path+" "+want) {
				t.Errorf("%s: %d records, %v", line, count, err)
			}
		}
		if err := Read(t.Context(), node, Window{Since: time.Now().Add(time.Hour)}, func(Record) {}); err != nil {
			t.Errorf("an earlier hour is read: %v", err)
		}
	})
}
