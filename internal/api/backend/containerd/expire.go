package containerd

import (
	"context"
	"errors"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/containerd/errdefs"

	"github.com/agentvm/agentvm/internal/api/backend"
	"github.com/agentvm/agentvm/internal/sandbox/snapshot"
	"github.com/agentvm/agentvm/internal/sys/stored"
)

func (s *service) Expire(ctx context.Context) error {
	if err := os.MkdirAll(s.runDir(), 0o700); err != nil {
		return err
	}
	all, records, err := s.loadAll(ctx, backend.AnyOwner)
	if err != nil {
		return err
	}
	var collecting sync.WaitGroup
	for _, b := range all {
		status := s.withStatus(b, records).Status
		if status != backend.Expired && (records[b.ID].Status == "stopped" || !s.persistent(b.ID).Exists()) {
			err = errors.Join(err, s.sweep(ctx, b.ID, s.reapTask))
		}
		switch {
		case status == backend.Running:
			// The guest can make this slow, so it runs in the background, where it delays no other sandbox.
			collecting.Go(func() { s.collectExecs(ctx, b.ID) })
		case status == backend.Expired && (b.phase != expired || time.Since(b.ended) > s.KeepExpired):
			err = errors.Join(err, s.sweep(ctx, b.ID, s.expire))
		}
	}
	grace, collected := context.WithTimeout(ctx, s.node.Deadline(stopGrace))
	go func() {
		collecting.Wait()
		collected()
	}()
	<-grace.Done()
	return errors.Join(err, s.collectStrays(ctx, all))
}

// sweep runs do on a sandbox, unless the sandbox is locked or gone. It reads the labels again once it holds the lock.
func (s *service) sweep(ctx context.Context, id string, do func(context.Context, *box) error) error {
	ctx, cancel := context.WithTimeout(ctx, s.node.Deadline(callDeadline))
	defer cancel()
	return s.tryLocked(id, func() error {
		b, _, err := s.load(ctx, id)
		if errors.Is(err, backend.ErrNotFound) {
			return nil
		} else if err != nil {
			return err
		}
		return do(ctx, b)
	})
}

// reapTask upgrades a sandbox of an earlier release, and deletes a dead VM's task so that its shim exits. It removes no data.
func (s *service) reapTask(ctx context.Context, b *box) error {
	if b.hasExpired() {
		return nil
	}
	if err := s.upgrade(b); err != nil || s.records(b.ID)[b.ID].Status != "stopped" {
		return err
	}
	s.Log.Warn("a sandbox's VM has ended, and its next request starts another", "sandbox", b.ID, "token", b.Owner)
	return s.endTask(ctx, b.ID)
}

// expire takes a sandbox that is overdue, half created or half deleted to its next phase.
func (s *service) expire(ctx context.Context, b *box) error {
	switch reason := b.expiryReason(); {
	case b.isHidden():
		s.logRemoval(b, "a process was killed while "+b.phase+" it")
		return s.remove(ctx, b.ID)
	case b.phase == expired && time.Since(b.ended) > s.KeepExpired:
		s.Log.Info("forgetting an expired sandbox", "sandbox", b.ID, "token", b.Owner)
		return s.remove(ctx, b.ID)
	case b.phase == expired, b.phase == ready && reason == "":
		return nil
	case b.phase == ready:
		s.logRemoval(b, reason)
		if err := s.setLabels(ctx, b.ID, map[string]string{phaseLabel: expiring, endedLabel: timeLabel(time.Now())}); err != nil {
			return err
		}
	}
	if err := s.removeData(ctx, b.ID); err != nil {
		return err
	}
	return s.setLabels(ctx, b.ID, map[string]string{phaseLabel: expired})
}

// collectStrays removes unused lock files, the templates of finished forks, and the files of containers that another client has
// deleted. Such a template can appear late, because a shim finishes a save even if its caller has been killed.
func (s *service) collectStrays(ctx context.Context, known []*box) error {
	templates, err := stored.List(snapshot.TemplatesOf(s.node).Dir)
	for _, ref := range templates {
		if ref.Namespace == "" && sandboxID.matches(ref.Name) {
			err = errors.Join(err, s.tryLocked(ref.Name, func() error { return s.removeForkTemplate(ref.Name) }))
		}
	}
	isKnown := map[string]bool{}
	for _, b := range known {
		isKnown[b.ID] = true
	}
	entries, listErr := os.ReadDir(s.runDir())
	persistent, _ := os.ReadDir(snapshot.PersistentRoot(s.node)) // The directory does not exist before the first sandbox.
	for _, entry := range append(entries, persistent...) {
		if name, ok := strings.CutSuffix(entry.Name(), lockSuffix); ok && !entry.IsDir() {
			err = errors.Join(err, s.tryLocked(name, func() error { return nil }))
		} else if name, ok := strings.CutSuffix(strings.TrimSuffix(entry.Name(), newSuffix), "@"+s.Namespace); ok && sandboxID.matches(name) && !isKnown[name] {
			err = errors.Join(err, s.tryLocked(name, func() error {
				if _, err := s.client.ContainerService().Get(ctx, name); !errdefs.IsNotFound(err) {
					return err
				}
				if s.persistent(name).Exists() {
					s.logRemoval(&box{Sandbox: backend.Sandbox{ID: name}}, "another client of containerd has deleted its container")
				}
				return s.removeFiles(ctx, name)
			}))
		}
	}
	return errors.Join(err, listErr)
}
