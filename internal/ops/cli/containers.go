package cli

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/agentvm/agentvm/internal/audit"
	"github.com/agentvm/agentvm/internal/sandbox"
	"github.com/agentvm/agentvm/internal/settings"
)

var errNoMatch = errors.New("no such container")

// scope is the namespace that a name is unique in.
func scope(c audit.Identity) string { return cmp.Or(c.PodNamespace, c.Namespace) }

// pick finds a container by its ID, its name or the start of its ID, each of which may follow "NAMESPACE/". A name
// that has been used again means the first in the list.
func pick(all []audit.Identity, asked string) (int, error) {
	namespace, word, qualified := strings.Cut(asked, "/")
	if !qualified {
		word = asked
	}
	for kind, matches := range []func(audit.Identity) bool{
		func(c audit.Identity) bool { return c.Sandbox == word },
		func(c audit.Identity) bool { return c.Name == word },
		func(c audit.Identity) bool { return strings.HasPrefix(c.Sandbox, word) },
	} {
		const byName = 1
		found := -1
		for i, c := range all {
			switch {
			case word == "" || !matches(c) || qualified && c.Namespace != namespace && scope(c) != namespace:
			case found < 0:
				found = i
			case c.Namespace != all[found].Namespace || scope(c) != scope(all[found]) || kind != byName && c.Sandbox != all[found].Sandbox:
				return -1, fmt.Errorf("%q could be %s/%s or %s/%s", asked, scope(all[found]), all[found].Sandbox, scope(c), c.Sandbox)
			}
		}
		if found >= 0 {
			return found, nil
		}
	}
	return -1, fmt.Errorf("%w: %q", errNoMatch, asked)
}

// shortID shortens an ID that is a hash, for a table.
func shortID(id string) string {
	const hashLength, shortLength = 64, 12
	if len(id) == hashLength {
		return id[:shortLength]
	}
	return id
}

// listNamed is sandbox.List, with the names that only a container's engine knows.
func listNamed(node settings.Node, nameOf namer) ([]sandbox.Record, error) {
	records, err := sandbox.List(node)
	for i, r := range records {
		records[i].Name = nameOf(r.Identity())
	}
	return records, err
}

// listReadable lists the sandboxes that can be read. One that cannot is reported only if there are no others.
func listReadable(node settings.Node, nameOf namer) (records []sandbox.Record, identities []audit.Identity, err error) {
	if records, err = listNamed(node, nameOf); len(records) > 0 {
		err = nil
	}
	for _, r := range records {
		identities = append(identities, r.Identity())
	}
	return records, identities, err
}

func findSandbox(node settings.Node, asked string) (sandbox.Record, error) {
	records, identities, err := listReadable(node, newNamer(node))
	if err != nil {
		return sandbox.Record{}, err
	}
	i, err := pick(identities, asked)
	if err != nil {
		return sandbox.Record{}, fmt.Errorf("%w; `agentvm ls` lists those that run", err)
	}
	if !records[i].Alive() {
		return sandbox.Record{}, fmt.Errorf("the container %s is %s", asked, records[i].Status)
	}
	return records[i], nil
}

// findTrail also finds containers that are gone. alive says whether more records can come.
func findTrail(node settings.Node, asked string) (trail audit.Trail, alive func() bool, err error) {
	nameOf := newNamer(node)
	_, identities, err := listReadable(node, nameOf)
	trails, trailsErr := audit.List(node)
	if err := errors.Join(err, trailsErr); err != nil {
		return trail, nil, err
	}
	for _, t := range trails {
		t.Name = nameOf(t.Identity)
		identities = append(identities, t.Identity)
	}
	i, err := pick(identities, asked)
	if errors.Is(err, errNoMatch) {
		err = fmt.Errorf("%w, or it ended without an audit record", err)
	}
	if err != nil {
		return trail, nil, err
	}
	found := identities[i]
	return audit.TrailOf(node, found), func() bool {
		records, _ := sandbox.List(node)
		return slices.ContainsFunc(records, func(r sandbox.Record) bool {
			return r.Alive() && r.ID == found.Sandbox && r.Namespace == found.Namespace
		})
	}, nil
}
