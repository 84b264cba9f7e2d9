package backend

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/containerd/log"
)

// Notice tells the caller of a request that the sandbox has booted again, and so has lost its processes. Every request that
// needs the VM gets the notice, up to and including the first that returns a result of code or of a command. So it reaches
// a client that looks only at those results, whichever request caused the boot.
type Notice struct{ restarted atomic.Pointer[time.Time] }

type noticeKey struct{}

// WithNotice returns the context for one request.
func WithNotice(ctx context.Context) (context.Context, *Notice) {
	n := &Notice{}
	return context.WithValue(ctx, noticeKey{}, n), n
}

// Restarted returns the time of the boot, if there is one to tell of.
func (n *Notice) Restarted() (at time.Time, ok bool) {
	if at := n.restarted.Load(); at != nil {
		return *at, true
	}
	return at, false
}

// NoteRestart is for a Service. It does nothing if the context has no Notice.
func NoteRestart(ctx context.Context, at time.Time) {
	if n, ok := ctx.Value(noticeKey{}).(*Notice); ok {
		n.restarted.Store(&at)
	}
}

func noteRestart(ctx context.Context, b *box) {
	if b.restartUntold {
		NoteRestart(ctx, b.Restarted)
	}
}

// markTold follows a result of code or of a command.
func (s *service) markTold(ctx context.Context, b *box) {
	if !b.restartUntold {
		return
	}
	if err := s.setLabels(ctx, b.ID, map[string]string{untoldLabel: ""}); err != nil {
		log.G(ctx).WithError(err).Warnf("the restart of %s will be reported again", b.ID)
	}
}
