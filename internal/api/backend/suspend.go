package backend

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"strings"
	"sync"
	"time"

	"github.com/containerd/containerd/v2/core/containers"

	"github.com/agentvm/agentvm/internal/sandbox"
	"github.com/agentvm/agentvm/internal/sandbox/control"
	"github.com/agentvm/agentvm/internal/sandbox/snapshot"
	"github.com/agentvm/agentvm/internal/sys/rpc"
)

// A suspend would freeze a request, and its timeout, while its caller waits. So each such request holds a shared lock on the
// sandbox's persistent directory, and the shim refuses to suspend unless it can have that lock to itself.

// How long, on hardware, a suspend waits for requests that are about to end.
const (
	suspendPatience = 250 * time.Millisecond
	detainPatience  = time.Second
)

var errInUse = fmt.Errorf("%w: %w", ErrBusy, snapshot.ErrInUse)

// use takes the shared lock. done can be repeated.
func (s *service) use(id string) (done func(), err error) {
	done, err = s.persistent(id).Use()
	if errors.Is(err, fs.ErrNotExist) {
		return nil, noSandbox(id)
	} else if err != nil {
		return nil, err
	}
	return sync.OnceFunc(done), nil
}

func (s *service) Use(ctx context.Context, ref Ref) (done func(), err error) {
	err = s.withVM(ctx, ref, func(b *box, _ containers.Container) error {
		s.touchIfStale(ctx, b)
		done, err = s.use(b.ID)
		return err
	})
	return done, err
}

// awaitUnused fails with ErrBusy.
func (s *service) awaitUnused(id string, patience time.Duration) error {
	done, err := s.persistent(id).ExcludeUse(s.node.Deadline(patience))
	if errors.Is(err, snapshot.ErrInUse) {
		return errInUse
	} else if err == nil {
		done()
	}
	return err
}

func (s *service) Suspend(ctx context.Context, ref Ref, until time.Time) (Sandbox, error) {
	if !until.IsZero() && !until.After(time.Now()) {
		return Sandbox{}, fmt.Errorf("%w: the time to wake at is not in the future", ErrInvalid)
	}
	b, _, err := s.findLive(ctx, ref)
	if err == nil {
		err = s.awaitUnused(b.ID, suspendPatience) // The shim of an earlier release does not look.
	}
	if err == nil && (!until.IsZero() || !b.wakeAt.IsZero()) {
		err = s.setLabels(ctx, b.ID, map[string]string{wakeLabel: timeLabel(until), alarmLabel: timeLabel(until)})
	}
	if err == nil {
		err = s.callShim(ctx, b.ID, func(socket string) error {
			_, err := control.Call(ctx, socket, control.Suspend, until)
			if err != nil && strings.Contains(err.Error(), snapshot.ErrInUse.Error()) {
				return errInUse
			}
			return err
		})
	}
	if err != nil && !errors.Is(err, ErrStopped) { // Without a VM there is nothing to suspend.
		return Sandbox{}, err
	}
	return s.Get(ctx, ref)
}

func (s *service) Detain(ctx context.Context, ref Ref) error {
	ctx, cancel := s.bounded(ctx, 0)
	defer cancel()
	b, _, err := s.findLive(ctx, ref)
	if err != nil {
		return err
	}
	// Requests that the hold has cut short get the time to kill their commands, which would otherwise wake the sandbox again.
	_ = s.awaitUnused(b.ID, detainPatience)
	err = s.callShim(ctx, b.ID, func(socket string) error {
		_, err := control.Call(ctx, socket, control.Detain, rpc.Nothing{})
		return err
	})
	if errors.Is(err, ErrStopped) {
		return nil
	}
	return err
}

func (s *service) Resume(ctx context.Context, ref Ref) (Sandbox, error) {
	err := s.withVM(ctx, ref, func(b *box, _ containers.Container) error {
		defer s.keepActive(ctx, b)()
		err := s.callShim(ctx, b.ID, func(socket string) error {
			_, err := control.Call(ctx, socket, control.Resume, rpc.Nothing{})
			return err
		})
		if err != nil || b.Alarm.IsZero() { // The alarm stays until a wake has worked, so that a failed one is tried again.
			return err
		}
		return s.setLabels(ctx, b.ID, map[string]string{alarmLabel: ""})
	})
	if err != nil {
		return Sandbox{}, err
	}
	return s.Get(ctx, ref)
}

// callShim has do call the sandbox's shim.
func (s *service) callShim(ctx context.Context, id string, do func(socket string) error) error {
	vm, alive := s.vmOf(id)
	if !alive {
		return s.explain(ctx, id, fmt.Errorf("the runtime has no record of the VM of %s", id))
	}
	err := do(sandbox.ControlSocket(vm.Path))
	if err == nil || errors.Is(err, ErrBusy) || errors.Is(err, ErrSandbox) {
		return err
	}
	return s.explainRefusal(ctx, id, err)
}
