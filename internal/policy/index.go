package policy

import (
	"net/netip"
	"strings"
)

// index finds a matching rule in a time that depends on the length of the name or address, and not on the number
// of rules.
type index struct {
	exact, below map[string][]*Rule
	// trie has a level for each bit. Node 0 is the root of IPv4, and node 1 that of IPv6.
	trie     []trieNode
	prefixes map[int32][]*Rule // by node
}

type trieNode struct {
	next     [2]int32
	hasRules bool
}

func (x *index) add(r *Rule) {
	if x.trie == nil {
		*x = index{exact: map[string][]*Rule{}, below: map[string][]*Rule{}, trie: make([]trieNode, 2), prefixes: map[int32][]*Rule{}}
	}
	switch {
	case r.below:
		x.below[r.name] = append(x.below[r.name], r)
	case r.name != "":
		x.exact[r.name] = append(x.exact[r.name], r)
	default:
		node, bytes := trieRoot(r.prefix.Addr()), r.prefix.Addr().AsSlice()
		for i := range r.prefix.Bits() {
			side := bit(bytes, i)
			if x.trie[node].next[side] == 0 {
				x.trie[node].next[side] = int32(len(x.trie))
				x.trie = append(x.trie, trieNode{})
			}
			node = x.trie[node].next[side]
		}
		x.trie[node].hasRules, x.prefixes[node] = true, append(x.prefixes[node], r)
	}
}

func trieRoot(addr netip.Addr) int32 {
	if addr.Is4() {
		return 0
	}
	return 1
}

func bit(bytes []byte, i int) byte { return bytes[i/8] >> (7 - i%8) & 1 }

func (x *index) hasNames() bool { return len(x.exact)+len(x.below) > 0 }

// byName returns the most specific rule for the name that fits.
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

// byAddress returns the most specific rule for the address that fits.
func (x *index) byAddress(addr netip.Addr, fits func(*Rule) bool) (found *Rule) {
	if !addr.IsValid() || x.trie == nil {
		return nil
	}
	all := addr.As16()
	bytes := all[16-addr.BitLen()/8:]
	for i, node := 0, trieRoot(addr); ; i++ {
		if x.trie[node].hasRules {
			if r := first(x.prefixes[node], fits); r != nil {
				found = r
			}
		}
		if i == addr.BitLen() {
			return found
		}
		if node = x.trie[node].next[bit(bytes, i)]; node == 0 {
			return found
		}
	}
}

func first(rules []*Rule, fits func(*Rule) bool) *Rule {
	for _, r := range rules {
		if fits(r) {
			return r
		}
	}
	return nil
}
