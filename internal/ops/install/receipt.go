package install

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/agentvm/agentvm/internal/sys/stored"
)

const (
	receiptVersion = 1
	receiptName    = "install.json"
)

// receipt records what the installs under one prefix have done. An uninstall touches nothing else.
type receipt struct {
	Version int `json:"version"`
	// Links maps each symlink to its target. Programs holds the checksums of the Firecracker that earlier releases put on PATH.
	Links       map[string]string `json:"links"`
	Programs    map[string]string `json:"programs"`
	Firecracker string            `json:"firecracker,omitempty"`
	Edits       map[string]edit   `json:"edits"`
	// Stale holds, for each daemon, the processes that loaded its configuration before it was edited.
	Stale map[string]string `json:"stale"`
}

func receiptPath(prefix string) string { return filepath.Join(prefix, libDir, receiptName) }

func readReceipt(path string) (receipt, error) {
	r := receipt{
		Version: receiptVersion, Links: map[string]string{}, Programs: map[string]string{}, Edits: map[string]edit{}, Stale: map[string]string{},
	}
	switch err := stored.ReadJSON(path, receiptVersion, &r); {
	case errors.Is(err, fs.ErrNotExist):
		return r, nil
	case errors.Is(err, stored.ErrDamaged) || r.Links == nil || r.Programs == nil || r.Edits == nil || r.Stale == nil:
		return r, fmt.Errorf("%s is damaged: remove it, and install again", path)
	default:
		return r, err
	}
}

// saveReceipt plans to write the receipt as the first step, so that an uninstall can clean up after an install that was killed.
func (p *plan) saveReceipt() {
	content, _ := json.MarshalIndent(p.receipt, "", "  ") // It holds only strings.
	path := p.resolve(receiptPath(p.Prefix))
	if old, _ := os.ReadFile(path); !bytes.Equal(old, content) {
		p.steps = append([]step{{do: func() error { return p.write(path, content, 0o644) }}}, p.steps...)
	}
}
