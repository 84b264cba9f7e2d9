package gc

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"time"

	"github.com/agentvm/agentvm/internal/host/hooks"
	"github.com/agentvm/agentvm/internal/sandbox"
	"github.com/agentvm/agentvm/internal/sys/stored"
)

// hookDeadline is the time limit, on hardware, of a container's poststop hooks.
const hookDeadline = 30 * time.Second

// sandbox removes one whose shim is dead. Its jail is locked, so its container cannot start again meanwhile.
func (c *collector) sandbox(f sandbox.Footprint) error {
	task, unreadable := f.ReadTask()
	if errors.Is(unreadable, stored.ErrVersion) {
		return unreadable
	}
	// As long as there is a bundle, containerd cleans up after the task, or the bundle is a newer task's.
	_, err := os.Lstat(task.Bundle)
	forgotten := unreadable == nil && task.Spec != nil && errors.Is(err, fs.ErrNotExist)
	owner := container{task.Namespace, task.ID}

	var leases []string
	if forgotten {
		leases = c.leasesOf(owner)
	}
	l := Leftover{Sandbox, f.Dir, unshared(f.Files()...)}
	if _, err := os.Lstat(f.Dir); err != nil {
		l.Path = f.Record
	}
	var failures error
	err = c.take(l, func() error {
		if f.KillVMM(); forgotten {
			failures = c.endTask(task)
		}
		return f.Remove()
	})
	return errors.Join(err, failures, c.takeLeases(owner, leases))
}

// endTask does what containerd has the shim do after a task. As there, a hook that fails is not tried again.
func (c *collector) endTask(task sandbox.Task) error {
	ctx, cancel := context.WithTimeout(context.Background(), c.node.Deadline(hookDeadline))
	defer cancel()
	if err := errors.Join(task.Release(), hooks.New(task.ID, task.Bundle, task.Spec).Poststop(ctx)); err != nil {
		return fmt.Errorf("clean up after the container %s: %w", task.ID, err)
	}
	return nil
}
