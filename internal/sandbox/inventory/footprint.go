package inventory

import (
	"crypto/sha256"
	"errors"
	"fmt"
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

// NewFootprint names a sandbox's files, and the cgroup to use if its spec names none. key must be unique on the host.
func NewFootprint(node settings.Node, id, key string) Footprint {
	return footprintOf(node, fmt.Sprintf("%.12s-%.6x", id, sha256.Sum256([]byte(key))))
}

func footprintOf(node settings.Node, name string) Footprint {
	return Footprint{Cgroup: "/agentvm-" + name, Dir: filepath.Join(jailsDir(node), name), Record: filepath.Join(recordsDir(node), name+".json")}
}

// Remove kills the sandbox's processes and removes the rest. It can be repeated, and continues after a failure.
func (f Footprint) Remove() error {
	group, err := cgroup.Open(f.Cgroup)
	if err == nil {
		err = group.Remove()
	}
	if f.Netns != "" {
		err = errors.Join(err, network.Release(f.Netns, rules.Uninstall))
	}
	// The meter died with the owner. If this fails, its counts are not lost: the next meter to start recovers them.
	_ = usage.Recover(settings.Node{StateDir: filepath.Dir(filepath.Dir(f.Dir)), RunDir: filepath.Dir(filepath.Dir(f.Record))})
	return errors.Join(err, f.RemoveFiles())
}

// Files lists the paths that the sandbox can have, the directory first.
func (f Footprint) Files() []string {
	return []string{f.Dir, f.Record, f.Record + partSuffix, ControlSocket(f.Record)}
}

// RemoveFiles deletes all of Files.
func (f Footprint) RemoveFiles() (err error) {
	for _, path := range f.Files() {
		err = errors.Join(err, os.RemoveAll(path))
	}
	return err
}
