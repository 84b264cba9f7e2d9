package enforcer

import (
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
