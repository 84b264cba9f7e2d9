package vm

import (
	"context"
	"sync"
)

// trips measures the longest chain of exchanges with the guest in which each began after the one before had ended.
// Emulation hides what a round trip costs, and this count is the same on any machine.
type trips struct {
	mu    sync.Mutex
	chain int
}

type asideKey struct{}

// Aside marks an exchange that nothing waits for, or that is made beside a call.
func Aside(ctx context.Context) context.Context { return context.WithValue(ctx, asideKey{}, true) }

func isAside(ctx context.Context) bool { return ctx.Value(asideKey{}) != nil }

func (t *trips) begin(ctx context.Context) (end func()) {
	if isAside(ctx) {
		return func() {}
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	place := t.chain + 1
	return func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.chain = max(t.chain, place)
	}
}

// RoundTrips counts the calls and connections that have had to wait for one another, since the VM was started.
func (m *Machine) RoundTrips() int {
	m.trips.mu.Lock()
	defer m.trips.mu.Unlock()
	return m.trips.chain
}
