package openai

import (
	"cmp"
	"crypto/sha256"
	"slices"
	"time"
)

const maxCursors = 8192

// page is OpenAI's list format.
type page[T any] struct {
	Object    string  `json:"object"`
	Data      []T     `json:"data"`
	FirstID   *string `json:"first_id"`
	LastID    *string `json:"last_id"`
	HasMore   bool    `json:"has_more"`
	Truncated bool    `json:"truncated,omitempty"`
}

// position is an item's sort key. Each type that can be listed embeds it.
type position struct {
	created time.Time
	id      string
}

func (p position) compare(q position) int {
	return cmp.Or(p.created.Compare(q.created), cmp.Compare(p.id, q.id))
}

func (p position) sortKey() position { return p }

// cursor identifies the last item of a page, within one token's list. It is a hash because a file's ID can be long.
type cursor [sha256.Size]byte

func (c call) cursor(id string) cursor {
	return sha256.Sum256([]byte(c.account.Token + "/" + c.container() + "/" + id))
}

// pageQuery is the page that a request asks for.
type pageQuery struct {
	limit int
	// direction is 1 for oldest first, and -1 for newest first.
	direction int
	after     string
}

// readPageQuery accepts only the paging parameters and the given filters.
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

// remaining sorts the items, and drops those that earlier pages have covered.
func remaining[T interface{ sortKey() position }](c call, cursors *cache[cursor, position], q pageQuery, items []T) ([]T, error) {
	if q.after != "" {
		from, known := cursors.get(c.cursor(q.after), false)
		// Prefer the remembered position to the item's current position, because a file moves in the order when it is written.
		if i := slices.IndexFunc(items, func(item T) bool { return item.sortKey().id == q.after }); i >= 0 && !known {
			from = items[i].sortKey()
		} else if !known {
			return nil, invalid("after", "is %.80q, which is not in this list", q.after)
		}
		items = slices.DeleteFunc(items, func(item T) bool { return q.direction*item.sortKey().compare(from) <= 0 })
	}
	slices.SortFunc(items, func(a, b T) int { return q.direction * a.sortKey().compare(b.sortKey()) })
	return items, nil
}

// firstPage cuts a page from the remaining items.
func firstPage[T interface{ sortKey() position }](c call, cursors *cache[cursor, position], q pageQuery, items []T) page[T] {
	p := page[T]{Object: "list", Data: append([]T{}, items[:min(len(items), q.limit)]...), HasMore: len(items) > q.limit}
	if len(p.Data) > 0 {
		last := p.Data[len(p.Data)-1].sortKey()
		p.FirstID, p.LastID = new(p.Data[0].sortKey().id), &last.id
		cursors.put(c.cursor(last.id), last, 1)
	}
	return p
}
