package sandboxes

import (
	"context"
	"errors"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/containerd/containerd/api/services/tasks/v1"
	tasktypes "github.com/containerd/containerd/api/types/task"
	"github.com/containerd/errdefs"
	"github.com/containerd/log"

	"github.com/agentvm/agentvm/internal/snapshot"
	"github.com/agentvm/agentvm/internal/stored"
)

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
