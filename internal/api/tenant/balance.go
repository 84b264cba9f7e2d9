package tenant

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/agentvm/agentvm/internal/api/backend"
	"github.com/agentvm/agentvm/internal/api/billing"
)

const (
	// sweepEvery is how soon a sandbox expires after its time, and sleeps again if something wakes it under a hold.
	sweepEvery = 2 * time.Second
	// askEvery keeps a held token's retries from flooding the webhook.
	askEvery = time.Second
)

func refusal(v billing.Verdict) error {
	if v.Allow {
		return nil
	}
	return fmt.Errorf("%w: %s", ErrPayment, cmp.Or(v.Message, "billing refuses this token"))
}

func billed(box backend.Sandbox) billing.Container {
	return billing.Container{ID: box.ID, Status: string(box.Status), Image: box.Image, Template: box.Template, Memory: box.Memory, Parent: box.Parent}
}

// mayCreate fails closed.
func (a *Account) mayCreate(ctx context.Context, event billing.Event) error {
	if a.gate.webhook == nil {
		return nil
	}
	verdict, err := a.gate.webhook.Ask(ctx, event)
	if err != nil {
		a.gate.report(ctx, "refused a create", err)
		return ErrBilling
	}
	return refusal(verdict)
}

// checkHold asks again for a token that is held, so that a payment takes effect at once.
func (a *Account) checkHold(ctx context.Context) error {
	if a.gate.webhook == nil || a.gate.holds.Get(a.Token).Allow {
		return nil
	}
	a.asking.Lock()
	defer a.asking.Unlock()
	if time.Since(a.askedAt) >= askEvery {
		a.ask(ctx, billing.Event{Type: billing.Wake, Token: a.Token})
	}
	return refusal(a.gate.holds.Get(a.Token))
}

// ask keeps billing's verdict. If there is none, the last one stands. The caller holds a.asking.
func (a *Account) ask(ctx context.Context, event billing.Event) {
	verdict, err := a.gate.webhook.Ask(ctx, event)
	a.askedAt = time.Now()
	if err == nil {
		if verdict.Allow != a.gate.holds.Get(a.Token).Allow {
			a.gate.Log.Info("billing changed its verdict", "token", a.Token, "allow", verdict.Allow)
		}
		err = a.gate.holds.Set(a.Token, verdict)
	}
	a.gate.report(ctx, "check a balance", err)
}

func (g *Gate) report(ctx context.Context, doing string, err error) {
	if err != nil && ctx.Err() == nil {
		g.Log.Error(doing, "error", err)
	}
}

// Maintain expires sandboxes, wakes them at their time, and suspends those whose balance is spent, until ctx ends.
func (g *Gate) Maintain(ctx context.Context) {
	var loops sync.WaitGroup
	every := func(interval time.Duration, doing string, do func(context.Context) error) {
		loops.Go(func() {
			for last := ""; ctx.Err() == nil; {
				if err := do(ctx); fmt.Sprint(err) != last { // A lasting failure is logged once.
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

// forEachOwner calls do, for several at a time, with each token's sandboxes that have not expired.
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

func (g *Gate) checkBalances(ctx context.Context) error {
	days := sync.OnceValue(func() map[string][]billing.Day { return g.recentDays(ctx) })
	return g.forEachOwner(ctx, func(a *Account, boxes []backend.Sandbox) error {
		event := billing.Event{Type: billing.Check, Token: a.Token, Days: days()[a.Token]}
		for _, box := range boxes {
			event.Containers = append(event.Containers, billed(box))
		}
		a.asking.Lock()
		defer a.asking.Unlock()
		a.ask(ctx, event)
		return nil
	})
}
