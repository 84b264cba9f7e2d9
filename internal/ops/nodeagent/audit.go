package nodeagent

import (
	"context"
	"encoding/json"
	"errors"
	"time"

	"github.com/agentvm/agentvm/internal/audit"
)

// printAudit goes on where the last agent stopped. After a crash it may print some records again.
func (a *Agent) printAudit(ctx context.Context) {
	// A node can keep very many logs, and looking at them must not take much of its time.
	const restPerWork = 10
	var feed audit.Feed
	var loaded stateFile
	out, complain := json.NewEncoder(a.Audit), a.reporter()
	for ctx.Err() == nil {
		began := time.Now()
		// The other loop reports settings that cannot be read.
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
			complain(errors.Join(err, readErr))
		}
		pause(ctx, min(max(a.Every, restPerWork*time.Since(began)), retryAfter*a.Every))
	}
}
