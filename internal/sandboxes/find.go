package sandboxes

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/containerd/containerd/v2/core/containers"
	"github.com/containerd/errdefs"
	"github.com/containerd/log"

	"github.com/agentvm/agentvm/internal/control"
	"github.com/agentvm/agentvm/internal/sandbox"
)

// idKind is a prefix, and the number of random bytes that follow it in hex.
type idKind struct {
	prefix string
	bytes  int
}

var sandboxID, commandID, execID = idKind{"cntr_", 16}, idKind{"cmd_", 12}, idKind{"exec-", 8}

func (k idKind) new() string {
	random := make([]byte, k.bytes)
	rand.Read(random)
	return k.prefix + hex.EncodeToString(random)
}

func (k idKind) matches(id string) bool {
	digits, ok := strings.CutPrefix(id, k.prefix)
	return ok && len(digits) == 2*k.bytes && strings.Trim(digits, "0123456789abcdef") == ""
}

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
		if r.Namespace == s.Namespace && r.Status != "stopped" && r.Status != "lost" {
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

// command has do call the sandbox's shim.
func (s *service) command(ctx context.Context, id string, do func(socket string) error) error {
	vms, err := s.vms(ctx)
	if err != nil {
		return err
	}
	vm, ok := vms[id]
	if !ok {
		return hasExpired(id)
	}
	if err := do(sandbox.ControlSocket(vm.Path)); err != nil {
		return s.explain(ctx, id, err)
	}
	return nil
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

func (s *service) Suspend(ctx context.Context, ref Ref, until time.Time) (Sandbox, error) {
	if !until.IsZero() && !until.After(time.Now()) {
		return Sandbox{}, fmt.Errorf("%w: the time to wake at is not in the future", ErrInvalid)
	}
	b, _, err := s.findLive(ctx, ref)
	if err == nil && (!until.IsZero() || !b.wakeAt.IsZero()) {
		err = s.setLabels(ctx, b.ID, map[string]string{wakeLabel: timeLabel(until)})
	}
	if err == nil {
		err = s.command(ctx, b.ID, func(socket string) error {
			_, err := control.Call(ctx, socket, control.Suspend, until)
			return err
		})
	}
	if err != nil {
		return Sandbox{}, err
	}
	return s.Get(ctx, ref)
}

func (s *service) Detain(ctx context.Context, ref Ref) error {
	b, _, err := s.findLive(ctx, ref)
	if err != nil {
		return err
	}
	return s.command(ctx, b.ID, func(socket string) error {
		_, err := control.Call(ctx, socket, control.Detain, control.Nothing{})
		return err
	})
}

func (s *service) Resume(ctx context.Context, ref Ref) (Sandbox, error) {
	b, _, err := s.findLive(ctx, ref)
	if err == nil {
		stop := s.keepActive(ctx, b)
		err = s.command(ctx, b.ID, func(socket string) error {
			_, err := control.Call(ctx, socket, control.Resume, control.Nothing{})
			return err
		})
		stop()
	}
	if err != nil {
		return Sandbox{}, err
	}
	return s.Get(ctx, ref)
}
