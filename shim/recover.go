package shim

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/containerd/containerd/v2/core/mount"
	"github.com/containerd/log"

	"github.com/agentvm/agentvm/internal/sandbox"
	"github.com/agentvm/agentvm/internal/stored"
	"github.com/agentvm/agentvm/shim/hooks"
	"github.com/agentvm/agentvm/shim/ocispec"
)

const debtsVersion = 1

// debts is a file in the bundle that says what must be undone. It exists from before the first resource is taken
// until after the last is given back. A later release reads it when it cleans up after this one's shim.
type debts struct {
	Version int `json:"version"`
	// Sandbox is absent for a container that has joined a pod.
	Sandbox *sandbox.Footprint `json:"sandbox,omitempty"`
}

func debtsPath(bundle string) string { return filepath.Join(bundle, "agentvm.json") }

func writeDebts(bundle string, footprint *sandbox.Footprint) error {
	return sandbox.WriteJSON(debtsPath(bundle), debts{Version: debtsVersion, Sandbox: footprint})
}

// settleDebts does what is left once the sandbox has been removed, with the outcome removal.
func settleDebts(ctx context.Context, bundle string, runner hooks.Runner, removal error) error {
	err := errors.Join(removal, mount.UnmountRecursive(rootMount(bundle), 0))
	if hookErr := runner.Poststop(ctx); hookErr != nil {
		log.G(ctx).WithError(hookErr).Warn("the container is removed all the same")
	}
	if err != nil {
		return err
	}
	return os.RemoveAll(debtsPath(bundle))
}

// Recover removes whatever the shim of a bundle left when it died. It can be repeated.
func Recover(ctx context.Context, id, bundle string) error {
	var owed debts
	if err := stored.ReadJSON(debtsPath(bundle), debtsVersion, &owed); errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	var removal error
	if owed.Sandbox != nil {
		removal = owed.Sandbox.Remove()
	}
	spec, err := ocispec.Load(bundle)
	if err != nil {
		return errors.Join(removal, err)
	}
	return settleDebts(ctx, bundle, hooks.New(id, bundle, spec), removal)
}
