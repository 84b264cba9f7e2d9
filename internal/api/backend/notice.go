package backend

import (
	"context"
	"sync/atomic"
	"time"
)

// Notice tells the caller of a request that the sandbox has rebooted, and so has lost its processes. Every request that needs
// the VM gets the notice, up to and including the first that returns the result of code or of a command. The notice therefore
// reaches a client that reads only those results, whichever request caused the reboot.
type Notice struct{ restarted atomic.Value }

type noticeKey struct{}

// WithNotice returns the context for one request, and the Notice that a Service fills in.
func WithNotice(ctx context.Context) (context.Context, *Notice) {
	n := &Notice{}
	return context.WithValue(ctx, noticeKey{}, n), n
}

// Restarted returns the time of the reboot, or zero if there is none to report.
func (n *Notice) Restarted() time.Time {
	at, _ := n.restarted.Load().(time.Time)
	return at
}

// NoteRestart is how a Service reports a reboot. It does nothing if the context has no Notice.
func NoteRestart(ctx context.Context, at time.Time) {
	if n, ok := ctx.Value(noticeKey{}).(*Notice); ok {
		n.restarted.Store(at)
	}
}
