package nodeagent

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/agentvm/agentvm/internal/atomicfile"
	"github.com/agentvm/agentvm/internal/settings"
)

const stateVersion = 1

// stateFile is the path of something that the agent must know again after a restart.
type stateFile string

type stored struct {
	Version int             `json:"version"`
	State   json.RawMessage `json:"state"`
}

func stateOf(node settings.Node, name string) stateFile {
	return stateFile(filepath.Join(node.StateDir, "node", name+".json"))
}

// load leaves state alone if none has been saved.
func (f stateFile) load(state any) error {
	content, err := os.ReadFile(string(f))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	var s stored
	if err = json.Unmarshal(content, &s); err == nil && s.Version != stateVersion {
		return fmt.Errorf("%s has format version %d, and this release reads %d", f, s.Version, stateVersion)
	}
	if err = errors.Join(err, json.Unmarshal(s.State, state)); err != nil {
		return fmt.Errorf("%s is damaged: %w", f, err)
	}
	return nil
}

func (f stateFile) save(state any) error {
	content, err := json.Marshal(state)
	if err == nil {
		content, err = json.Marshal(stored{stateVersion, content})
	}
	if err != nil {
		return err
	}
	return atomicfile.Place(string(f), content, 0o600)
}
