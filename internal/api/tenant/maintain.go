package tenant

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/agentvm/agentvm/internal/api/backend"
)

const (
	// sweepEvery bounds how late a sandbox expires, and how long it runs if something wakes it while its token is on hold.
	sweepEvery = 2 * time.Second
	// wakeRetry is the delay before a failed wake is tried again.
	wakeRetry = time.Minute
)

func (g *Gate) report(ctx context.Context, doing string, err error) {
	if err != nil && ctx.Err() == nil {
		g.Log.Error(doing, "error", err)
	}
}

// Maintain expires sandboxes, performs scheduled wakes, and suspends the sandboxes of tokens on hold, until ctx ends.
func (g *Gate) Maintain(ctx context.Context) {
	var loops sync.WaitGroup
	every := func(interval time.Duration, doing string, do func(context.Context) error) {
		loops.Go(func() {
			for last := ""; ctx.Err() == nil; {
				if err := do(ctx); fmt.Sprint(err) != last { // A repeated error is logged once.
					last = fmt.Sprint(err)
					g.report(ctx, doing, err)
				}
				select {
				case <-time.After(interval):
				case <-ctx.Done():
				}
			}
		})
	}
	every(sweepEvery, "expire sandboxes", g.service.Expire)
	every(sweepEvery, "wake sandboxes at their time", g.wakeDue)
	if g.webhook != nil {
		every(time.Duration(g.Settings.Billing.Interval), "check balances", g.checkBalances)
		every(sweepEvery, "suspend sandboxes whose balance is spent", func(ctx context.Context) error { return g.enforceHolds(ctx, &loops) })
	}
	loops.Wait()
}

// forEachOwner calls do with each token's unexpired sandboxes, for several tokens in parallel.
func (g *Gate) forEachOwner(ctx context.Context, do func(*Account, []backend.Sandbox) error) error {
	all, err := g.service.List(ctx, backend.AnyOwner)
	owned := map[string][]backend.Sandbox{}
	for _, box := range all {
		if box.Status != backend.Expired {
			owned[box.Owner] = append(owned[box.Owner], box)
		}
	}
	var group errgroup.Group
	group.SetLimit(8)
	for token, boxes := range owned {
		group.Go(func() error { return do(g.Account(token), boxes) })
	}
	return errors.Join(err, group.Wait())
}

// wakeDue resumes each sandbox whose scheduled wake is due. The shim does the same, but may have died since the suspend. The
// sandboxes of a token on hold wake once the hold is lifted.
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
