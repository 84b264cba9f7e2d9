package tenant

import (
	"context"
	"errors"
	"time"

	"github.com/agentvm/agentvm/internal/sandboxes"
)

// wakeDue resumes each sandbox whose time has come. Its shim does that too, but may have died since the suspend. A held
// token's sandboxes wake once the hold is lifted.
func (g *Gate) wakeDue(ctx context.Context) error {
	return g.forEachOwner(ctx, func(a *Account, boxes []sandboxes.Sandbox) (err error) {
		for _, box := range boxes {
			if box.Alarm.IsZero() || box.Alarm.After(time.Now()) || g.webhook != nil && !g.holds.Get(a.Token).Allow {
				continue
			}
			if _, failure := g.service.Resume(ctx, a.ref(box.ID)); !errors.Is(failure, sandboxes.ErrNotFound) {
				err = errors.Join(err, failure)
			}
		}
		return err
	})
}
