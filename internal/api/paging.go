package api

import (
	"cmp"
	"crypto/sha256"
	"slices"
	"sync"
	"time"
)

// page is OpenAI's list.
type page[T any] struct {
	Object    string  `json:"object"`
	Data      []T     `json:"data"`
	FirstID   *string `json:"first_id"`
	LastID    *string `json:"last_id"`
	HasMore   bool    `json:"has_more"`
	Truncated bool    `json:"truncated,omitempty"`
}

// position orders a list.
type position struct {
	created time.Time
	id      string
}

func (p position) compare(q position) int {
	return cmp.Or(p.created.Compare(q.created), cmp.Compare(p.id, q.id))
}

type listed interface{ position() position }

// cursors remembers where recent pages ended, for the client that deletes each item as it lists them.
type cursors struct {
	mu       sync.Mutex
	new, old map[[sha256.Size]byte]time.Time
}

func cursorKey(c call, id string) [sha256.Size]byte {
	return sha256.Sum256([]byte(c.account.Token + "/" + c.container() + "/" + id))
}

func (cs *cursors) keep(c call, p position) {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	if cs.new == nil || len(cs.new) >= 4096 {
		cs.old, cs.new = cs.new, map[[sha256.Size]byte]time.Time{}
	}
	cs.new[cursorKey(c, p.id)] = p.created
}

func (cs *cursors) find(c call, id string) (position, bool) {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	created, ok := cs.new[cursorKey(c, id)]
	if !ok {
		created, ok = cs.old[cursorKey(c, id)]
	}
	return position{created, id}, ok
}

// paginate returns the page of items that the query asks for.
func paginate[T listed](c call, cs *cursors, items []T) (page[T], error) {
	query := c.r.URL.Query()
	limit, err := number("limit", query.Get("limit"), 20, 1, 100)
	if err != nil {
		return page[T]{}, err
	}
	direction, ok := map[string]int{"": -1, "desc": -1, "asc": 1}[query.Get("order")]
	if !ok {
		return page[T]{}, invalid("order", "must be asc or desc")
	}
	if after := query.Get("after"); after != "" {
		from, known := cs.find(c, after)
		// Where the last page ended comes first, since a file moves when it is written.
		if i := slices.IndexFunc(items, func(item T) bool { return item.position().id == after }); i >= 0 && !known {
			from = items[i].position()
		} else if !known {
			return page[T]{}, invalid("after", "is %.80q, which is not in this list", after)
		}
		items = slices.DeleteFunc(items, func(item T) bool { return direction*item.position().compare(from) <= 0 })
	}
	slices.SortFunc(items, func(a, b T) int { return direction * a.position().compare(b.position()) })
	p := page[T]{Object: "list", Data: append([]T{}, items[:min(len(items), int(limit))]...), HasMore: len(items) > int(limit)}
	if len(p.Data) > 0 {
		last := p.Data[len(p.Data)-1].position()
		p.FirstID, p.LastID = new(p.Data[0].position().id), &last.id
		cs.keep(c, last)
	}
	return p, nil
}
