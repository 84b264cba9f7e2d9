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

// Holds is a directory with a file for each token whose balance is spent. So a hold outlasts the server, and binds
// every server on the node.
type Holds string

type hold struct {
	Version int    `json:"version"`
	Message string `json:"message"`
}

func (h Holds) path(token string) string { return filepath.Join(string(h), token+".json") }

// Get returns the last verdict on a token. A damaged file still holds it.
func (h Holds) Get(token string) Verdict {
	var held hold
	err := stored.ReadJSON(h.path(token), 1, &held)
	return Verdict{Allow: errors.Is(err, fs.ErrNotExist), Message: held.Message}
}

// Set keeps a verdict.
func (h Holds) Set(token string, v Verdict) error {
	if old := h.Get(token); old == v || old.Allow && v.Allow {
		return nil
	}
	if v.Allow {
		return os.RemoveAll(h.path(token))
	}
	content, err := json.Marshal(hold{1, v.Message})
	if err == nil {
		err = stored.MakeDir(string(h))
	}
	if err == nil {
		err = atomicfile.Place(h.path(token), content, 0o600)
	}
	if err != nil {
		return err
	}
	return stored.Sync(string(h))
}
