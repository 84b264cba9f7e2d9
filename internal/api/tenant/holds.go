package tenant

import (
	"context"
	"errors"
	"sync"

	"github.com/agentvm/agentvm/internal/api/backend"
)

// detention is one attempt to suspend a held token's sandbox. A guest decides how long that takes, so it runs in the
// background, and delays neither the other sandboxes nor the next sweep.
type detention struct {
	done chan struct{}
	err  error // set before done is closed
}

func (d *detention) isUnderWay() bool {
	select {
	case <-d.done:
		return false
	default:
		return true
	}
}

// enforceHolds returns the failures of the attempts that earlier sweeps have started.
func (g *Gate) enforceHolds(ctx context.Context, background *sync.WaitGroup) error {
	return g.forEachOwner(ctx, func(a *Account, boxes []backend.Sandbox) (err error) {
		before := a.detained
		a.detained = map[string]*detention{}
		held := refusal(g.holds.Get(a.Token))
		if held == nil {
			return nil
		}
		for _, box := range boxes {
			// One that was asleep before the hold may have an alarm, so it is detained too.
			if last := before[box.ID]; last != nil {
				if last.isUnderWay() || last.err == nil && box.Status != backend.Running {
					a.detained[box.ID] = last
					continue
				}
				err = errors.Join(err, last.err)
			}
			a.cancelCalls(held)
			next := &detention{done: make(chan struct{})}
			a.detained[box.ID] = next
			background.Go(func() {
				defer close(next.done)
				next.err = a.detain(ctx, box)
			})
		}
		return err
	})
}

func (a *Account) detain(ctx context.Context, box backend.Sandbox) error {
	err := a.gate.service.Detain(ctx, a.ref(box.ID))
	if err == nil && box.Status == backend.Running && a.gate.holds.Get(a.Token).Allow {
		// The hold was lifted meanwhile, so a new request may be waiting for the sandbox.
		_, err = a.gate.service.Resume(ctx, a.ref(box.ID))
	}
	if errors.Is(err, backend.ErrNotFound) {
		return nil
	}
	return err
}
