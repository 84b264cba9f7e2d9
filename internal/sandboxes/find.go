package sandboxes

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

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
	if err == nil && (b.phase != ready || b.isOverdue()) {
		return nil, c, hasExpired(b.ID)
	}
	return b, c, err
}

// loadAll returns an owner's sandboxes in every phase, oldest first. Those of a later release are left alone.
func (s *service) loadAll(ctx context.Context, owner string) (all []*box, err error) {
	filter := fmt.Sprintf("labels.%q==%q", versionLabel, labelVersion)
	found, err := s.client.ContainerService().List(ctx, filter)
	for _, c := range found {
		if owner != AnyOwner && c.Labels[ownerLabel] != owner || !sandboxID.matches(c.ID) {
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

// keepActive notes activity now, when it is stopped, and often enough between that the sandbox does not expire.
func (s *service) keepActive(ctx context.Context, b *box) (stop func()) {
	every := time.Minute
	if b.ExpiresAfter > 0 {
		every = min(every, b.ExpiresAfter/4)
	}
	if time.Since(b.LastActive) > min(every, time.Second) {
		s.touch(ctx, b.ID)
	}
	stopped := make(chan struct{})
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

// vms returns the runtime's records of the VMs that have not ended, by ID. Reading them wakes none.
func (s *service) vms(ctx context.Context) (map[string]sandbox.Record, error) {
	records, err := sandbox.List(s.node)
	if err != nil && len(records) == 0 {
		return nil, err
	} else if err != nil {
		log.G(ctx).WithError(err).Warn("a VM is left out")
	}
	live := map[string]sandbox.Record{}
	for _, r := range records {
		if r.Namespace == s.Namespace && r.Alive() {
			live[r.ID] = r
		}
	}
	return live, nil
}

func (b *box) withStatus(vms map[string]sandbox.Record) Sandbox {
	shown := b.Sandbox
	switch vm, ok := vms[b.ID]; {
	case !ok || b.phase != ready || b.isOverdue():
		shown.Status = Expired
	case vm.Status == "suspended":
		shown.Status = Suspended
	default:
		shown.Status = Running
	}
	return shown
}

func (s *service) Get(ctx context.Context, ref Ref) (Sandbox, error) {
	b, _, err := s.find(ctx, ref)
	if err != nil {
		return Sandbox{}, err
	}
	vms, err := s.vms(ctx)
	return b.withStatus(vms), err
}

func (s *service) List(ctx context.Context, owner string) (shown []Sandbox, err error) {
	all, err := s.loadAll(ctx, owner)
	if err != nil {
		return nil, err
	}
	vms, err := s.vms(ctx)
	for _, b := range all {
		if !b.isHidden() {
			shown = append(shown, b.withStatus(vms))
		}
	}
	return shown, err
}

// explain replaces a failure by its cause, if that is the caller's giving up or the sandbox's end.
func (s *service) explain(ctx context.Context, id string, err error) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	b, _, loadErr := s.load(ctx, id)
	if loadErr == nil && b.phase == deleting || errors.Is(loadErr, ErrNotFound) {
		return noSandbox(id)
	}
	if vms, vmsErr := s.vms(ctx); loadErr == nil && vmsErr == nil && b.phase != creating && b.withStatus(vms).Status == Expired {
		return hasExpired(id)
	}
	return err
}
