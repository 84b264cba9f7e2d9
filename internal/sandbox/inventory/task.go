package inventory

import (
	"cmp"
	"errors"
	"os"
	"path/filepath"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/agentvm/agentvm/cni-plugin/rules"
	"github.com/agentvm/agentvm/internal/host/cgroup"
	"github.com/agentvm/agentvm/internal/host/network"
	"github.com/agentvm/agentvm/internal/host/users"
	"github.com/agentvm/agentvm/internal/sys/stored"
)

const (
	taskVersion = 1
	// exitTimeout is how long killed processes get to leave their cgroup.
	exitTimeout = 3 * time.Second
)

// Task describes the container that a sandbox was made for. It is stored in the jail, so that gc can clean up after the
// container when its bundle is gone, as it is after a reboot.
type Task struct {
	Version   int    `json:"version"`
	ID        string `json:"id"`
	Namespace string `json:"namespace"`
	Bundle    string `json:"bundle"`
	// Spec is as much of the container's spec as its poststop hooks may need.
	Spec    *specs.Spec `json:"spec"`
	Cgroup  string      `json:"cgroup"`
	Netns   string      `json:"netns,omitempty"`
	ShimPID int         `json:"shim_pid"`
	// Users is as in a Record.
	Users users.Set `json:"uid_offset,omitempty"`
}

func (f Footprint) taskFile() string { return filepath.Join(f.Dir, "task.json") }

// WriteTask stores a task, with this process as the owner. Call it before any hook runs.
func (f Footprint) WriteTask(t Task) error {
	t.Version, t.Cgroup, t.Netns, t.ShimPID = taskVersion, f.Cgroup, f.Netns, os.Getpid()
	return WriteJSON(f.taskFile(), t)
}

// ReadTask returns what WriteTask has stored.
func (f Footprint) ReadTask() (t Task, err error) {
	err = stored.ReadJSON(f.taskFile(), taskVersion, &t)
	return t, err
}

// Release kills the processes of a task whose owner is dead, and removes its tap from a network namespace that outlives the task.
// The cgroup may belong to another container by now, so it is removed only if it is empty.
func (t Task) Release() error {
	group, err := cgroup.Open(t.Cgroup)
	if err != nil {
		return err
	}
	for _, pid := range group.PIDs() {
		killIf(pid, cmp.Or(t.Users, users.Set(t.ShimPID)).Contains)
	}
	for end := time.Now().Add(exitTimeout); group.InUse() && time.Now().Before(end); {
		time.Sleep(10 * time.Millisecond)
	}
	if !group.InUse() {
		err = group.Remove()
	}
	if t.Netns != "" {
		err = errors.Join(err, network.Release(t.Netns, rules.Uninstall))
	}
	return err
}
