package openai

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/agentvm/agentvm/internal/usage"
)

type pricedAmounts struct {
	ContainerID string  `json:"container_id,omitempty"`
	Cost        float64 `json:"cost"`
	usage.Amounts
}

type usageObject struct {
	Object     string          `json:"object"`
	Token      string          `json:"token"`
	Since      int64           `json:"since"`
	Until      int64           `json:"until"`
	Currency   string          `json:"currency"`
	Total      pricedAmounts   `json:"total"`
	Containers []pricedAmounts `json:"containers"`
	Incomplete bool            `json:"incomplete,omitempty"`
}

func getUsage(c call) (any, error) {
	const latest = 1 << 33 // the year 2242, so that a time in milliseconds is refused
	query, err := readQuery(c, "since", "until")
	if err != nil {
		return nil, err
	}
	now, rates := time.Now().UTC(), c.account.Gate.Settings.Rates
	since, badSince := number("since", query.Get("since"), time.Date(now.Year(), now.Month(), 1, 0, 0, 0, 0, time.UTC).Unix(), 0, latest)
	until, badUntil := number("until", query.Get("until"), now.Unix()+1, 0, latest)
	if err := cmp.Or(badSince, badUntil); err != nil {
		return nil, err
	}
	if since >= until {
		return nil, invalid("since", "must be before until")
	}
	sums, complete, err := c.account.Usage(c.r.Context(), usage.Window{Since: time.Unix(since, 0), Until: time.Unix(until, 0)})
	o := usageObject{
		Object: "usage", Token: c.account.Token, Since: since, Until: until, Currency: rates.Currency,
		Containers: []pricedAmounts{}, Incomplete: !complete,
	}
	for _, id := range slices.Sorted(maps.Keys(sums)) {
		o.Containers = append(o.Containers, pricedAmounts{id, rates.Cost(*sums[id]), *sums[id]})
		o.Total.Add(*sums[id])
	}
	o.Total.Cost = rates.Cost(o.Total.Amounts)
	return o, err
}
