package tenant

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/agentvm/agentvm/internal/api/backend"
	"github.com/agentvm/agentvm/internal/api/billing"
)

// askEvery keeps the retries of a token on hold from flooding the webhook.
const askEvery = time.Second

func refusal(v billing.Verdict) error {
	if v.Allow {
		return nil
	}
	return fmt.Errorf("%w: %s", ErrPayment, cmp.Or(v.Message, "billing refuses this token"))
}

func billed(box backend.Sandbox) billing.Container {
	return billing.Container{ID: box.ID, Status: string(box.Status), Image: box.Image, Template: box.Template, Memory: box.Memory, Parent: box.Parent}
}

// mayCreate asks the webhook about a new sandbox. It fails closed: without an answer, the create is refused.
func (a *Account) mayCreate(ctx context.Context, wanted backend.Sandbox) error {
	if a.Gate.webhook == nil {
		return nil
	}
	verdict, err := a.Gate.webhook.Ask(ctx, billing.Event{Type: billing.Create, Token: a.Token, Container: new(billed(wanted))})
	if err != nil {
		a.Gate.report(ctx, "refused a create", err)
		return ErrBilling
	}
	return refusal(verdict)
}

// checkHold refuses a token that is on hold. It first asks the webhook again, so that a payment takes effect at once.
func (a *Account) checkHold(ctx context.Context) error {
	if a.Gate.webhook == nil || a.Gate.holds.Get(a.Token).Allow {
		return nil
	}
	a.asking.Lock()
	defer a.asking.Unlock()
	if time.Since(a.askedAt) >= askEvery {
		a.ask(ctx, billing.Event{Type: billing.Wake, Token: a.Token})
	}
	return refusal(a.Gate.holds.Get(a.Token))
}

// ask calls the webhook and stores its verdict. If the call fails, the last verdict stands. The caller holds a.asking.
func (a *Account) ask(ctx context.Context, event billing.Event) {
	verdict, err := a.Gate.webhook.Ask(ctx, event)
	a.askedAt = time.Now()
	if err == nil {
		if verdict.Allow != a.Gate.holds.Get(a.Token).Allow {
			a.Gate.Log.Info("billing changed its verdict", "token", a.Token, "allow", verdict.Allow)
		}
		err = a.Gate.holds.Set(a.Token, verdict)
	}
	a.Gate.report(ctx, "check a balance", err)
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

// suspendAttempt is one attempt to suspend a sandbox whose token is on hold. The guest can make it slow, so it runs in the
// background, where it delays neither other sandboxes nor the next sweep.
type suspendAttempt struct {
	done atomic.Bool
	err  error // written before done is set
}

// enforceHolds suspends the sandboxes of tokens that are on hold. It returns the errors of the attempts that earlier sweeps
// began.
func (g *Gate) enforceHolds(ctx context.Context, background *sync.WaitGroup) error {
	return g.forEachOwner(ctx, func(a *Account, boxes []backend.Sandbox) (err error) {
		before := a.suspending
		a.suspending = map[string]*suspendAttempt{}
		held := refusal(g.holds.Get(a.Token))
		if held == nil {
			return nil
		}
		for _, box := range boxes {
			// A sandbox that was suspended before the hold gets an attempt too, to cancel any scheduled wake.
			if last := before[box.ID]; last != nil {
				if !last.done.Load() || last.err == nil && box.Status != backend.Running {
					a.suspending[box.ID] = last
					continue
				}
				err = errors.Join(err, last.err)
			}
			a.cancelCalls(held)
			next := &suspendAttempt{}
			a.suspending[box.ID] = next
			background.Go(func() {
				defer next.done.Store(true)
				next.err = a.suspendForHold(ctx, box)
			})
		}
		return err
	})
}

func (a *Account) suspendForHold(ctx context.Context, box backend.Sandbox) error {
	err := a.Gate.service.Detain(ctx, a.ref(box.ID))
	if err == nil && box.Status == backend.Running && a.Gate.holds.Get(a.Token).Allow {
		// The hold was lifted meanwhile, so a new request may be waiting for the sandbox.
		_, err = a.Gate.service.Resume(ctx, a.ref(box.ID))
	}
	if errors.Is(err, backend.ErrNotFound) {
		return nil
	}
	return err
}
