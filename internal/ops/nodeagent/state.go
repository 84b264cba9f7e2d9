package nodeagent

import (
	"encoding/json"
	"errors"
	"io/fs"
	"path/filepath"

	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/atomicfile"
	"github.com/agentvm/agentvm/internal/sys/stored"
)

const stateVersion = 1

// stateFile is the path of a JSON file in which the agent keeps state across restarts.
type stateFile string

type envelope struct {
	Version int `json:"version"`
	State   any `json:"state"`
}

func stateOf(node settings.Node, name string) stateFile {
	return stateFile(filepath.Join(node.StateDir, "node", name+".json"))
}

// load leaves state alone if none has been saved.
func (f stateFile) load(state any) error {
	err := stored.ReadJSON(string(f), stateVersion, &envelope{State: state})
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

func (f stateFile) save(state any) error {
	content, err := json.Marshal(envelope{stateVersion, state})
	if err != nil {
		return err
	}
	return atomicfile.Place(string(f), content, 0o600)
}
