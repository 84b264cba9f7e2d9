package audit

import (
	"os"
	"path/filepath"
	"syscall"
	"testing"
)

func TestRotationThatCannotOpenKeepsTheOlderParts(t *testing.T) {
	r := &Rotating{path: filepath.Join(t.TempDir(), logFile), limit: 1, rotated: func() {}, unlock: func() {}}
	var usual syscall.Rlimit
	if r.open() != nil || syscall.Getrlimit(syscall.RLIMIT_NOFILE, &usual) != nil {
		t.Fatal("cannot start the file")
	}
	defer r.Close() //nolint:errcheck // Each write has reported its own failure.
	write := func(text string, descriptors uint64) error {
		if err := syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: descriptors, Max: usual.Max}); err != nil {
			t.Fatal(err)
		}
		defer syscall.Setrlimit(syscall.RLIMIT_NOFILE, &usual) //nolint:errcheck // It was allowed before.
		_, err := r.Write([]byte(text))
		return err
	}
	for _, text := range []string{"a", "b", "c"} {
		if err := write(text, usual.Cur); err != nil {
			t.Fatal(err)
		}
	}
	for range parts {
		if write("x", 0) == nil {
			t.Fatal("a part was opened without a descriptor")
		}
	}
	if err := write("d", usual.Cur); err != nil {
		t.Fatal(err)
	}
	for age, want := range []string{"d", "c", "b", "a"} {
		if got, err := os.ReadFile(partPath(r.path, age)); string(got) != want {
			t.Errorf("part %d has %q, and not %q: %v", age, got, want, err)
		}
	}
}
