package cli

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/agentvm/agentvm/internal/audit"
	"github.com/agentvm/agentvm/internal/sandbox/inventory"
	"github.com/agentvm/agentvm/internal/settings"
)

var errNoMatch = errors.New("no such container")

func lsCommand(load nodeLoader) *cobra.Command {
	list := func(node settings.Node) ([]inventory.Record, error) { return listNamed(node, newNamer(node)) }
	return listCommand(load, list, "List the sandboxes on this node", example{"Show each sandbox's status, policy and VM", "sudo agentvm ls"},
		"ID\tNAME\tNAMESPACE\tSTATUS\tPOLICY\tVMM\tVCPUS\tMEMORY\tBOOT\tPID\tAGE", func(r inventory.Record) []any {
			if r.Emulated {
				r.VMM += " (emulated)"
			}
			age := time.Since(r.Created).Round(time.Second)
			return []any{sandboxID(r.ID), r.Name, r.Namespace, r.Status, r.Policy, r.VMM, r.VCPUs, settings.Size(r.Memory), r.Boot, r.TaskPID, age}
		})
}

// scope returns the namespace in which a container's name is unique.
func scope(c audit.Identity) string { return cmp.Or(c.PodNamespace, c.Namespace) }

// pick returns the index of the container that has the given ID, name or ID prefix, each of which may follow "NAMESPACE/".
// If a name has been reused, the first container in the list wins.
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

// listNamed lists the sandboxes, and fills in the names that only their container engine knows.
func listNamed(node settings.Node, nameOf namer) ([]inventory.Record, error) {
	records, err := inventory.List(node)
	for i, r := range records {
		records[i].Name = nameOf(r.Identity())
	}
	return records, err
}

// listReadable lists the sandboxes whose records can be read. It returns an error only if there are none.
func listReadable(node settings.Node, nameOf namer) ([]inventory.Record, error) {
	records, err := listNamed(node, nameOf)
	if len(records) > 0 {
		return records, nil
	}
	return nil, err
}

// findSandbox finds a container that has not stopped.
func findSandbox(node settings.Node, asked string) (inventory.Record, error) {
	records, err := listReadable(node, newNamer(node))
	if err != nil {
		return inventory.Record{}, err
	}
	i, err := pick(mapSlice(records, inventory.Record.Identity), asked)
	if err != nil {
		return inventory.Record{}, fmt.Errorf("%w; `agentvm ls` lists those that run", err)
	}
	if !records[i].Alive() {
		return inventory.Record{}, fmt.Errorf("the container %s is %s", asked, records[i].Status)
	}
	return records[i], nil
}

// findTrail finds the audit log of a container, even a removed one. alive reports whether more records can still arrive.
func findTrail(node settings.Node, asked string) (trail audit.Trail, alive func() bool, err error) {
	nameOf := newNamer(node)
	records, err := listReadable(node, nameOf)
	trails, trailsErr := audit.List(node)
	if err := errors.Join(err, trailsErr); err != nil {
		return trail, nil, err
	}
	identities := mapSlice(records, inventory.Record.Identity)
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
		records, _ := inventory.List(node)
		return slices.ContainsFunc(records, func(r inventory.Record) bool {
			return r.Alive() && r.ID == found.Sandbox && r.Namespace == found.Namespace
		})
	}, nil
}
