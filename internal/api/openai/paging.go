package openai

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

// pageQuery is the page that a request asks for.
type pageQuery struct {
	limit int
	// direction is 1 for the oldest first, and otherwise -1.
	direction int
	after     string
}

// readPageQuery refuses all but the parameters of paging and the list's filters.
func readPageQuery(c call, filters ...string) (pageQuery, error) {
	query, err := readQuery(c, append(filters, "limit", "order", "after")...)
	if err != nil {
		return pageQuery{}, err
	}
	limit, err := number("limit", query.Get("limit"), 20, 1, 100)
	if err != nil {
		return pageQuery{}, err
	}
	direction, ok := map[string]int{"": -1, "desc": -1, "asc": 1}[query.Get("order")]
	if !ok {
		return pageQuery{}, invalid("order", "must be asc or desc")
	}
	return pageQuery{int(limit), direction, query.Get("after")}, nil
}

// remaining sorts the items, and leaves out those of earlier pages.
func remaining[T listed](c call, cs *cursors, q pageQuery, items []T) ([]T, error) {
	if q.after != "" {
		from, known := cs.find(c, q.after)
		// Where the last page ended comes first, since a file moves when it is written.
		if i := slices.IndexFunc(items, func(item T) bool { return item.position().id == q.after }); i >= 0 && !known {
			from = items[i].position()
		} else if !known {
			return nil, invalid("after", "is %.80q, which is not in this list", q.after)
		}
		items = slices.DeleteFunc(items, func(item T) bool { return q.direction*item.position().compare(from) <= 0 })
	}
	slices.SortFunc(items, func(a, b T) int { return q.direction * a.position().compare(b.position()) })
	return items, nil
}

// firstPage cuts a page from the remaining items.
func firstPage[T listed](c call, cs *cursors, q pageQuery, items []T) page[T] {
	p := page[T]{Object: "list", Data: append([]T{}, items[:min(len(items), q.limit)]...), HasMore: len(items) > q.limit}
	if len(p.Data) > 0 {
		last := p.Data[len(p.Data)-1].position()
		p.FirstID, p.LastID = new(p.Data[0].position().id), &last.id
		cs.keep(c, last)
	}
	return p
}
