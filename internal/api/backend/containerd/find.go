package containerd

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/containerd/containerd/api/services/tasks/v1"
	"github.com/containerd/containerd/v2/core/containers"
	"github.com/containerd/errdefs"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/agentvm/agentvm/internal/api/backend"
	"github.com/agentvm/agentvm/internal/sandbox/inventory"
)

func noSandbox(id string) error { return fmt.Errorf("sandbox %.80q: %w", id, backend.ErrNotFound) }

func expiredError(id string) error { return fmt.Errorf("%s: %w", id, backend.ErrExpired) }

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

// find returns a sandbox only to its owner, and only if it is neither half created nor half deleted.
func (s *service) find(ctx context.Context, ref backend.Ref) (*box, containers.Container, error) {
	b, c, err := s.load(ctx, ref.ID)
	if c.ID != "" && c.Labels[ownerLabel] != ref.Owner || err == nil && b.isHidden() {
		return nil, c, noSandbox(ref.ID)
	}
	return b, c, err
}

// findLive is find for a sandbox that is about to be used. It refuses an expired sandbox, and fills in env and snapshotter.
func (s *service) findLive(ctx context.Context, ref backend.Ref) (*box, error) {
	b, c, err := s.find(ctx, ref)
	if err != nil {
		return nil, err
	}
	if b.hasExpired() {
		return nil, expiredError(b.ID)
	}
	var spec struct{ Process specs.Process }
	if err := json.Unmarshal(c.Spec.GetValue(), &spec); err != nil {
		return nil, fmt.Errorf("read the spec of %s: %w", c.ID, err)
	}
	b.env, b.snapshotter = spec.Process.Env, c.Snapshotter
	return b, nil
}

// loadAll returns an owner's sandboxes in every phase, oldest first, and their records. It skips labels of another version.
func (s *service) loadAll(ctx context.Context, owner string) (all []*box, records map[string]inventory.Record, err error) {
	filter := fmt.Sprintf("labels.%q==%q", versionLabel, labelVersion)
	if owner != backend.AnyOwner {
		filter += fmt.Sprintf(",labels.%q==%q", ownerLabel, owner)
	}
	found, err := s.client.ContainerService().List(ctx, filter)
	var ids []string
	for _, c := range found {
		if !sandboxID.matches(c.ID) {
			continue
		}
		if b, err := readLabels(c.ID, c.CreatedAt, c.Labels); err == nil {
			all, ids = append(all, b), append(ids, b.ID)
		} else {
			s.Log.Warn("a sandbox is left out", "error", err)
		}
	}
	slices.SortFunc(all, func(a, b *box) int { return cmp.Or(a.Created.Compare(b.Created), cmp.Compare(a.ID, b.ID)) })
	return all, s.records(ids...), err
}

// setLabels updates only the given labels, so it does not overwrite what another process has set.
func (s *service) setLabels(ctx context.Context, id string, labels map[string]string) error {
	var fields []string
	for key := range labels {
		fields = append(fields, "labels."+key)
	}
	_, err := s.client.ContainerService().Update(ctx, containers.Container{ID: id, Labels: labels}, fields...)
	return err
}

func (s *service) touch(ctx context.Context, id string) {
	ctx, cancel := s.uninterruptible(ctx, callDeadline)
	defer cancel()
	if err := s.setLabels(ctx, id, map[string]string{activeLabel: timeLabel(time.Now())}); err != nil && !errdefs.IsNotFound(err) {
		s.Log.Warn("a sandbox's activity is not recorded", "sandbox", id, "error", err)
	}
}

// touchEvery returns how often to record activity, so that a sandbox in use does not expire.
func (b *box) touchEvery() time.Duration {
	return min(time.Minute, cmp.Or(b.ExpiresAfter/4, time.Minute))
}

// touchIfStale skips the write if activity was just recorded, which speeds up a burst of requests.
func (s *service) touchIfStale(ctx context.Context, b *box) {
	if time.Since(b.LastActive) > min(b.touchEvery(), time.Second) {
		s.touch(ctx, b.ID)
	}
}

// keepActive records activity now, periodically, and once more when stop is called.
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

// records returns the runtime's records of some sandboxes, by ID. Reading a record does not wake a sandbox.
func (s *service) records(ids ...string) map[string]inventory.Record {
	found, err := inventory.Find(s.node, s.Namespace, ids...)
	if err != nil {
		s.Log.Warn("a VM is left out", "error", err)
	}
	return found
}

// vmOf returns the record of a sandbox's VM. A suspended VM counts as alive.
func (s *service) vmOf(id string) (vm inventory.Record, alive bool) {
	vm, found := s.records(id)[id]
	return vm, found && vm.Alive()
}

func (s *service) withStatus(b *box, records map[string]inventory.Record) backend.Sandbox {
	shown := b.Sandbox
	switch vm, found := records[b.ID]; {
	case b.hasExpired():
		shown.Status = backend.Expired
	case vm.Status == "suspended":
		shown.Status = backend.Suspended
	case found && vm.Alive():
		shown.Status = backend.Running
	case s.persistent(b.ID).HasMemory():
		shown.Status = backend.Suspended
	default:
		shown.Status = backend.Stopped
	}
	return shown
}

func (s *service) Get(ctx context.Context, ref backend.Ref) (backend.Sandbox, error) {
	b, _, err := s.find(ctx, ref)
	if err != nil {
		return backend.Sandbox{}, err
	}
	return s.withStatus(b, s.records(b.ID)), nil
}

func (s *service) List(ctx context.Context, owner string) (shown []backend.Sandbox, err error) {
	all, records, err := s.loadAll(ctx, owner)
	for _, b := range all {
		if !b.isHidden() {
			shown = append(shown, s.withStatus(b, records))
		}
	}
	return shown, err
}

// explain replaces an error with its cause, if the caller has given up, the sandbox is deleted or expired, or its VM has died.
func (s *service) explain(ctx context.Context, id string, err error) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	switch b, _, loadErr := s.load(ctx, id); {
	case loadErr == nil && b.phase == deleting, errors.Is(loadErr, backend.ErrNotFound):
		return noSandbox(id)
	case loadErr != nil, b.phase == creating:
		return err
	case b.hasExpired():
		return expiredError(id)
	}
	if runs, taskErr := s.taskRuns(ctx, id); taskErr == nil && !runs {
		return fmt.Errorf("%s: %w", id, backend.ErrStopped)
	}
	return err
}

// explainRefusal is explain for an error from the shim. It first waits briefly, because the shim reports a VM's death a moment
// later.
func (s *service) explainRefusal(ctx context.Context, id string, err error) error {
	waitCtx, cancel := context.WithTimeout(ctx, s.node.Deadline(time.Second))
	defer cancel()
	_, _ = s.client.TaskService().Wait(waitCtx, &tasks.WaitRequest{ContainerID: id}) // explain checks the task's status.
	return s.explain(ctx, id, err)
}
