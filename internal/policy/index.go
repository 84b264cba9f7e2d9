package policy

import (
	"net/netip"
	"slices"
	"strings"
)

// index finds a matching rule in a time that depends on the length of the name or address, and not on the number
// of rules.
type index struct {
	exact, below map[string][]*Rule
	// ranges is keyed by each prefix rounded down to a multiple of 4 bits, so at most 15 prefixes share a key.
	ranges map[netip.Prefix][]*Rule
	// lengths are the prefix lengths of the keys of ranges, longest first.
	lengths []int
}

func (x *index) add(r *Rule) {
	if x.ranges == nil {
		*x = index{exact: map[string][]*Rule{}, below: map[string][]*Rule{}, ranges: map[netip.Prefix][]*Rule{}}
	}
	switch {
	case r.below:
		x.below[r.name] = append(x.below[r.name], r)
	case r.name != "":
		x.exact[r.name] = append(x.exact[r.name], r)
	default:
		key := netip.PrefixFrom(r.prefix.Addr(), r.prefix.Bits()&^3).Masked()
		x.ranges[key] = append(x.ranges[key], r)
		if i, known := slices.BinarySearchFunc(x.lengths, key.Bits(), func(a, b int) int { return b - a }); !known {
			x.lengths = slices.Insert(x.lengths, i, key.Bits())
		}
	}
}

func (x *index) hasNames() bool { return len(x.exact)+len(x.below) > 0 }

// byName returns the most specific rule that matches the name and satisfies fits.
func (x *index) byName(name string, fits func(*Rule) bool) *Rule {
	if name == "" {
		return nil
	}
	found := first(x.exact[name], fits)
	for found == nil && name != "" {
		_, name, _ = strings.Cut(name, ".")
		found = first(x.below[name], fits)
	}
	return found
}

// byAddress returns a rule that contains the address and satisfies fits.
func (x *index) byAddress(addr netip.Addr, fits func(*Rule) bool) *Rule {
	for _, length := range x.lengths {
		if length > addr.BitLen() {
			continue
		}
		for _, r := range x.ranges[netip.PrefixFrom(addr, length).Masked()] {
			if r.prefix.Contains(addr) && fits(r) {
				return r
			}
		}
	}
	return nil
}

func first(rules []*Rule, fits func(*Rule) bool) *Rule {
	for _, r := range rules {
		if fits(r) {
			return r
		}
	}
	return nil
}
