package backend

import (
	"errors"
	"testing"
)

func TestAFileHasOneID(t *testing.T) {
	for _, path := range []string{"/mnt/data/a", "/mnt/data/a b/é\xff?.csv"} {
		if got, err := FilePath(FileID(path)); got != path {
			t.Errorf("%q comes back as %q, %v", path, got, err)
		}
	}
	for _, id := range []string{"", "cfile_", "YQ", "cfile_!", FileID("../etc/passwd"), FileID("/etc/passwd"), FileID("a/../b"), FileID("a\x00")} {
		if got, err := FilePath(id); !errors.Is(err, ErrNotFound) {
			t.Errorf("%q stands for %q, %v", id, got, err)
		}
	}
}
