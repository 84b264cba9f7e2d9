package openai

import (
	"container/list"
	"crypto/sha256"
	"sync"
	"time"
)

const (
	// listingLife is how long after one page the next may be cut from the same listing.
	listingLife = time.Minute
	// maxListingBytes bounds all the listings that a server keeps. The oldest go first.
	maxListingBytes = 64 << 20
)

// listing is what is left of a sandbox's sorted files after a page. A sandbox can only list all its files at once, so without
// it each page would cost as much as all of them.
type listing struct {
	rest      []fileObject
	truncated bool
	// bytes is the size of the whole listing, which rest keeps in memory.
	bytes int

	key  listingKey
	kept time.Time
}

// listingKey is the request for the next page.
type listingKey struct {
	cursor    [sha256.Size]byte
	direction int
}

func sizeOf(files []fileObject) (bytes int) {
	const overhead = 192
	for _, f := range files {
		bytes += overhead + len(f.ID) + len(f.Path)
	}
	return bytes
}

// listings is safe for concurrent use.
type listings struct {
	mu    sync.Mutex
	byKey map[listingKey]*list.Element
	byAge list.List
	bytes int
}

func (ls *listings) keep(key listingKey, l listing) {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	if ls.byKey == nil {
		ls.byKey = map[listingKey]*list.Element{}
	}
	ls.remove(key)
	l.key, l.kept = key, time.Now()
	ls.byKey[key], ls.bytes = ls.byAge.PushBack(l), ls.bytes+l.bytes
	ls.trim()
}

// take returns each listing once, so a page that is asked for again is listed afresh.
func (ls *listings) take(key listingKey) (listing, bool) {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	ls.trim()
	return ls.remove(key)
}

func (ls *listings) trim() {
	for ls.byAge.Len() > 0 {
		oldest := ls.byAge.Front().Value.(listing)
		if ls.bytes <= maxListingBytes && time.Since(oldest.kept) < listingLife {
			return
		}
		ls.remove(oldest.key)
	}
}

func (ls *listings) remove(key listingKey) (l listing, found bool) {
	element, found := ls.byKey[key]
	if found {
		l = ls.byAge.Remove(element).(listing)
		ls.bytes -= l.bytes
		delete(ls.byKey, key)
	}
	return l, found
}
