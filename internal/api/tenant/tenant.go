// Package tenant is the layer between the dialects and the backend. It alone applies the operator's settings: what a token may
// choose, its quotas, the limits, and billing's verdicts.
package tenant

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/agentvm/agentvm/internal/api/backend"
	"github.com/agentvm/agentvm/internal/api/billing"
	"github.com/agentvm/agentvm/internal/api/config"
	"github.com/agentvm/agentvm/internal/settings"
)

// The errors that this layer adds to those of package backend.
const (
	ErrTooLarge backend.PublicError = "too large"
	ErrStalled  backend.PublicError = "the request's body stopped coming"
	ErrPayment  backend.PublicError = "payment required"
	ErrBilling  backend.PublicError = "billing cannot be reached: try again later"
)

// BodyTooLarge returns the error for a request body that is over the limit.
func BodyTooLarge(limit settings.Size) error {
	return fmt.Errorf("%w: this request's body may have at most %s (%d bytes)", ErrTooLarge, limit, int64(limit))
}

// Gate is the entry to the backend. It gives each token an Account.
type Gate struct {
	Settings *config.Settings
	Log      *slog.Logger

	service backend.Service
	node    settings.Node
	webhook *billing.Webhook // nil without billing
	holds   billing.Holds
	// ledger admits one reader of the usage records at a time, because reading them keeps a core busy.
	ledger *semaphore.Weighted
	// failedWakes contains the IDs of the sandboxes whose scheduled wake has failed within the last wakeRetry.
	failedWakes sync.Map

	mu       sync.Mutex
	accounts map[string]*Account // guarded by mu
}

// New returns a gate without touching any sandbox. Run Maintain for as long as the gate is in use.
func New(service backend.Service, s *config.Settings, node settings.Node, log *slog.Logger) (g *Gate, err error) {
	g = &Gate{
		Settings: s, Log: log, service: service, node: node, holds: billing.Holds(filepath.Join(node.StateDir, "billing-holds")),
		ledger: semaphore.NewWeighted(1), accounts: map[string]*Account{},
	}
	if s.Billing.URL != "" {
		g.webhook, err = billing.NewWebhook(s.Billing)
	}
	return g, err
}

// Account performs operations on behalf of one token. It cannot see another token's sandboxes.
type Account struct {
	Token string
	Gate  *Gate
	grant config.Grant
	// reserving and naming are the in-process queues of queueForLock.
	reserving, naming *semaphore.Weighted
	// admitted counts the requests that Admit has let in.
	admitted atomic.Int64

	mu    sync.Mutex
	calls map[context.Context]context.CancelCauseFunc // the requests that count against the quota; guarded by mu

	// asking serializes calls to the webhook, so that verdicts are stored in order.
	asking  sync.Mutex
	askedAt time.Time // guarded by asking
	// suspending contains the latest attempt on each sandbox while the token is on hold. Only enforceHolds uses it.
	suspending map[string]*suspendAttempt
}

// Account returns the account of a token that the caller has verified.
func (g *Gate) Account(token string) *Account {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.accounts[token] == nil {
		g.accounts[token] = &Account{
			Token: token, Gate: g, grant: g.Settings.Grant(token), calls: map[context.Context]context.CancelCauseFunc{},
			reserving: semaphore.NewWeighted(1), naming: semaphore.NewWeighted(1),
		}
	}
	return g.accounts[token]
}

// Admit counts a request of any kind until ctx ends. The limit is above the quota, to leave room for requests that wake nothing.
func (a *Account) Admit(ctx context.Context) error {
	const spare = 64
	if a.admitted.Add(1) > int64(a.grant.Requests+spare) {
		a.admitted.Add(-1)
		return fmt.Errorf("%w: this token has too many requests under way", backend.ErrQuota)
	}
	context.AfterFunc(ctx, func() { a.admitted.Add(-1) })
	return nil
}

func (a *Account) ref(id string) backend.Ref { return backend.Ref{Owner: a.Token, ID: id} }

// stopSpare is the room above the request quota for operations that end other work, which must get through at the quota.
const stopSpare = 4

// billable is billableResult for an operation that returns no value.
func (a *Account) billable(ctx context.Context, spare int, do func(context.Context) error) error {
	_, err := billableResult(ctx, a, spare, func(ctx context.Context) (any, error) { return nil, do(ctx) })
	return err
}

// billableResult wraps any operation that runs or wakes a sandbox. The operation counts against the token's request quota
// plus spare, and is refused or cancelled while the token is on hold.
func billableResult[T any](ctx context.Context, a *Account, spare int, do func(context.Context) (T, error)) (none T, _ error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	// Register the call before checking for a hold, so that a new hold cannot miss it.
	if err := a.enter(ctx, cancel, spare); err != nil {
		return none, err
	}
	defer a.leave(ctx)
	if err := a.checkHold(ctx); err != nil {
		return none, err
	}
	result, err := do(ctx)
	if cause := context.Cause(ctx); err != nil && errors.Is(cause, ErrPayment) {
		return result, cause
	}
	return result, err
}

func (a *Account) enter(ctx context.Context, cancel context.CancelCauseFunc, spare int) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	if len(a.calls) >= a.grant.Requests+spare {
		return fmt.Errorf("%w: this token may have %d requests under way", backend.ErrQuota, a.grant.Requests)
	}
	a.calls[ctx] = cancel
	return nil
}

func (a *Account) leave(ctx context.Context) {
	a.mu.Lock()
	defer a.mu.Unlock()
	delete(a.calls, ctx)
}

func (a *Account) cancelCalls(cause error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, cancel := range a.calls {
		cancel(cause)
	}
}
