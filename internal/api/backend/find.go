package backend

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/containerd/containerd/api/services/tasks/v1"
	"github.com/containerd/containerd/v2/core/containers"
	"github.com/containerd/errdefs"
	"github.com/containerd/log"

	"github.com/agentvm/agentvm/internal/sandbox"
)

func noSandbox(id string) error { return fmt.Errorf("sandbox %.80q: %w", id, ErrNotFound) }

func hasExpired(id string) error { return fmt.Errorf("%s: %w", id, ErrExpired) }

// load returns a sandbox in any phase, whoever owns it.
func (s *service) load(ctx context.Context, id string) (*box, containers.Container, error) {
	if !sandboxID.matches(id) {
		return nil, containers.Container{}, noSandbox(id)
	}
	c, err := s.client.ContainerService().Get(ctx, id)
	if errdefs.IsNotFound(err) || err == nil && c.Labels[versionLabel] == "" {
		return nil, c, noSandbox(id)
	} else if err != nil {
		return nil, c, err
	}
	b, err := readLabels(c.ID, c.CreatedAt, c.Labels)
	return b, c, err
}

// find returns a sandbox that its owner can see.
func (s *service) find(ctx context.Context, ref Ref) (*box, containers.Container, error) {
	b, c, err := s.load(ctx, ref.ID)
	if c.ID != "" && c.Labels[ownerLabel] != ref.Owner || err == nil && b.isHidden() {
		return nil, c, noSandbox(ref.ID)
	}
	return b, c, err
}

// findLive refuses one that has expired.
func (s *service) findLive(ctx context.Context, ref Ref) (*box, containers.Container, error) {
	b, c, err := s.find(ctx, ref)
	if err == nil && b.hasExpired() {
		return nil, c, hasExpired(b.ID)
	}
	return b, c, err
}

// loadAll returns an owner's sandboxes in every phase, oldest first. Those of a later release are left alone.
func (s *service) loadAll(ctx context.Context, owner string) (all []*box, err error) {
	filter := fmt.Sprintf("labels.%q==%q", versionLabel, labelVersion)
	if owner != AnyOwner {
		filter += fmt.Sprintf(",labels.%q==%q", ownerLabel, owner)
	}
	found, err := s.client.ContainerService().List(ctx, filter)
	for _, c := range found {
		if !sandboxID.matches(c.ID) {
			continue
		}
		if b, err := readLabels(c.ID, c.CreatedAt, c.Labels); err == nil {
			all = append(all, b)
		} else {
			log.G(ctx).WithError(err).Warn("a sandbox is left out")
		}
	}
	slices.SortFunc(all, func(a, b *box) int { return cmp.Or(a.Created.Compare(b.Created), cmp.Compare(a.ID, b.ID)) })
	return all, err
}

// setLabels changes only these, so it undoes nothing that another process has set.
func (s *service) setLabels(ctx context.Context, id string, labels map[string]string) error {
	var fields []string
	for key := range labels {
		fields = append(fields, "labels."+key)
	}
	_, err := s.client.ContainerService().Update(ctx, containers.Container{ID: id, Labels: labels}, fields...)
	return err
}

func (s *service) touch(ctx context.Context, id string) {
	ctx, cancel := s.regardless(ctx, callDeadline)
	defer cancel()
	if err := s.setLabels(ctx, id, map[string]string{activeLabel: timeLabel(time.Now())}); err != nil && !errdefs.IsNotFound(err) {
		log.G(ctx).WithError(err).Warnf("the activity of %s is not noted", id)
	}
}

// touchEvery is often enough that a sandbox in use does not expire.
func (b *box) touchEvery() time.Duration {
	if b.ExpiresAfter > 0 {
		return min(time.Minute, b.ExpiresAfter/4)
	}
	return time.Minute
}

// touchIfStale spares a quick series of requests most of the writes.
func (s *service) touchIfStale(ctx context.Context, b *box) {
	if time.Since(b.LastActive) > min(b.touchEvery(), time.Second) {
		s.touch(ctx, b.ID)
	}
}

// keepActive notes activity now, when it is stopped, and often enough between that the sandbox does not expire.
func (s *service) keepActive(ctx context.Context, b *box) (stop func()) {
	s.touchIfStale(ctx, b)
	every, stopped := b.touchEvery(), make(chan struct{})
	go func() {
		for {
			select {
			case <-stopped:
				return
			case <-time.After(every):
				s.touch(ctx, b.ID)
			}
		}
	}()
	return func() {
		close(stopped)
		s.touch(ctx, b.ID)
	}
}

// records returns the runtime's records of some sandboxes, by ID. Reading them wakes none.
func (s *service) records(ids ...string) map[string]sandbox.Record {
	found, err := sandbox.Find(s.node, s.Namespace, ids...)
	if err != nil {
		log.L.WithError(err).Warn("a VM is left out")
	}
	return found
}

func idsOf(boxes []*box) (ids []string) {
	for _, b := range boxes {
		ids = append(ids, b.ID)
	}
	return ids
}

// vmOf reports whether the sandbox has a VM, which may be suspended.
func (s *service) vmOf(id string) (vm sandbox.Record, alive bool) {
	vm, found := s.records(id)[id]
	return vm, found && vm.Alive()
}

func (s *service) withStatus(b *box, records map[string]sandbox.Record) Sandbox {
	shown := b.Sandbox
	switch vm, found := records[b.ID]; {
	case b.hasExpired():
		shown.Status = Expired
	case vm.Status == "suspended":
		shown.Status = Suspended
	case found && vm.Alive():
		shown.Status = Running
	case s.persistent(b.ID).HasMemory():
		shown.Status = Suspended
	default:
		shown.Status = Stopped
	}
	return shown
}

func (s *service) Get(ctx context.Context, ref Ref) (Sandbox, error) {
	b, _, err := s.find(ctx, ref)
	if err != nil {
		return Sandbox{}, err
	}
	return s.withStatus(b, s.records(b.ID)), nil
}

func (s *service) List(ctx context.Context, owner string) (shown []Sandbox, err error) {
	all, err := s.loadAll(ctx, owner)
	if err != nil {
		return nil, err
	}
	records := s.records(idsOf(all)...)
	for _, b := range all {
		if !b.isHidden() {
			shown = append(shown, s.withStatus(b, records))
		}
	}
	return shown, nil
}

// explain replaces a failure by its cause, if that is the caller's giving up, or the end of the sandbox or of its VM.
func (s *service) explain(ctx context.Context, id string, err error) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	switch b, _, loadErr := s.load(ctx, id); {
	case loadErr == nil && b.phase == deleting, errors.Is(loadErr, ErrNotFound):
		return noSandbox(id)
	case loadErr != nil, b.phase == creating:
		return err
	case b.hasExpired():
		return hasExpired(id)
	}
	if runs, taskErr := s.taskRuns(ctx, id); taskErr == nil && !runs {
		return fmt.Errorf("%s: %w", id, ErrStopped)
	}
	return err
}

// explainRefusal is explain for a call that the shim has failed. If its VM has just died, it reports that a moment later.
func (s *service) explainRefusal(ctx context.Context, id string, err error) error {
	briefly, cancel := context.WithTimeout(ctx, s.node.Deadline(time.Second))
	defer cancel()
	_, _ = s.client.TaskService().Wait(briefly, &tasks.WaitRequest{ContainerID: id}) // explain asks for the outcome.
	return s.explain(ctx, id, err)
}
