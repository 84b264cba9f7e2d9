// Package tenant stands between a caller and the sandboxes. HTTP and MCP both go through it, and it alone applies
// the operator's settings: what a token may choose, its quotas, the limits, and what billing says.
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

	"github.com/agentvm/agentvm/internal/api/backend"
	"github.com/agentvm/agentvm/internal/api/billing"
	"github.com/agentvm/agentvm/internal/api/config"
	"github.com/agentvm/agentvm/internal/settings"
)

// These add to the errors of package sandboxes whose text is fit for the caller.
var (
	ErrTooLarge = errors.New("too large")
	ErrPayment  = errors.New("payment required")
	ErrBilling  = errors.New("billing cannot be reached: try again later")
)

// Public reports whether an error's text is meant for the caller. Any other may tell of the node, and is only logged.
func Public(err error) bool {
	for _, kind := range []error{
		ErrTooLarge, ErrPayment, ErrBilling, backend.ErrNotFound, backend.ErrInvalid, backend.ErrForbidden, backend.ErrQuota,
		backend.ErrExpired, backend.ErrStopped, backend.ErrBusy, backend.ErrNoKernel, backend.ErrUnreachable, backend.ErrSandbox,
	} {
		if errors.Is(err, kind) {
			return true
		}
	}
	return false
}

// Invalid is an error in a request.
func Invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", backend.ErrInvalid, fmt.Sprintf(format, args...))
}

// Gate gives each token its Account.
type Gate struct {
	Settings *config.Settings
	Log      *slog.Logger

	service backend.Service
	node    settings.Node
	webhook *billing.Webhook // nil without billing
	holds   billing.Holds
	// ledger lets one reader at a time go through the usage records, which takes a core.
	ledger chan struct{}
	// failedWakes has the IDs of the sandboxes whose wake at their time has just failed.
	failedWakes sync.Map

	mu       sync.Mutex
	accounts map[string]*Account
}

// New touches no sandbox. Maintain must run beside the gate's users.
func New(service backend.Service, s *config.Settings, node settings.Node, log *slog.Logger) (g *Gate, err error) {
	g = &Gate{
		Settings: s, Log: log, service: service, node: node, holds: billing.Holds(filepath.Join(node.StateDir, "billing-holds")),
		ledger: make(chan struct{}, 1), accounts: map[string]*Account{},
	}
	if s.Billing.URL != "" {
		g.webhook, err = billing.NewWebhook(s.Billing)
	}
	return g, err
}

// Account is all that one token can do. It finds no other token's sandboxes.
type Account struct {
	Token string
	gate  *Gate
	grant config.Grant
	// reserving and naming are the queues for turn.
	reserving, naming chan struct{}

	mu    sync.Mutex
	calls map[context.Context]context.CancelCauseFunc
	open  atomic.Int64

	// asking keeps billing's verdicts in order.
	asking  sync.Mutex
	askedAt time.Time
	// detained has the latest attempt on each sandbox, while the token is held. Only the sweep uses it.
	detained map[string]*detention
}

// Account returns that of a token, whose holder the caller has identified.
func (g *Gate) Account(token string) *Account {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.accounts[token] == nil {
		g.accounts[token] = &Account{
			Token: token, gate: g, grant: g.Settings.Grant(token), calls: map[context.Context]context.CancelCauseFunc{},
			reserving: make(chan struct{}, 1), naming: make(chan struct{}, 1),
		}
	}
	return g.accounts[token]
}

// Admit counts a request of any kind, until leave is called. There is room beside the quota for those that wake nothing.
func (a *Account) Admit() (leave func(), err error) {
	const spare = 64
	if a.open.Add(1) > int64(a.grant.Requests+spare) {
		a.open.Add(-1)
		return nil, fmt.Errorf("%w: this token has too many requests under way", backend.ErrQuota)
	}
	return func() { a.open.Add(-1) }, nil
}

func (a *Account) ref(id string) backend.Ref { return backend.Ref{Owner: a.Token, ID: id} }

// awake carries out anything that runs or wakes a sandbox. That counts as one of the token's requests, and is
// refused or cut short once its balance is spent.
func (a *Account) awake(ctx context.Context, do func(context.Context) error) error {
	return a.awakeWithin(ctx, a.grant.Requests, do)
}

// stopping is awake for what ends other work, and so must get through when the token is at its quota.
func (a *Account) stopping(ctx context.Context, do func(context.Context) error) error {
	const spare = 4
	return a.awakeWithin(ctx, a.grant.Requests+spare, do)
}

func (a *Account) awakeWithin(ctx context.Context, requests int, do func(context.Context) error) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	// The call is listed before the hold is looked for, so a new hold cannot miss it.
	if err := a.enter(ctx, cancel, requests); err != nil {
		return err
	}
	defer a.leave(ctx)
	if err := a.checkHold(ctx); err != nil {
		return err
	}
	err := do(ctx)
	if cause := context.Cause(ctx); err != nil && errors.Is(cause, ErrPayment) {
		return cause
	}
	return err
}

// awakeFor is awake for what has a result.
func awakeFor[T any](ctx context.Context, a *Account, do func(context.Context) (T, error)) (result T, err error) {
	err = a.awake(ctx, func(ctx context.Context) error {
		result, err = do(ctx)
		return err
	})
	return result, err
}

func (a *Account) enter(ctx context.Context, cancel context.CancelCauseFunc, requests int) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	if len(a.calls) >= requests {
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
