package snapshot

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/agentvm/agentvm/internal/sys/stored"
	"github.com/agentvm/agentvm/internal/vm/driver"
)

func check(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

// workload has text in each of its parts.
func workload(t *testing.T, text string) *Manifest {
	dir, other := t.TempDir(), t.TempDir()
	disks := driver.Disks{0: driver.Disk(other + "/image"), 7: driver.Disk(other + "/disk")}
	for _, path := range []string{dir + "/state", dir + "/memory", other + "/image", other + "/disk"} {
		check(t, os.WriteFile(path, []byte(text), 0o444))
	}
	m := &Manifest{Shape: driver.Shape{VCPUs: 1, Memory: int64(len(text))}, Image: "digest"}
	check(t, m.Describe(driver.Info{Name: "test"}, dir, disks))
	return m
}

func place(t *testing.T, s *Saved, want string) (dir string) {
	t.Helper()
	defer s.Close()
	dir = t.TempDir()
	disks, err := s.Place(t.Context(), dir, dir+"/own")
	check(t, err, s.RunsUnder(driver.Info{Name: "test"}))
	for _, path := range []string{dir + "/memory", string(disks[0]), string(disks[7])} {
		if got, _ := os.ReadFile(path); string(got) != want {
			t.Errorf("%s has %q, want %q", path, got, want)
		}
	}
	return dir
}

func TestClonesShareAllButTheDisk(t *testing.T) {
	templates, ref := Templates{t.TempDir()}, stored.Ref{Name: "base"}
	save := func(text string, replace bool) error {
		scratch := filepath.Join(t.TempDir(), "scratch")
		check(t, Gather(t.Context(), scratch, workload(t, text)))
		return templates.Publish(scratch, ref, replace)
	}
	check(t, save("first", false))
	if err := save("second", false); err == nil || !strings.Contains(err.Error(), "--force") {
		t.Errorf("saving over it gives %v", err)
	}
	s, err := templates.Open(ref)
	check(t, err)
	clone := place(t, s, "first")
	for own, shared := range map[string]string{"memory": "memory", "slot0": "slot0", "own": "slot7"} {
		a, _ := os.Stat(filepath.Join(clone, own))
		b, _ := os.Stat(filepath.Join(ref.Dir(templates.Dir), shared))
		if os.SameFile(a, b) != (own != "own") {
			t.Errorf("whether %s is shared: %t", shared, os.SameFile(a, b))
		}
	}

	overtaken, err := templates.Open(ref)
	check(t, err, save("newer", true))
	defer overtaken.Close()
	if _, err := overtaken.Place(t.Context(), t.TempDir(), t.TempDir()+"/own"); err == nil {
		t.Error("a clone has got the parts of another template than its manifest's")
	}
	s, err = templates.Open(ref)
	check(t, err)
	place(t, s, "newer")
}

func TestRemovalChecksTheName(t *testing.T) {
	templates, ref := Templates{t.TempDir()}, stored.Ref{Name: "base"}
	check(t, os.MkdirAll(ref.Dir(templates.Dir), 0o700))
	if templates.Remove(stored.Ref{}) == nil || templates.CheckFree(ref) == nil {
		t.Error("an empty name has removed the namespace's templates")
	}
}

func TestFailedCheckpointLeavesTheOneBefore(t *testing.T) {
	dir, broken := t.TempDir(), workload(t, "second")
	check(t, WriteCheckpoint(t.Context(), dir, workload(t, "first")), os.Remove(broken.Parts[3].path))
	if WriteCheckpoint(t.Context(), dir, broken) == nil {
		t.Error("a checkpoint without its disk was written")
	}
	s, err := OpenCheckpoint(dir)
	check(t, err)
	place(t, s, "first")
}

func TestCheckpointNamesNoFileOutsideItsDirectory(t *testing.T) {
	for _, name := range []string{"../state", "/etc/passwd", "memory", "slot8", "slot14"} {
		dir, m := t.TempDir(), workload(t, "text")
		m.Parts[2].Name = name
		check(t, WriteCheckpoint(t.Context(), dir, m))
		if _, err := OpenCheckpoint(dir); err == nil || !strings.Contains(err.Error(), "damaged") {
			t.Errorf("a part %q gives %v", name, err)
		}
	}
}
