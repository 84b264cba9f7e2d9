package tenant

import (
	"context"
	"errors"
	"time"

	"github.com/agentvm/agentvm/internal/api/backend"
)

// wakeRetry is the pause after a wake that has failed.
const wakeRetry = time.Minute

// wakeDue resumes each sandbox whose time has come. Its shim does that too, but may have died since the suspend. A held
// token's sandboxes wake once the hold is lifted.
func (g *Gate) wakeDue(ctx context.Context) error {
	return g.forEachOwner(ctx, func(a *Account, boxes []backend.Sandbox) (err error) {
		for _, box := range boxes {
			if box.Alarm.IsZero() || box.Alarm.After(time.Now()) || g.webhook != nil && !g.holds.Get(a.Token).Allow {
				continue
			}
			if _, failed := g.failedWakes.Load(box.ID); failed {
				continue
			}
			if _, failure := g.service.Resume(ctx, a.ref(box.ID)); failure != nil && !errors.Is(failure, backend.ErrNotFound) {
				g.failedWakes.Store(box.ID, true)
				time.AfterFunc(wakeRetry, func() { g.failedWakes.Delete(box.ID) })
				err = errors.Join(err, failure)
			}
		}
		return err
	})
}
