package sandbox

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/containerd/log"

	"github.com/agentvm/agentvm/internal/host/hooks"
	"github.com/agentvm/agentvm/internal/sandbox/inventory"
	"github.com/agentvm/agentvm/internal/sandbox/ocispec"
	"github.com/agentvm/agentvm/internal/sys/problem"
	"github.com/agentvm/agentvm/internal/sys/stored"
	"github.com/agentvm/agentvm/rootfs"
)

const cleanupVersion = 1

// cleanup is a file in the bundle that says what must be undone if the container's owner dies. It exists from before the first
// resource is taken until after the last is released. A later release may be the one that reads it.
type cleanup struct {
	Version int `json:"version"`
	// Sandbox is absent for a container that has joined a pod.
	Sandbox *inventory.Footprint `json:"sandbox,omitempty"`
	// Exit is absent until the container has ended.
	Exit *Exit `json:"exit,omitempty"`
	// Deleted is true if nothing is left to undo, and the file only carries the exit.
	Deleted bool `json:"deleted,omitempty"`
}

func cleanupPath(bundle string) string { return filepath.Join(bundle, "agentvm.json") }

func (f cleanup) write(bundle string) error {
	f.Version = cleanupVersion
	return inventory.WriteJSON(cleanupPath(bundle), f)
}

func readCleanupFile(bundle string) (f cleanup, err error) {
	err = stored.ReadJSON(cleanupPath(bundle), cleanupVersion, &f)
	return f, err
}

func removeCleanupFile(bundle string) error { return os.RemoveAll(cleanupPath(bundle)) }

func (c *Container) footprint() *inventory.Footprint {
	if c.isPrimary() {
		return &c.sandbox.plan.Footprint
	}
	return nil
}

func (c *Container) writeCleanupFile() error {
	if err := (cleanup{Sandbox: c.footprint()}).write(c.Bundle()); err != nil {
		return problem.ExplainFullDisk(c.Bundle(), err)
	}
	return nil
}

// storeExit lets Recover report the exit that the client has been told of.
func (c *Container) storeExit(f cleanup) {
	if c.BundleIsGone() {
		return
	}
	if err := f.write(c.Bundle()); err != nil {
		log.L.WithError(err).Warn("the exit status would not outlast the shim")
	}
}

// LeaveExitInBundle is for a deleted container whose client never heard the answer, and will call Recover for the exit.
func (c *Container) LeaveExitInBundle() {
	c.storeExit(cleanup{Exit: new(c.init.State().Exit), Deleted: true})
}

// BundleIsGone reports whether the client has removed the bundle. A newer container's bundle may have the same path.
func (c *Container) BundleIsGone() bool { return c.hooks.BundleIsGone() }

// releaseBundle unmounts the root and runs the poststop hooks, once the container's processes are gone.
func releaseBundle(ctx context.Context, bundle string, runner hooks.Runner) (err error) {
	if !runner.BundleIsGone() {
		err = rootfs.UnmountIn(bundle, 0)
	}
	if hookErr := runner.Poststop(ctx); hookErr != nil {
		log.G(ctx).WithError(hookErr).Warn("the container is removed all the same")
	}
	return err
}

// Recover removes whatever the owner of a bundle left when it died, and returns the container's exit even if that fails. It can
// be repeated.
func Recover(ctx context.Context, id, bundle string) (Exit, error) {
	exit := Exit{statusKilled, time.Now()}
	left, err := readCleanupFile(bundle)
	if errors.Is(err, fs.ErrNotExist) {
		return exit, nil
	} else if err != nil {
		return exit, err
	}
	if left.Exit != nil {
		exit = *left.Exit
	} else {
		log.G(ctx).Errorf("the shim of %s has died, so the container is killed", id)
	}
	if left.Deleted {
		return exit, nil
	}
	var removal error
	if left.Sandbox != nil {
		removal = left.Sandbox.Remove()
	}
	spec, err := ocispec.Load(bundle)
	if err != nil {
		return exit, errors.Join(removal, err)
	}
	if err := errors.Join(removal, releaseBundle(ctx, bundle, hooks.New(id, bundle, spec))); err != nil {
		return exit, err
	}
	return exit, removeCleanupFile(bundle)
}
