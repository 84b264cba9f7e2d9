package sandboxes

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/containerd/containerd/api/services/tasks/v1"
	tasktypes "github.com/containerd/containerd/api/types/task"
	"github.com/containerd/containerd/v2/defaults"
	"github.com/containerd/errdefs"
	"github.com/containerd/errdefs/pkg/errgrpc"
	"github.com/containerd/log"

	"github.com/agentvm/agentvm/internal/snapshot"
	"github.com/agentvm/agentvm/internal/stored"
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

func (s *service) Expire(ctx context.Context) error {
	if err := os.MkdirAll(s.runDir(), 0o700); err != nil {
		return err
	}
	all, err := s.loadAll(ctx, AnyOwner)
	if err != nil {
		return err
	}
	vms, err := s.vms(ctx)
	if err != nil {
		return err
	}
	var collecting sync.WaitGroup
	for _, b := range all {
		switch status := b.withStatus(vms).Status; {
		case status == Running:
			// A guest decides how long this takes, so it holds up no other sandbox's turn.
			if _, underWay := s.collecting.LoadOrStore(b.ID, true); !underWay {
				collecting.Go(func() {
					defer s.collecting.Delete(b.ID)
					if err := s.collectExecs(ctx, b.ID); err != nil {
						log.G(ctx).WithError(err).Warnf("an exec in %s is left for later", b.ID)
					}
				})
			}
		case status == Expired && (b.phase != expired || time.Since(b.ended) > s.KeepExpired):
			err = errors.Join(err, s.ifFree(b.ID, func() error { return s.advance(ctx, b.ID) }))
		}
	}
	collected := make(chan struct{})
	go func() {
		collecting.Wait()
		close(collected)
	}()
	select {
	case <-collected:
	case <-time.After(s.node.Deadline(stopGrace)):
	}
	return errors.Join(err, s.collectStrays(ctx, all))
}

// advance does what is due for a sandbox. It reads the labels again, now that it has the lock.
func (s *service) advance(ctx context.Context, id string) error {
	ctx, cancel := context.WithTimeout(ctx, s.node.Deadline(callDeadline))
	defer cancel()
	b, _, err := s.load(ctx, id)
	switch {
	case errors.Is(err, ErrNotFound):
		return nil
	case err != nil:
		return err
	case b.isHidden(), b.phase == expired && time.Since(b.ended) > s.KeepExpired:
		return s.remove(ctx, id)
	case b.phase == expired:
		return nil
	case b.phase == ready:
		if !b.isOverdue() {
			// Data is discarded only on containerd's own word that the VM has ended.
			task, err := s.client.TaskService().Get(ctx, &tasks.GetRequest{ContainerID: id})
			if unlessAbsent(err) != nil || err == nil && task.Process.Status != tasktypes.Status_STOPPED {
				return err
			}
		}
		if err := s.setLabels(ctx, id, map[string]string{phaseLabel: expiring, endedLabel: timeLabel(time.Now())}); err != nil {
			return err
		}
	}
	if err := s.discard(ctx, id); err != nil {
		return err
	}
	return s.setLabels(ctx, id, map[string]string{phaseLabel: expired})
}

// collectStrays removes locks and forks' templates that nobody holds, and the files of a container that was deleted by
// another client. A shim finishes a save whose caller has been killed, so such a template can come late.
func (s *service) collectStrays(ctx context.Context, known []*box) error {
	templates, err := stored.List(snapshot.TemplatesOf(s.node).Dir)
	for _, ref := range templates {
		if ref.Namespace == "" && sandboxID.matches(ref.Name) {
			err = errors.Join(err, s.ifFree(ref.Name, func() error { return s.removeForkTemplate(ref.Name) }))
		}
	}
	isKnown := map[string]bool{}
	for _, b := range known {
		isKnown[b.ID] = true
	}
	entries, listErr := os.ReadDir(s.runDir())
	for _, entry := range entries {
		if name, ok := strings.CutSuffix(entry.Name(), lockSuffix); ok && !entry.IsDir() {
			err = errors.Join(err, s.ifFree(name, func() error { return nil }))
		} else if name, ok := strings.CutSuffix(entry.Name(), "@"+s.Namespace); ok && sandboxID.matches(name) && !isKnown[name] {
			err = errors.Join(err, s.ifFree(name, func() error {
				if _, err := s.client.ContainerService().Get(ctx, name); !errdefs.IsNotFound(err) {
					return err
				}
				return s.removeFiles(ctx, name)
			}))
		}
	}
	return errors.Join(err, listErr)
}
