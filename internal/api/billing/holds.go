package billing

import (
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/agentvm/agentvm/internal/sys/atomicfile"
	"github.com/agentvm/agentvm/internal/sys/stored"
)

// Holds is a directory with one file for each token that is on hold, which means that billing has refused it. A hold therefore
// survives a restart, and applies to every server on the node.
type Holds string

type hold struct {
	Version int    `json:"version"`
	Message string `json:"message"`
}

func (h Holds) path(token string) string { return filepath.Join(string(h), token+".json") }

// Get returns the last verdict on a token. A damaged file counts as a hold.
func (h Holds) Get(token string) Verdict {
	var held hold
	err := stored.ReadJSON(h.path(token), 1, &held)
	return Verdict{Allow: errors.Is(err, fs.ErrNotExist), Message: held.Message}
}

// Set stores a verdict.
func (h Holds) Set(token string, v Verdict) error {
	if old := h.Get(token); old == v || old.Allow && v.Allow {
		return nil
	}
	if v.Allow {
		return os.RemoveAll(h.path(token))
	}
	if err := stored.MakeDir(string(h)); err != nil {
		return err
	}
	content, _ := json.Marshal(hold{1, v.Message}) // These types always encode.
	if err := atomicfile.Place(h.path(token), content, 0o600); err != nil {
		return err
	}
	return stored.Sync(string(h))
}
