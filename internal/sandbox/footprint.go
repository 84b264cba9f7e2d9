package sandbox

import (
	"errors"
	"os"
	"path/filepath"

	"github.com/agentvm/agentvm/cni-plugin/rules"
	"github.com/agentvm/agentvm/internal/host/cgroup"
	"github.com/agentvm/agentvm/internal/host/network"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/usage"
)

// Footprint names what a sandbox can leave on the host if its owner dies.
type Footprint struct {
	Cgroup string `json:"cgroup"`
	Netns  string `json:"netns,omitempty"`
	Dir    string `json:"dir"`
	Record string `json:"record"`
}

func ownCgroup(name string) string { return "/agentvm-" + name }

// footprintOf is all that follows from a sandbox's name.
func footprintOf(node settings.Node, name string) Footprint {
	return Footprint{Cgroup: ownCgroup(name), Dir: filepath.Join(jailsDir(node), name), Record: filepath.Join(recordsDir(node), name+".json")}
}

// Remove kills the sandbox's processes and removes the rest. It can be repeated, and goes on past a failure.
func (f Footprint) Remove() error {
	group, err := cgroup.Open(f.Cgroup)
	if err == nil {
		err = group.Remove()
	}
	if f.Netns != "" {
		err = errors.Join(err, network.Release(f.Netns, rules.Uninstall))
	}
	// The meter has died too. What it has counted is not lost if this fails: the next one tries again.
	_ = usage.Recover(settings.Node{StateDir: filepath.Dir(filepath.Dir(f.Dir)), RunDir: filepath.Dir(filepath.Dir(f.Record))})
	return errors.Join(err, f.removeFiles())
}

// Files lists the paths that it can have, the directory first.
func (f Footprint) Files() []string {
	return []string{f.Dir, f.Record, f.Record + partSuffix, ControlSocket(f.Record)}
}

func (f Footprint) removeFiles() (err error) {
	for _, path := range f.Files() {
		err = errors.Join(err, os.RemoveAll(path))
	}
	return err
}
