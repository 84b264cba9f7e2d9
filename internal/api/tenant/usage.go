package tenant

import (
	"context"
	"time"

	"github.com/agentvm/agentvm/internal/api/billing"
	"github.com/agentvm/agentvm/internal/usage"
)

// readUsage visits the records that are charged to any token. Damaged records are logged and skipped.
func (g *Gate) readUsage(ctx context.Context, window usage.Window, visit func(token string, r usage.Record)) (complete bool) {
	if g.ledger.Acquire(ctx, 1) != nil {
		return false
	}
	defer g.ledger.Release(1)
	err := usage.Read(ctx, g.node, window, func(r usage.Record) {
		if token := g.Settings.TokenOf(r); token != "" {
			visit(token, r)
		}
	})
	g.report(ctx, "read the usage records", err)
	return err == nil
}

// Usage returns what each of the token's sandboxes used in a window, by ID.
func (a *Account) Usage(ctx context.Context, window usage.Window) (sums map[string]*usage.Amounts, complete bool, err error) {
	// A report counts against the request quota. Otherwise one token's reports could starve billing's checks of the ledger.
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	if err := a.enter(ctx, func(error) {}, 0); err != nil {
		return nil, false, err
	}
	defer a.leave(ctx)
	sums = map[string]*usage.Amounts{}
	complete = a.Gate.readUsage(ctx, window, func(token string, r usage.Record) {
		if token != a.Token {
			return
		}
		if sums[r.Sandbox] == nil {
			sums[r.Sandbox] = new(usage.Amounts)
		}
		sums[r.Sandbox].Add(window.Clip(r).Amounts)
	})
	return sums, complete, nil
}

// recentDays returns each token's usage of yesterday and today.
func (g *Gate) recentDays(ctx context.Context) map[string][]billing.Day {
	const day = 24 * time.Hour
	today := time.Now().UTC().Truncate(day)
	windows := []usage.Window{{Since: today.Add(-day), Until: today}, {Since: today, Until: today.Add(day)}}
	days := map[string][]billing.Day{}
	g.readUsage(ctx, usage.Window{Since: windows[0].Since}, func(token string, r usage.Record) {
		if days[token] == nil {
			days[token] = make([]billing.Day, len(windows))
		}
		for i, w := range windows {
			d := &days[token][i]
			if r.End.After(w.Since) && r.Start.Before(w.Until) {
				d.Add(w.Clip(r).Amounts)
			}
		}
	})
	for _, own := range days {
		for i, w := range windows {
			own[i].Day, own[i].Cost, own[i].Currency = w.Since.Format(time.DateOnly), g.Settings.Rates.Cost(own[i].Amounts), g.Settings.Rates.Currency
		}
	}
	return days
}
