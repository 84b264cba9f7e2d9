package nodeagent

import (
	"context"
	"encoding/json"
	"errors"
	"time"

	"github.com/agentvm/agentvm/internal/audit"
)

// printAudit prints new audit records, resuming where the previous agent stopped. After a crash it may repeat some records.
func (a *Agent) printAudit(ctx context.Context) {
	// A node can hold very many logs, so the loop sleeps ten times as long as each scan takes.
	const restPerWork = 10
	var feed audit.Feed
	var loaded stateFile
	out, report := json.NewEncoder(a.Audit), a.reporter()
	for ctx.Err() == nil {
		began := time.Now()
		// Run reports unreadable settings.
		if node, err := a.Host.Settings(); err == nil {
			state := stateOf(node, "audit")
			if state != loaded {
				feed, loaded = audit.Feed{}, state
				err = state.load(&feed)
			}
			moved, readErr := feed.Next(node, func(r audit.Record) error { return out.Encode(r) })
			if moved {
				err = errors.Join(err, state.save(feed))
			}
			report(errors.Join(err, readErr))
		}
		sleep(ctx, min(max(a.Interval, restPerWork*time.Since(began)), retryAfter*a.Interval))
	}
}
