package cli

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/agentvm/agentvm/internal/audit"
	"github.com/agentvm/agentvm/internal/usage"
)

// usageSum is the usage of a sandbox, a namespace or a token.
type usageSum struct {
	Sandbox      string    `json:"sandbox,omitempty"`
	Namespace    string    `json:"namespace,omitempty"`
	Name         string    `json:"name,omitempty"`
	PodNamespace string    `json:"pod_namespace,omitempty"`
	Token        string    `json:"token,omitempty"`
	Start        time.Time `json:"start"`
	End          time.Time `json:"end"`
	usage.Amounts
	Cost     *float64 `json:"cost,omitempty"`
	Currency string   `json:"currency,omitempty"`
}

func sumOf(r usage.Record, token string) usageSum {
	return usageSum{r.Sandbox, r.Namespace, r.Name, r.PodNamespace, token, r.Start, r.End, r.Amounts, nil, ""}
}

func (s usageSum) identity() audit.Identity {
	return audit.Identity{Sandbox: s.Sandbox, Namespace: s.Namespace, Name: s.Name, PodNamespace: s.PodNamespace}
}

// usageSums holds the total for each identity.
type usageSums map[audit.Identity]usageSum

func (sums usageSums) add(s usageSum) { sums.addTo(s.identity(), s) }

func (sums usageSums) addTo(key audit.Identity, s usageSum) {
	if before, ok := sums[key]; ok {
		s.Add(before.Amounts)
		if before.Start.Before(s.Start) {
			s.Start = before.Start
		}
		if before.End.After(s.End) {
			s.End = before.End
		}
	}
	sums[key] = s
}

func (sums usageSums) oldestFirst() []usageSum {
	return slices.SortedFunc(maps.Values(sums), func(a, b usageSum) int {
		return cmp.Or(a.Start.Compare(b.Start), cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.PodNamespace, b.PodNamespace),
			cmp.Compare(a.Sandbox, b.Sandbox), cmp.Compare(a.Token, b.Token))
	})
}

func (sums usageSums) byNamespace() []usageSum {
	merged := usageSums{}
	for _, s := range sums.oldestFirst() {
		s.Sandbox, s.Name, s.Token = "", "", ""
		merged.add(s)
	}
	return merged.oldestFirst()
}

// byToken omits containers that were not created through the API.
func (sums usageSums) byToken() []usageSum {
	merged := usageSums{}
	for _, s := range sums.oldestFirst() {
		if s.Token != "" {
			merged.addTo(audit.Identity{Name: s.Token}, usageSum{Token: s.Token, Start: s.Start, End: s.End, Amounts: s.Amounts})
		}
	}
	return merged.oldestFirst()
}

// pick finds a container. If a name has been reused, the most recent container wins.
func (sums usageSums) pick(asked string) (audit.Identity, error) {
	identities := slices.SortedFunc(maps.Keys(sums), func(a, b audit.Identity) int { return sums[b].End.Compare(sums[a].End) })
	i, err := pick(identities, asked)
	if errors.Is(err, errNoMatch) {
		err = fmt.Errorf("%w, or it has no usage in that time", err)
	}
	if err != nil {
		return audit.Identity{}, err
	}
	return identities[i], nil
}
