package sandboxes

import (
	"context"
	"fmt"
	"time"

	"github.com/agentvm/agentvm/internal/control"
	"github.com/agentvm/agentvm/internal/sandbox"
)

func (s *service) Suspend(ctx context.Context, ref Ref, until time.Time) (Sandbox, error) {
	if !until.IsZero() && !until.After(time.Now()) {
		return Sandbox{}, fmt.Errorf("%w: the time to wake at is not in the future", ErrInvalid)
	}
	b, _, err := s.findLive(ctx, ref)
	if err == nil && (!until.IsZero() || !b.wakeAt.IsZero()) {
		err = s.setLabels(ctx, b.ID, map[string]string{wakeLabel: timeLabel(until)})
	}
	if err == nil {
		err = s.callShim(ctx, b.ID, func(socket string) error {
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
	return s.callShim(ctx, b.ID, func(socket string) error {
		_, err := control.Call(ctx, socket, control.Detain, control.Nothing{})
		return err
	})
}

func (s *service) Resume(ctx context.Context, ref Ref) (Sandbox, error) {
	b, _, err := s.findLive(ctx, ref)
	if err == nil {
		stop := s.keepActive(ctx, b)
		err = s.callShim(ctx, b.ID, func(socket string) error {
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

// callShim has do call the sandbox's shim.
func (s *service) callShim(ctx context.Context, id string, do func(socket string) error) error {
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
