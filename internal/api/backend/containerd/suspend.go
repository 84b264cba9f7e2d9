package containerd

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"sync"
	"time"

	"github.com/agentvm/agentvm/internal/api/backend"
	"github.com/agentvm/agentvm/internal/sandbox/control"
	"github.com/agentvm/agentvm/internal/sandbox/snapshot"
	"github.com/agentvm/agentvm/internal/sys/rpc"
)

// A suspend would freeze a request and its timeout while the caller waits. Each such request therefore holds a shared lock on the
// sandbox's persistent directory, and the shim refuses to suspend unless it can take that lock exclusively.

// How long a suspend waits for requests that are about to end, before deadline_factor scales it.
const (
	suspendWait = 250 * time.Millisecond
	detainWait  = time.Second
)

var errInUse = fmt.Errorf("%w: %w", backend.ErrBusy, snapshot.ErrInUse)

// markInUse takes the shared lock. done is idempotent.
func (s *service) markInUse(id string) (done func(), err error) {
	done, err = s.persistent(id).Use()
	if errors.Is(err, fs.ErrNotExist) {
		return nil, noSandbox(id)
	} else if err != nil {
		return nil, err
	}
	return sync.OnceFunc(done), nil
}

func (s *service) Use(ctx context.Context, ref backend.Ref) (done func(), err error) {
	return withVM(ctx, s, ref, func(b *box) (func(), error) {
		s.touchIfStale(ctx, b)
		return s.markInUse(b.ID)
	})
}

// waitUntilUnused fails with ErrBusy if the sandbox is still in use after the timeout.
func (s *service) waitUntilUnused(id string, timeout time.Duration) error {
	done, err := s.persistent(id).ExcludeUse(s.node.Deadline(timeout))
	if errors.Is(err, snapshot.ErrInUse) {
		return errInUse
	} else if err == nil {
		done()
	}
	return err
}

func (s *service) Suspend(ctx context.Context, ref backend.Ref, until time.Time) (backend.Sandbox, error) {
	if !until.IsZero() && !until.After(time.Now()) {
		return backend.Sandbox{}, backend.Invalid("the time to wake at is not in the future")
	}
	b, err := s.findLive(ctx, ref)
	if err == nil {
		err = s.waitUntilUnused(b.ID, suspendWait) // The shim checks too, but a refusal here schedules no wake.
	}
	if err == nil && (!until.IsZero() || !b.wakeAt.IsZero()) {
		err = s.setLabels(ctx, b.ID, map[string]string{wakeLabel: timeLabel(until), alarmLabel: timeLabel(until)})
	}
	if err == nil {
		err = callShim(ctx, s, b.ID, control.Suspend, until)
	}
	if err != nil && !errors.Is(err, backend.ErrStopped) { // Without a VM there is nothing to suspend.
		return backend.Sandbox{}, err
	}
	return s.Get(ctx, ref)
}

func (s *service) Detain(ctx context.Context, ref backend.Ref) error {
	ctx, cancel := s.withCallTimeout(ctx, 0)
	defer cancel()
	b, err := s.findLive(ctx, ref)
	if err != nil {
		return err
	}
	// Give the requests that the hold has cancelled time to kill their commands. A later kill would wake the sandbox again.
	_ = s.waitUntilUnused(b.ID, detainWait)
	if err := callShim(ctx, s, b.ID, control.Detain, rpc.Nothing{}); !errors.Is(err, backend.ErrStopped) {
		return err
	}
	return nil
}

func (s *service) Resume(ctx context.Context, ref backend.Ref) (backend.Sandbox, error) {
	b, err := withVM(ctx, s, ref, func(b *box) (*box, error) {
		defer s.keepActive(ctx, b)()
		return b, callShim(ctx, s, b.ID, control.Resume, rpc.Nothing{})
	})
	if err == nil && !b.Alarm.IsZero() { // The alarm stays until a wake has worked, so that a failed wake is tried again.
		err = s.setLabels(ctx, b.ID, map[string]string{alarmLabel: ""})
	}
	if err != nil {
		return backend.Sandbox{}, err
	}
	return s.Get(ctx, ref)
}

// callShim calls a method on the sandbox's control socket, and translates the error for the API's caller.
func callShim[In, Out any](ctx context.Context, s *service, id string, method rpc.Method[In, Out], in In) error {
	vm, alive := s.vmOf(id)
	if !alive {
		return s.explain(ctx, id, fmt.Errorf("the runtime has no record of the VM of %s", id))
	}
	switch _, err := control.Call(ctx, vm, method, in); {
	case err == nil:
		return nil
	case errors.Is(err, control.ErrInUse):
		return errInUse
	case errors.Is(err, control.ErrGuestRefused):
		s.Log.Warn("a sandbox's guest refused to be saved", "sandbox", id, "error", err)
		return sandboxError("%v", err)
	default:
		return s.explainRefusal(ctx, id, err)
	}
}
