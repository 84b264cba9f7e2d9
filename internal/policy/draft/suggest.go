// Package draft writes the first draft of a policy, from a ready-made policy or from a container's audit log.
package draft

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/agentvm/agentvm/internal/audit"
	"github.com/agentvm/agentvm/internal/policy"
)

// Run collects the destinations in one container's audit records.
type Run struct {
	// Place decides which addresses need an address rule beside their name.
	Place policy.Place

	allowed, denied, resolved, reached, credentials set
	dropped                                         uint64
	// waiting maps each address to the names that resolved to it and have had no connection since.
	waiting map[netip.Addr][]string
}

type set map[string]bool

func (s *set) add(item string) {
	if *s == nil {
		*s = set{}
	}
	(*s)[item] = true
}

func (s set) sorted() []string { return slices.Sorted(maps.Keys(s)) }

// Add processes one record. Targets come from the guest, so a target that does not parse as a single host is ignored.
func (run *Run) Add(r audit.Record) {
	run.dropped += r.Count
	rule, err := policy.ParseRule(r.Target)
	target, single := rule.Target()
	switch {
	case err != nil || !single:
	case r.Event == audit.Credential && r.Verdict == audit.Allow:
		id, _, _ := strings.Cut(r.Detail, " ")
		run.credentials.add(id + " at " + rule.String())
	case r.Event != audit.Lookup && r.Event != audit.Connect:
	case r.Verdict != audit.Allow:
		run.denied.add(rule.String())
	case r.Event == audit.Lookup:
		if len(r.Answers) > 0 || !strings.HasPrefix(r.Detail, "A") {
			run.resolved.add(target.Name)
		}
		if run.waiting == nil {
			run.waiting = map[netip.Addr][]string{}
		}
		for _, addr := range r.Answers {
			if !slices.Contains(run.waiting[addr], target.Name) {
				run.waiting[addr] = append(run.waiting[addr], target.Name)
			}
		}
	default:
		run.connected(target, r.Address)
	}
}

func (run *Run) connected(target policy.Target, addr netip.Addr) {
	run.allowed.add(target.String())
	if target.Name == "" {
		return
	}
	if addr.IsValid() && !run.Place.OnInternet(addr) {
		run.allowed.add(netip.AddrPortFrom(addr, target.Port).String())
	}
	// An unproxied connection is logged under the latest name of its address. If that name has already had a connection, this
	// connection is probably for an earlier name.
	run.reached.add(target.Name)
	waiting := run.waiting[addr]
	if len(waiting) > 0 && !slices.Contains(waiting, target.Name) {
		target.Name = waiting[len(waiting)-1]
		run.allowed.add(target.String())
	}
	run.reached.add(target.Name)
	for addr, names := range run.waiting {
		run.waiting[addr] = slices.DeleteFunc(names, func(name string) bool { return name == target.Name })
		if len(run.waiting[addr]) == 0 {
			delete(run.waiting, addr)
		}
	}
}

// Policy returns the narrowest policy that allows everything that the run reached.
func (run *Run) Policy() string {
	notes := map[string]string{}
	for name := range run.resolved {
		if entry := fmt.Sprint(name, ":", policy.DNSPort); name != "" && !run.reached[name] {
			run.allowed.add(entry)
			notes[entry] = "  # only looked up"
		}
	}
	var text strings.Builder
	text.WriteString("version: 1\nallow:")
	if len(run.allowed) == 0 {
		text.WriteString(" []")
	}
	for _, entry := range run.allowed.sorted() {
		if _, err := netip.ParseAddr(entry); err == nil {
			notes[entry] = "  # reached by a protocol without ports, so this opens all of them"
		}
		fmt.Fprintf(&text, "\n  - %q%s", entry, notes[entry])
	}
	text.WriteString("\n")
	comment := func(title string, items set) {
		if len(items) > 0 {
			fmt.Fprintf(&text, "# %s\n#   %s\n", title, strings.Join(items.sorted(), "\n#   "))
		}
	}
	comment("Denied in that run, and left out:", run.denied)
	comment("Credentials that it used, which you must add:", run.credentials)
	if run.dropped > 0 {
		fmt.Fprintf(&text, "# %d records were lost, so the list may be incomplete.\n", run.dropped)
	}
	return text.String()
}
