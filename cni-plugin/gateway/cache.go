package gateway

import (
	"encoding/binary"
	"math"
	"net/netip"
	"slices"
	"sync"
	"time"

	"golang.org/x/net/dns/dnsmessage"
	"golang.org/x/sync/singleflight"
)

const (
	maxTTL = time.Hour
	// maxNegativeTTL is short, because programs wait for a name to appear.
	maxNegativeTTL = 5 * time.Second

	cacheSize = 2 << 20
	// entryOverhead estimates an entry's memory, apart from its message.
	entryOverhead = 512
)

// question is everything that is sent to a resolver, and the cache's key. A question with only a name and a type is the key of
// the latest answer for that name and type.
type question struct {
	name    string
	kind    dnsmessage.Type
	network string
	// size is the largest UDP answer that is wanted, and zero for a query without EDNS.
	size   int
	dnssec bool
}

// response is a resolver's answer. It never changes.
type response struct {
	raw       []byte
	code      dnsmessage.RCode
	truncated bool
	addresses []netip.Addr
	received  time.Time
	lifetime  time.Duration
}

func newResponse(raw []byte, m dnsmessage.Message) *response {
	return &response{raw: raw, code: m.RCode, truncated: m.Truncated, addresses: addressesIn(m), received: time.Now(), lifetime: lifetimeOf(m)}
}

// lifetimeOf returns how long an answer may be cached.
func lifetimeOf(m dnsmessage.Message) time.Duration {
	if m.Truncated || m.RCode != dnsmessage.RCodeSuccess && m.RCode != dnsmessage.RCodeNameError {
		return 0
	}
	lifetime, found, hasSOA := maxTTL, false, false
	lower := func(seconds uint32) {
		if seconds > math.MaxInt32 { // RFC 2181 takes such a TTL for zero.
			seconds = 0
		}
		lifetime = min(lifetime, time.Duration(seconds)*time.Second)
	}
	for _, r := range slices.Concat(m.Answers, m.Authorities) {
		lower(r.Header.TTL)
		if soa, ok := r.Body.(*dnsmessage.SOAResource); ok {
			lower(soa.MinTTL)
			hasSOA = true
		}
	}
	for _, r := range m.Answers {
		found = found || r.Header.Type == m.Questions[0].Type
	}
	switch {
	case found:
		return lifetime
	case hasSOA:
		return min(lifetime, maxNegativeTTL)
	}
	return 0
}

func (r *response) age() time.Duration { return time.Since(r.received) }

// aged returns a copy of the message with its age subtracted from each TTL. It edits the bytes in place, because packing the
// message again would break compressed names in record types that dnsmessage does not know.
func (r *response) aged() []byte {
	const questionFields, recordFields = 4, 10
	raw, age, big := slices.Clone(r.raw), uint32(r.age()/time.Second), binary.BigEndian
	at := skipName(raw, headerSize) + questionFields
	for range int(big.Uint16(raw[6:])) + int(big.Uint16(raw[8:])) + int(big.Uint16(raw[10:])) {
		at = skipName(raw, at)
		if at+recordFields > len(raw) {
			break
		}
		if ttl := big.Uint32(raw[at+4:]); dnsmessage.Type(big.Uint16(raw[at:])) != dnsmessage.TypeOPT {
			big.PutUint32(raw[at+4:], ttl-min(ttl, age))
		}
		at += recordFields + int(big.Uint16(raw[at+8:]))
	}
	return raw
}

// skipName returns the offset after a name, which may be beyond the message.
func skipName(message []byte, at int) int {
	const pointer = 0xc0
	for at < len(message) && message[at] != 0 {
		if message[at]&pointer == pointer {
			return at + 2
		}
		at += 1 + int(message[at])
	}
	return at + 1
}

// cache holds the answers of one set of resolvers. An expired answer stays until it is replaced or evicted.
type cache struct {
	queries singleflight.Group

	mu        sync.Mutex
	responses map[question]*response // guarded by mu
	size      int                    // guarded by mu
}

func newCache() *cache { return &cache{responses: map[question]*response{}} }

func (c *cache) get(q question) *response {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.responses[q]
}

func (c *cache) put(q question, r *response) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.remove(q)
	c.size += r.cost()
	for victim := range c.responses { // A map's order is random.
		if c.size <= cacheSize {
			break
		}
		c.remove(victim)
	}
	c.responses[q] = r
}

func (c *cache) remove(q question) {
	if r := c.responses[q]; r != nil {
		c.size -= r.cost()
		delete(c.responses, q)
	}
}

func (r *response) cost() int { return entryOverhead + len(r.raw) + 24*len(r.addresses) }
