package snapshot

import (
	"errors"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/agentvm/agentvm/test/fixtures"
)

// diskTime is older than any write that a test makes.
var diskTime = time.Date(2026, 1, 2, 3, 4, 5, 0, time.UTC)

func suspended(t *testing.T, dir string) (p Persistent, disk string) {
	p, m := Persistent{dir}, workload(t, "memory")
	disk = m.Parts[len(m.Parts)-1].path
	check(t, os.Chmod(disk, 0o600), os.Chtimes(disk, diskTime, diskTime), p.StoreMemory(t.Context(), t.TempDir()+"/scratch", m, disk))
	return p, disk
}

func resume(t *testing.T, p Persistent, disk string) {
	t.Helper()
	s, err := p.OpenMemory(disk)
	check(t, err)
	defer s.Close()
	dir := t.TempDir()
	disks, err := s.Place(t.Context(), dir, disk)
	check(t, err)
	if got, _ := os.ReadFile(dir + "/memory"); string(got) != "memory" || string(disks[7]) != disk {
		t.Errorf("it resumes %q on the disk %s", got, disks[7])
	}
}

func TestMemoryIsNeverResumedOverANewerDisk(t *testing.T) {
	p, disk := suspended(t, t.TempDir())
	resume(t, p, disk)
	w, err := p.WithdrawMemory()
	if check(t, err); p.HasMemory() {
		t.Error("withdrawn memory is found")
	}
	check(t, w.Undo())
	resume(t, p, disk)

	check(t, os.WriteFile(disk, []byte("MEMORY"), 0o600))
	if _, err := p.OpenMemory(disk); err == nil || !strings.Contains(err.Error(), "has changed") {
		t.Errorf("opening it over a newer disk gives %v", err)
	}
	w, err = p.WithdrawMemory()
	check(t, err, w.Undo())
	if left, _ := os.ReadDir(p.Dir); len(left) > 0 {
		t.Errorf("a failed start that wrote to the disk has left %v", left)
	}
}

func TestUseAndSuspendExcludeEachOther(t *testing.T) {
	p := Persistent{t.TempDir()}
	done, err := p.Use()
	check(t, err)
	if _, err := p.ExcludeUse(0); !errors.Is(err, ErrInUse) {
		t.Errorf("a suspend during a use gives %v", err)
	}
	done()
	first, err := p.ExcludeUse(0)
	check(t, err)
	time.AfterFunc(50*time.Millisecond, first)
	second, err := p.ExcludeUse(0) // Another suspend is waited for.
	check(t, err)
	second()
}

func TestStoredMemory(t *testing.T) {
	fixtures.Keep(t, "api-memory", func(t *testing.T, dir string) { suspended(t, dir) }, func(t *testing.T, dir string) {
		disk := t.TempDir() + "/disk"
		check(t, os.WriteFile(disk, []byte("a disk"), 0o600), os.Chtimes(disk, diskTime, diskTime))
		resume(t, Persistent{dir}, disk)
	})
}
