// Package inventory keeps the files that say which sandboxes a node has, and what each would leave behind if its owner died.
// The owner is the process that runs the sandbox: a shim, or a program that uses package agentvm.
package inventory

import (
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/agentvm/agentvm/internal/audit"
	"github.com/agentvm/agentvm/internal/host/users"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/stored"
)

const (
	recordVersion = 1
	partSuffix    = ".part"
	// Lost is the status of a sandbox whose owner has died.
	Lost = "lost"
)

// Record is what `agentvm ls` shows of a sandbox. It lasts no longer than the sandbox.
type Record struct {
	Version   int    `json:"version"`
	ID        string `json:"id"`
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
	// PodNamespace is the Kubernetes namespace of a pod, whose ID is its pause container's.
	PodNamespace string `json:"pod_namespace,omitempty"`
	// Status is created, running, paused, suspended or stopped, or lost if the shim has died.
	Status   string `json:"status"`
	Policy   string `json:"policy"`
	VMM      string `json:"vmm"`
	Emulated bool   `json:"emulated"`
	VCPUs    int    `json:"vcpus"`
	Memory   int64  `json:"memory_bytes"`
	// Template names the template that the sandbox is a clone of.
	Template string `json:"template,omitempty"`
	// WakeAt is the time that `agentvm suspend --until` has set.
	WakeAt time.Time `json:"wake_at,omitzero"`
	// Boot is warm, cold, clone or restored.
	Boot    string `json:"boot"`
	VMMPID  int    `json:"vmm_pid"`
	ShimPID int    `json:"shim_pid"`
	// ShimStart tells the owner from a later process with the same PID.
	ShimStart string `json:"shim_start,omitempty"`
	TaskPID   int    `json:"task_pid"`
	// Users is absent in the record of an older release, whose uids came from ShimPID.
	Users   users.Set `json:"uid_offset,omitempty"`
	Created time.Time `json:"created"`
	Phases  []Phase   `json:"phases"`
	// VMMTime is the CPU time of a stopped sandbox's last VMM, with its guest.
	VMMTime time.Duration `json:"vmm_cpu_nanos,omitempty"`
	// Path is the file that the record was read from.
	Path string `json:"-"`
}

// Alive reports whether the sandbox has a VM, which may be suspended.
func (r Record) Alive() bool { return r.Status != "stopped" && r.Status != Lost }

// Identity is how the audit log names the sandbox.
func (r Record) Identity() audit.Identity {
	return audit.Identity{Sandbox: r.ID, Namespace: r.Namespace, Name: r.Name, PodNamespace: r.PodNamespace}
}

// Phase is one step of a start.
type Phase struct {
	Name string        `json:"name"`
	Took time.Duration `json:"nanos"`
}

func recordsDir(node settings.Node) string { return filepath.Join(node.RunDir, "sandboxes") }

// ControlSocket is where a sandbox takes commands, given the path of its record.
func ControlSocket(record string) string { return strings.TrimSuffix(record, ".json") + ".sock" }

// WriteRecord stores a sandbox's record, with this process as the owner.
func (f Footprint) WriteRecord(r Record) error {
	r.Version, r.ShimPID, r.ShimStart = recordVersion, os.Getpid(), ownStart()
	return WriteJSON(f.Record, r)
}

// WriteJSON atomically replaces a file that only its owner can read.
func WriteJSON(path string, value any) error {
	content, err := json.Marshal(value)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	if err := os.WriteFile(path+partSuffix, content, 0o600); err != nil {
		return err
	}
	return os.Rename(path+partSuffix, path)
}

// List returns the node's readable records, oldest first, together with an error for each unreadable record.
func List(node settings.Node) (records []Record, err error) {
	entries, err := os.ReadDir(recordsDir(node))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	for _, entry := range entries {
		if !strings.HasSuffix(entry.Name(), ".json") {
			continue
		}
		r, readErr := readRecord(filepath.Join(recordsDir(node), entry.Name()))
		if readErr == nil {
			records = append(records, r)
		} else if !errors.Is(readErr, fs.ErrNotExist) {
			err = errors.Join(err, readErr)
		}
	}
	slices.SortFunc(records, func(a, b Record) int { return a.Created.Compare(b.Created) })
	return records, err
}

func readRecord(path string) (r Record, err error) {
	if err := stored.ReadJSON(path, recordVersion, &r); err != nil {
		return r, err
	}
	r.Path = path
	if hasEnded(r.ShimPID, r.ShimStart) {
		r.Status = Lost
	}
	return r, nil
}
