package warden

import (
	"net/netip"
	"slices"
	"sync"
	"time"
)

// recent is a map that forgets: an entry lasts from one to two lifetimes, or until many others have come.
type recent[K comparable, V any] struct {
	young, old map[K]V
	since      time.Time
}

const maxRecent = 8 << 10

func (r *recent[K, V]) age(lifetime time.Duration) {
	switch age := time.Since(r.since); {
	case age > 2*lifetime:
		r.old, r.since = nil, time.Now()
	case age > lifetime: // The new generation began when this one ended, however late that is noticed.
		r.old, r.since = r.young, r.since.Add(lifetime)
	case len(r.young) >= maxRecent:
		r.old, r.since = r.young, time.Now()
	default:
		return
	}
	r.young = map[K]V{}
}

func (r *recent[K, V]) get(key K) (V, bool) {
	if value, ok := r.young[key]; ok {
		return value, true
	}
	value, ok := r.old[key]
	return value, ok
}

const (
	// nameLifetime is longer than most TTLs, because programs keep addresses for longer than they are told.
	nameLifetime    = time.Hour
	namesPerAddress = 8
)

// names is the allowed names that the gateway has resolved to each address.
type names struct {
	mu     sync.Mutex
	byAddr recent[netip.Addr, []string]
}

func (n *names) learn(name string, addrs []netip.Addr) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, addr := range addrs {
		n.byAddr.age(nameLifetime)
		known, _ := n.byAddr.get(addr)
		others := slices.DeleteFunc(slices.Clone(known), func(other string) bool { return other == name })
		n.byAddr.young[addr] = append([]string{name}, others[:min(len(others), namesPerAddress-1)]...)
	}
}

// of lists an address's names, latest first.
func (n *names) of(addr netip.Addr) []string {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.byAddr.age(nameLifetime)
	known, _ := n.byAddr.get(addr)
	return known
}

// repeats keeps one attempt from making several records.
type repeats struct {
	mu   sync.Mutex
	last recent[string, time.Time]
}

// seen reports whether the same key came within the last second.
func (r *repeats) seen(key string) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.last.age(time.Second)
	if last, _ := r.last.get(key); time.Since(last) < time.Second {
		return true
	}
	r.last.young[key] = time.Now()
	return false
}
