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

type backgroundKey struct{}

// Background marks a call that nothing waits for. It does not wake the machine, and does not count as a round trip.
func Background(ctx context.Context) context.Context {
	return context.WithValue(ctx, backgroundKey{}, true)
}

func isBackground(ctx context.Context) bool { return ctx.Value(backgroundKey{}) != nil }

func (t *trips) begin(ctx context.Context) (end func()) {
	if isBackground(ctx) {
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
