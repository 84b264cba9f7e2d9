package enforcer

import (
	"sync"
	"time"
)

// recent is a bounded map. An entry lasts between one and two lifetimes, or until enough newer entries displace it.
type recent[K comparable, V any] struct {
	young, old map[K]V
	since      time.Time
}

const maxRecent = 8 << 10

func (r *recent[K, V]) age(lifetime time.Duration) {
	switch age := time.Since(r.since); {
	case age > 2*lifetime:
		r.old, r.since = nil, time.Now()
	case age > lifetime: // The new generation began when the old generation ended, however late that is noticed.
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

// repeats keeps the retries of one attempt from each adding an audit record.
type repeats struct {
	mu   sync.Mutex
	last recent[string, time.Time] // guarded by mu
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
