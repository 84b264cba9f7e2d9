package backend

import (
	"context"
	"errors"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/containerd/errdefs"
	"github.com/containerd/log"

	"github.com/agentvm/agentvm/internal/sandbox/snapshot"
	"github.com/agentvm/agentvm/internal/sys/stored"
)

func (s *service) Expire(ctx context.Context) error {
	if err := os.MkdirAll(s.runDir(), 0o700); err != nil {
		return err
	}
	all, err := s.loadAll(ctx, AnyOwner)
	if err != nil {
		return err
	}
	records := s.records(idsOf(all)...)
	var collecting sync.WaitGroup
	for _, b := range all {
		status := s.withStatus(b, records).Status
		if status != Expired && (records[b.ID].Status == "stopped" || !s.persistent(b.ID).Exists()) {
			err = errors.Join(err, s.ifFree(b.ID, func() error { return s.tidy(ctx, b.ID) }))
		}
		switch {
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

// tidy upgrades a sandbox of an earlier release, and lets the shim of a dead VM go. It removes no data.
func (s *service) tidy(ctx context.Context, id string) error {
	ctx, cancel := context.WithTimeout(ctx, s.node.Deadline(callDeadline))
	defer cancel()
	b, _, err := s.load(ctx, id)
	if errors.Is(err, ErrNotFound) || err == nil && b.hasExpired() {
		return nil
	} else if err != nil {
		return err
	}
	if err := s.upgrade(b); err != nil || s.records(id)[id].Status != "stopped" {
		return err
	}
	s.Log.Warn("a sandbox's VM has ended, and its next request starts another", "sandbox", id, "token", b.Owner)
	return s.endTask(ctx, id)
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
	case b.isHidden():
		s.logRemoval(b, "a process was killed while "+b.phase+" it")
		return s.remove(ctx, id)
	case b.phase == expired && time.Since(b.ended) > s.KeepExpired:
		s.Log.Info("forgetting an expired sandbox", "sandbox", id, "token", b.Owner)
		return s.remove(ctx, id)
	case b.phase == expired:
		return nil
	case b.phase == ready:
		reason := b.whyOverdue()
		if reason == "" {
			return nil
		}
		s.logRemoval(b, reason)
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
	persistent, _ := os.ReadDir(snapshot.PersistentRoot(s.node)) // There is none before the first sandbox.
	for _, entry := range append(entries, persistent...) {
		if name, ok := strings.CutSuffix(entry.Name(), lockSuffix); ok && !entry.IsDir() {
			err = errors.Join(err, s.ifFree(name, func() error { return nil }))
		} else if name, ok := strings.CutSuffix(strings.TrimSuffix(entry.Name(), newSuffix), "@"+s.Namespace); ok && sandboxID.matches(name) && !isKnown[name] {
			err = errors.Join(err, s.ifFree(name, func() error {
				if _, err := s.client.ContainerService().Get(ctx, name); !errdefs.IsNotFound(err) {
					return err
				}
				if s.persistent(name).Exists() {
					s.logRemoval(&box{Sandbox: Sandbox{ID: name}}, "another client of containerd has deleted its container")
				}
				return s.removeFiles(ctx, name)
			}))
		}
	}
	return errors.Join(err, listErr)
}
