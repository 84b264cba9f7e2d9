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

// receipt is what the installs under one prefix have done, and so all that an uninstall may touch.
type receipt struct {
	Version int `json:"version"`
	// Links maps each link to its target. Programs has the checksums of the Firecracker that earlier releases put on PATH.
	Links       map[string]string `json:"links"`
	Programs    map[string]string `json:"programs"`
	Firecracker string            `json:"firecracker,omitempty"`
	Edits       map[string]edit   `json:"edits"`
	// Stale has, for each daemon, the processes that had read its configuration before an edit.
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

// saveReceipt puts its step first, so that a run which is killed leaves nothing that an uninstall does not know of.
func (p *plan) saveReceipt() {
	content, _ := json.MarshalIndent(p.receipt, "", "  ") // It holds only strings.
	path := p.at(receiptPath(p.Prefix))
	if old, _ := os.ReadFile(path); !bytes.Equal(old, content) {
		p.steps = append([]step{{do: func() error { return p.write(path, content, 0o644) }}}, p.steps...)
	}
}
