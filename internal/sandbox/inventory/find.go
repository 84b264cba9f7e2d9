package inventory

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/agentvm/agentvm/internal/settings"
)

// Find returns the records of the given containers, by ID. It opens only the files whose names match a prefix of those IDs.
// Unreadable records are reported in the error, and the others are still returned.
func Find(node settings.Node, namespace string, ids ...string) (map[string]Record, error) {
	dir, err := os.Open(recordsDir(node))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	defer dir.Close() //nolint:errcheck // It is only read.
	wanted, prefixes := map[string]bool{}, map[string]bool{}
	for _, id := range ids {
		wanted[id], prefixes[fmt.Sprintf("%.12s", id)] = true, true // See NewFootprint for the name.
	}
	found := map[string]Record{}
	names, err := dir.Readdirnames(0)
	for _, name := range names {
		if !strings.HasSuffix(name, ".json") || !prefixes[name[:max(strings.LastIndexByte(name, '-'), 0)]] {
			continue
		}
		r, readErr := readRecord(filepath.Join(dir.Name(), name))
		if readErr == nil && r.Namespace == namespace && wanted[r.ID] && !found[r.ID].isCurrent() {
			found[r.ID] = r
		} else if !errors.Is(readErr, fs.ErrNotExist) {
			err = errors.Join(err, readErr)
		}
	}
	return found, err
}

// isCurrent is false for a missing record, and for a record that an earlier run of the container has left.
func (r Record) isCurrent() bool { return r.Status != "" && r.Status != Lost }
