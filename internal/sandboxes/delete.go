package sandboxes

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"

	"github.com/containerd/containerd/api/services/tasks/v1"
	"github.com/containerd/containerd/v2/defaults"
	"github.com/containerd/errdefs"
	"github.com/containerd/errdefs/pkg/errgrpc"
)

func (s *service) Delete(ctx context.Context, ref Ref) error {
	if _, _, err := s.find(ctx, ref); err != nil {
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
	return s.remove(ctx, ref.ID)
}

// remove takes the container's record last, since that leads to all the rest. The caller holds the sandbox's lock.
func (s *service) remove(ctx context.Context, id string) error {
	ctx, cancel := s.regardless(ctx, callDeadline)
	defer cancel()
	if err := s.discard(ctx, id); err != nil {
		return err
	}
	return unlessAbsent(s.client.ContainerService().Delete(ctx, id))
}

// discard leaves only the labels. It can be repeated.
func (s *service) discard(ctx context.Context, id string) error {
	c, err := s.client.ContainerService().Get(ctx, id)
	if err != nil {
		return unlessAbsent(err)
	}
	if err := s.endTask(ctx, id); err != nil {
		return fmt.Errorf("end the VM of %s: %w", id, err)
	}
	// When its client goes away, containerd kills a shim that is starting, which may have made its socket by then.
	socket := fmt.Sprintf("%s/s/%x", defaults.DefaultStateDir, sha256.Sum256([]byte(filepath.Join(s.Address, s.Namespace, id))))
	return errors.Join(os.RemoveAll(socket), s.removeFiles(ctx, id), unlessAbsent(s.client.SnapshotService(c.Snapshotter).Remove(ctx, c.SnapshotKey)))
}

func (s *service) removeFiles(ctx context.Context, id string) error {
	return errors.Join(s.wiring(id).downIfUp(ctx), s.removeForkTemplate(id), os.RemoveAll(s.policyFile(id)), os.RemoveAll(s.dirOf(id)))
}

func unlessAbsent(err error) error {
	if errdefs.IsNotFound(err) || errdefs.IsNotFound(errgrpc.ToNative(err)) {
		return nil
	}
	return err
}

func (s *service) endTask(ctx context.Context, id string) error {
	client := s.client.TaskService()
	if _, err := client.Kill(ctx, &tasks.KillRequest{ContainerID: id, Signal: uint32(syscall.SIGKILL), All: true}); err == nil {
		_, _ = client.Wait(ctx, &tasks.WaitRequest{ContainerID: id}) // If it has not ended, the delete says so.
	}
	_, err := client.Delete(ctx, &tasks.DeleteTaskRequest{ContainerID: id})
	return unlessAbsent(err)
}
