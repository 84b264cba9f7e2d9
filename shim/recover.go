package shim

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/containerd/containerd/v2/core/mount"
	"github.com/containerd/log"

	"github.com/agentvm/agentvm/internal/host/hooks"
	"github.com/agentvm/agentvm/internal/sandbox"
	"github.com/agentvm/agentvm/internal/sandbox/ocispec"
	"github.com/agentvm/agentvm/internal/sys/stored"
)

const debtsVersion = 1

// debts is a file in the bundle that says what must be undone. It exists from before the first resource is taken
// until after the last is given back. A later release reads it when it cleans up after this one's shim.
type debts struct {
	Version int `json:"version"`
	// Sandbox is absent for a container that has joined a pod.
	Sandbox *sandbox.Footprint `json:"sandbox,omitempty"`
	// Exit is absent until the container has ended.
	Exit *Exit `json:"exit,omitempty"`
	// Deleted is true if nothing is left to undo, and the file only carries the exit.
	Deleted bool `json:"deleted,omitempty"`
}

// Exit is how a container ended.
type Exit struct {
	Status uint32    `json:"status"`
	At     time.Time `json:"at"`
}

func debtsPath(bundle string) string { return filepath.Join(bundle, "agentvm.json") }

func writeDebts(bundle string, footprint *sandbox.Footprint) error {
	return sandbox.WriteJSON(debtsPath(bundle), debts{Version: debtsVersion, Sandbox: footprint})
}

func readDebts(bundle string) (owed debts, err error) {
	err = stored.ReadJSON(debtsPath(bundle), debtsVersion, &owed)
	return owed, err
}

// keepExit lets Recover report the status that clients have been told, if the shim dies before the delete.
func (c *container) keepExit(exit Exit) {
	owed := debts{Version: debtsVersion, Exit: &exit}
	if c.founder {
		owed.Sandbox = &c.sandbox.Footprint
	}
	if err := sandbox.WriteJSON(debtsPath(c.bundle), owed); err != nil {
		log.L.WithError(err).Warn("the exit status would not outlast the shim")
	}
}

func clearDebts(bundle string) error { return os.RemoveAll(debtsPath(bundle)) }

// releaseBundle unmounts the root and runs the poststop hooks, once the container's processes are gone.
func releaseBundle(ctx context.Context, bundle string, runner hooks.Runner) (err error) {
	if !runner.BundleIsGone() { // Otherwise the path may be a newer task's.
		err = mount.UnmountRecursive(rootMount(bundle), 0)
	}
	if hookErr := runner.Poststop(ctx); hookErr != nil {
		log.G(ctx).WithError(hookErr).Warn("the container is removed all the same")
	}
	return err
}

// Recover removes whatever the shim of a bundle left when it died, and returns the container's exit even if that fails. It
// can be repeated.
func Recover(ctx context.Context, id, bundle string) (Exit, error) {
	exit := Exit{statusKilled, time.Now()}
	owed, err := readDebts(bundle)
	if errors.Is(err, fs.ErrNotExist) {
		return exit, nil
	} else if err != nil {
		return exit, err
	}
	if owed.Exit != nil {
		exit = *owed.Exit
	} else {
		log.G(ctx).Errorf("the shim of %s has died, so the container is killed", id)
	}
	if owed.Deleted {
		return exit, nil
	}
	var removal error
	if owed.Sandbox != nil {
		removal = owed.Sandbox.Remove()
	}
	spec, err := ocispec.Load(bundle)
	if err != nil {
		return exit, errors.Join(removal, err)
	}
	if err := errors.Join(removal, releaseBundle(ctx, bundle, hooks.New(id, bundle, spec))); err != nil {
		return exit, err
	}
	return exit, clearDebts(bundle)
}
