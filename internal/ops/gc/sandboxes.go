package gc

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"time"

	"github.com/agentvm/agentvm/internal/host/hooks"
	"github.com/agentvm/agentvm/internal/sandbox/inventory"
	"github.com/agentvm/agentvm/internal/sys/stored"
)

// hookTimeout limits a container's poststop hooks. Node.Deadline stretches it under emulation.
const hookTimeout = 30 * time.Second

// sandbox removes a sandbox whose shim is dead. The caller holds the jail's lock, so the container cannot restart meanwhile.
func (c *collector) sandbox(f inventory.Footprint) error {
	task, unreadable := f.ReadTask()
	if errors.Is(unreadable, stored.ErrVersion) {
		return unreadable
	}
	// If the bundle exists, either containerd will clean up after the task, or the bundle belongs to a newer task.
	_, err := os.Lstat(task.Bundle)
	forgotten := unreadable == nil && task.Spec != nil && errors.Is(err, fs.ErrNotExist)
	owner := container{task.Namespace, task.ID}

	var leases []string
	if forgotten {
		leases = c.leasesOf(owner)
	}
	l := Leftover{Sandbox, f.Dir, unsharedBytes(f.Files()...)}
	if _, err := os.Lstat(f.Dir); err != nil {
		l.Path = f.Record
	}
	var failures error
	err = c.collect(l, func() error {
		f.KillVMM()
		if forgotten {
			failures = c.endTask(task)
		}
		return f.Remove()
	})
	return errors.Join(err, failures, c.collectLeases(owner, leases))
}

// endTask runs the clean-up that containerd would have asked the shim for. As in the shim, a failed hook is not retried.
func (c *collector) endTask(task inventory.Task) error {
	ctx, cancel := context.WithTimeout(context.Background(), c.node.Deadline(hookTimeout))
	defer cancel()
	if err := errors.Join(task.Release(), hooks.New(task.ID, task.Bundle, task.Spec).Poststop(ctx)); err != nil {
		return fmt.Errorf("clean up after the container %s: %w", task.ID, err)
	}
	return nil
}
