package openai

import (
	"container/list"
	"sync"
	"time"
)

// cache holds values for a limited time and up to a total cost. It evicts the oldest value first.
type cache[K comparable, V any] struct {
	maxCost int
	ttl     time.Duration

	mu    sync.Mutex
	byKey map[K]*list.Element // guarded by mu
	byAge list.List           // of cacheEntry, oldest first; guarded by mu
	cost  int                 // guarded by mu
}

type cacheEntry[K comparable, V any] struct {
	key   K
	value V
	cost  int
	added time.Time
}

func newCache[K comparable, V any](maxCost int, ttl time.Duration) *cache[K, V] {
	return &cache[K, V]{maxCost: maxCost, ttl: ttl, byKey: map[K]*list.Element{}}
}

func (c *cache[K, V]) put(key K, value V, cost int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.remove(key)
	c.byKey[key] = c.byAge.PushBack(cacheEntry[K, V]{key, value, cost, time.Now()})
	c.cost += cost
	c.evict()
}

// get returns the value of a key. With consume, it also removes the value.
func (c *cache[K, V]) get(key K, consume bool) (value V, found bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.evict()
	element, found := c.byKey[key]
	if found {
		value = element.Value.(cacheEntry[K, V]).value
	}
	if consume {
		c.remove(key)
	}
	return value, found
}

func (c *cache[K, V]) evict() {
	for c.byAge.Len() > 0 {
		oldest := c.byAge.Front().Value.(cacheEntry[K, V])
		if c.cost <= c.maxCost && time.Since(oldest.added) < c.ttl {
			return
		}
		c.remove(oldest.key)
	}
}

func (c *cache[K, V]) remove(key K) {
	if element, found := c.byKey[key]; found {
		c.cost -= c.byAge.Remove(element).(cacheEntry[K, V]).cost
		delete(c.byKey, key)
	}
}
