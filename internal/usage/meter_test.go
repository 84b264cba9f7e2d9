package usage

import (
	"fmt"
	"math"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/audit"
	"github.com/agentvm/agentvm/internal/settings"
)

var subject = Subject{
	Identity: audit.Identity{Sandbox: "abc", Namespace: "default"}, VCPUs: 2, Memory: 4 * gib, Labels: map[string]string{"tenant": "acme"},
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// smallDisk can be filled, and syncs at once.
func smallDisk(t *testing.T) string {
	dir := t.TempDir()
	if err := unix.Mount("tmpfs", dir, "tmpfs", 0, "size=1m"); err != nil {
		t.Skipf("a small disk needs root: %v", err)
	}
	t.Cleanup(func() { must(t, unix.Unmount(dir, unix.MNT_DETACH)) })
	return dir
}

// onNode runs a test on a clock of its own, which starts at midnight.
func onNode(t *testing.T, test func(*testing.T, settings.Node)) {
	node := settings.Node{StateDir: smallDisk(t), RunDir: smallDisk(t)}
	synctest.Test(t, func(t *testing.T) { test(t, node) })
}

func pass(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

// busy uses half a CPU and 1 GiB, and sends 1,000 bytes a second.
func busy() func() Counters {
	began := time.Now()
	return func() Counters {
		return Counters{CPU: time.Since(began) / 2, Memory: gib, Sent: uint64(time.Since(began).Milliseconds())}
	}
}

func busyFor(seconds float64) Amounts {
	return Amounts{
		RunningSeconds: seconds, VCPUSeconds: 2 * seconds, GiBSeconds: 4 * seconds,
		UsedCPUSeconds: seconds / 2, UsedGiBSeconds: seconds, Sent: uint64(math.Round(seconds * 1000)),
	}
}

// inLedger adds up the lines themselves, as a reader that does not look for duplicates would.
func inLedger(t *testing.T, node settings.Node) (records []Record, sum Amounts) {
	t.Helper()
	paths, _ := filepath.Glob(node.StateDir + "/usage/*/*.jsonl")
	for _, path := range paths {
		damage, err := readFile(path, func(r Record) { records = append(records, r); sum.Add(r.Amounts) })
		must(t, damage)
		must(t, err)
	}
	return records, sum
}

func reported(t *testing.T, node settings.Node) (sum Amounts) {
	t.Helper()
	must(t, Read(t.Context(), node, Window{}, func(r Record) { sum.Add(r.Amounts) }))
	return sum
}

// wantSettled checks that the ledger has all of the usage, and that no checkpoint is left.
func wantSettled(t *testing.T, node settings.Node, want Amounts) []Record {
	t.Helper()
	records, sum := inLedger(t, node)
	if runs, err := storeOf(node).runs(); sum != want || len(runs) > 0 || err != nil {
		t.Errorf("the ledger has %+v,\nwant %+v; checkpoints %v, %v", sum, want, runs, err)
	}
	return records
}

func TestRecordsTileTheRun(t *testing.T) {
	onNode(t, func(t *testing.T, node settings.Node) {
		pass(23*time.Hour + 52*time.Minute + 250*time.Millisecond)
		m := Start(node, subject, busy())
		pass(10*time.Minute + 500*time.Millisecond)
		must(t, Recover(node))
		if got := reported(t, node); got != busyFor(600) {
			t.Errorf("while it runs: %+v", got)
		}
		must(t, m.Close())
		must(t, m.Close())
		var spans string
		for _, r := range wantSettled(t, node, busyFor(600.5)) {
			spans += fmt.Sprint(r.ID[len(r.Run):], " ", r.Start.Format("15:04:05.99"), "-", r.End.Format("15:04:05.99"), " ", r.Labels["tenant"], ";")
		}
		if want := "-1 23:52:00.25-23:55:00 acme;-2 23:55:00-00:00:00 acme;-3 00:00:00-00:02:00.75 acme;"; spans != want {
			t.Errorf("records %s", spans)
		}
		for path, mode := range map[string]os.FileMode{"/usage": 0o700, "/usage/2000-01-01/23.jsonl": 0o600, "/usage/2000-01-02/00.jsonl": 0o600} {
			if info, err := os.Stat(node.StateDir + path); err != nil || info.Mode().Perm() != mode {
				t.Errorf("%s: %v, %v", path, info, err)
			}
		}
	})
}

func TestSuspended(t *testing.T) {
	onNode(t, func(t *testing.T, node settings.Node) {
		var reads, snapshot atomic.Int64
		m := Start(node, subject, func() Counters { reads.Add(1); return Counters{Memory: gib, Stored: snapshot.Load()} })
		pass(1250 * time.Millisecond)
		snapshot.Store(gib / 2)
		m.SetSuspended(true)
		pass(150 * time.Minute)
		if n := reads.Load(); n > 160 {
			t.Errorf("%d reads while suspended", n)
		}
		snapshot.Store(0)
		m.SetSuspended(false)
		pass(750 * time.Millisecond)
		must(t, m.Close())
		records := wantSettled(t, node, Amounts{
			RunningSeconds: 2, SuspendedSeconds: 9000, VCPUSeconds: 4, GiBSeconds: 8, UsedGiBSeconds: 2, SnapshotGiBSeconds: 4500,
		})
		if len(records) != 5 || records[2].SuspendedSeconds != 3600 || records[4].RunningSeconds != 0.75 {
			t.Errorf("records %+v", records)
		}
		reads.Store(0)
		m.SetSuspended(true)
		if pass(time.Minute); reads.Load() > 0 {
			t.Error("it reads after Close")
		}
	})
}

func TestNilMeter(t *testing.T) {
	var m *Meter
	m.SetSuspended(true)
	must(t, m.Close())
}

// imageOf copies a node's files as they are, without the locks: what is left if its shims are killed now.
func imageOf(t *testing.T, node settings.Node) settings.Node {
	image := settings.Node{StateDir: t.TempDir(), RunDir: t.TempDir()}
	must(t, os.CopyFS(image.StateDir, os.DirFS(node.StateDir)))
	must(t, os.CopyFS(image.RunDir, os.DirFS(node.RunDir)))
	return image
}

func TestCrash(t *testing.T) {
	onNode(t, func(t *testing.T, node settings.Node) {
		pass(20 * time.Second)
		began, m := time.Now(), Start(node, subject, busy())
		// The first record ends after 280 seconds.
		for _, age := range []float64{0.5, 49.5, 50.5, 279.5, 280.5, 299.5, 300.5, 349.5} {
			pass(time.Until(began.Add(time.Duration(age * float64(time.Second)))))
			killed, rebooted := imageOf(t, node), imageOf(t, node)
			must(t, os.RemoveAll(rebooted.RunDir))
			if live, err := Live(killed); len(live) > 0 || err != nil {
				t.Errorf("a killed run is live: %v, %v", live, err)
			}
			for image, mayLose := range map[*settings.Node]float64{&killed: 1, &rebooted: 60} {
				before := reported(t, *image)
				if lost := age - before.RunningSeconds; lost < 0 || lost > mayLose {
					t.Errorf("after %v s, %v s are lost, and %v may be", age, lost, mayLose)
				}
				must(t, Recover(*image))
				must(t, Recover(*image))
				wantSettled(t, *image, before)
			}
		}
		must(t, m.Close())
	})
}

func TestInterruptedRecovery(t *testing.T) {
	onNode(t, func(t *testing.T, node settings.Node) {
		m := Start(node, subject, busy())
		pass(10 * time.Second)
		first, second := imageOf(t, node), imageOf(t, node)
		must(t, m.Close())
		must(t, Recover(first))
		// The record is in the ledger, and its checkpoint is still there.
		second.StateDir = first.StateDir
		pass(48 * time.Hour)
		must(t, Recover(second))
		wantSettled(t, second, busyFor(10))
	})
}

func fill(t *testing.T, dir string) (free func()) {
	if err := os.WriteFile(dir+"/filler", make([]byte, 2<<20), 0o600); err == nil {
		t.Fatal("the disk is not full")
	}
	return func() { must(t, os.Remove(dir+"/filler")) }
}

func TestFullDisk(t *testing.T) {
	onNode(t, func(t *testing.T, node settings.Node) {
		m := Start(node, subject, busy())
		pass(6 * time.Minute)
		free := fill(t, node.StateDir)
		pass(90 * time.Minute)
		if _, sum := inLedger(t, node); sum.RunningSeconds >= 3600 || reported(t, node) != busyFor(96*60) {
			t.Errorf("the ledger has %+v, and the report %+v", sum, reported(t, node))
		}
		free()
		pass(2 * time.Second)
		if _, sum := inLedger(t, node); sum.RunningSeconds < 96*60 {
			t.Errorf("with space again, the ledger has %+v", sum)
		}
		must(t, m.Close())
		wantSettled(t, node, busyFor(96*60+2))
	})
}

func TestNextMeterWritesWhatAFullDiskRefused(t *testing.T) {
	onNode(t, func(t *testing.T, node settings.Node) {
		free := fill(t, node.StateDir)
		m := Start(node, subject, busy())
		pass(7 * time.Minute)
		if m.Close() == nil || Recover(node) == nil {
			t.Error("a full disk is not reported")
		}
		free()
		m = Start(node, subject, busy())
		pass(2 * time.Second)
		must(t, m.Close())
		wantSettled(t, node, busyFor(7*60+2))
	})
}

func TestManyMetersShareTheLedger(t *testing.T) {
	node := settings.Node{StateDir: t.TempDir(), RunDir: t.TempDir()}
	const n = 20
	results := make(chan error)
	for range n {
		go func() { results <- Start(node, subject, func() Counters { return Counters{Sent: 1} }).Close() }()
	}
	for range n {
		must(t, <-results)
	}
	if records, sum := inLedger(t, node); len(records) != n || sum.Sent != n {
		t.Errorf("%d records, with %+v", len(records), sum)
	}
}
