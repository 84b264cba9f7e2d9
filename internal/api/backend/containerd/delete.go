package containerd

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/containerd/containerd/api/services/tasks/v1"
	"github.com/containerd/containerd/v2/defaults"
	"github.com/containerd/errdefs"
	"github.com/containerd/errdefs/pkg/errgrpc"

	"github.com/agentvm/agentvm/internal/api/backend"
	"github.com/agentvm/agentvm/internal/sandbox/inventory"
)

func (s *service) Delete(ctx context.Context, ref backend.Ref) error {
	b, _, err := s.find(ctx, ref)
	if err != nil {
		return err
	}
	unlock, err := s.lock(ctx, ref.ID)
	if err != nil {
		return err
	}
	defer unlock()
	if err := s.setLabels(ctx, ref.ID, map[string]string{phaseLabel: deleting}); errdefs.IsNotFound(err) {
		return noSandbox(ref.ID)
	} else if err != nil {
		return err
	}
	s.logRemoval(b, "a delete was requested")
	return s.remove(ctx, ref.ID)
}

// logRemoval must be called before any of a sandbox's data is removed.
func (s *service) logRemoval(b *box, reason string) {
	s.Log.Info("removing a sandbox and its data", "sandbox", b.ID, "token", b.Owner, "reason", reason)
}

// remove deletes the container last, because cleanup finds everything else through it. The caller holds the sandbox's lock.
func (s *service) remove(ctx context.Context, id string) error {
	ctx, cancel := s.uninterruptible(ctx, callDeadline)
	defer cancel()
	if err := s.removeData(ctx, id); err != nil {
		return err
	}
	return ignoreNotFound(s.client.ContainerService().Delete(ctx, id))
}

// removeData removes everything but the container and its labels. It is idempotent.
func (s *service) removeData(ctx context.Context, id string) error {
	c, err := s.client.ContainerService().Get(ctx, id)
	if err != nil {
		return ignoreNotFound(err)
	}
	_, hadVM := s.vmOf(id)
	if err := s.endTask(ctx, id); err != nil {
		return fmt.Errorf("end the VM of %s: %w", id, err)
	}
	if !hadVM {
		s.removeAbandonedJail(id)
	}
	// If a client disconnects during a create, containerd kills the new shim, whose socket may then be left behind.
	socket := fmt.Sprintf("%s/s/%x", defaults.DefaultStateDir, sha256.Sum256([]byte(filepath.Join(s.Address, s.Namespace, id))))
	return errors.Join(os.RemoveAll(socket), s.removeFiles(ctx, id), ignoreNotFound(s.client.SnapshotService(c.Snapshotter).Remove(ctx, c.SnapshotKey)))
}

// removeAbandonedJail removes the jail that a power loss has left, which may contain the guest's memory. If `agentvm gc` found
// the jail later, it would run the hook that takes the sandbox's network down.
func (s *service) removeAbandonedJail(id string) {
	if err := inventory.Abandoned(s.node, func(f inventory.Footprint) error {
		if !strings.HasPrefix(filepath.Base(f.Dir), fmt.Sprintf("%.12s-", id)) {
			return nil
		}
		f.KillVMM()
		return f.Remove()
	}); err != nil {
		s.Log.Warn("a sandbox's jail may be left for `agentvm gc`", "sandbox", id, "error", err)
	}
}

func (s *service) removeFiles(ctx context.Context, id string) error {
	err := errors.Join(s.wiring(id).DownIfUp(ctx), s.removeForkTemplate(id))
	for _, path := range []string{s.policyFile(id), s.dirOf(id), s.persistent(id).Dir + newSuffix, s.persistent(id).Dir} {
		err = errors.Join(err, os.RemoveAll(path))
	}
	return err
}

func ignoreNotFound(err error) error {
	if errdefs.IsNotFound(err) || errdefs.IsNotFound(errgrpc.ToNative(err)) {
		return nil
	}
	return err
}

func (s *service) endTask(ctx context.Context, id string) error {
	client := s.client.TaskService()
	if _, err := client.Kill(ctx, &tasks.KillRequest{ContainerID: id, Signal: uint32(syscall.SIGKILL), All: true}); err == nil {
		_, _ = client.Wait(ctx, &tasks.WaitRequest{ContainerID: id}) // If the task has not exited, the delete fails.
	}
	_, err := client.Delete(ctx, &tasks.DeleteTaskRequest{ContainerID: id})
	if ignoreNotFound(err) != nil {
		// If the shim has just died, containerd waits for the clean-up, forgets the task, and still reports a failure.
		_, err = client.Delete(ctx, &tasks.DeleteTaskRequest{ContainerID: id})
	}
	return ignoreNotFound(err)
}
