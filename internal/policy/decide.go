package policy

import (
	"cmp"
	"net/netip"
	"slices"
	"strconv"
)

// Stack is a sandbox's policies, from the node's down to the container's. It allows only what every layer allows.
type Stack struct {
	Layers []*Policy
	// Imposed names the layers that a pod's author cannot drop.
	Imposed []string
	Place   Place
}

// Target is where a guest wants to go. The name or the address may be unknown, and some protocols have no port.
type Target struct {
	Name string
	Addr netip.Addr
	Port uint16
}

func (t Target) String() string {
	switch {
	case t.Name != "":
		return t.Name + ":" + strconv.Itoa(int(t.Port))
	case t.Port == 0:
		return t.Addr.String()
	}
	return netip.AddrPortFrom(t.Addr, t.Port).String()
}

// Decision is a verdict, and the rule behind it.
type Decision struct {
	Allow bool
	Rule  string
	// Final marks an explicit denial, which no other name for the same address can lift.
	Final bool
}

// Verdict returns the decision as the audit log spells it.
func (d Decision) Verdict() string {
	if d.Allow {
		return "allow"
	}
	return "deny"
}

// all combines the layers' decisions. It returns the first final denial, else the first denial, else the last approval.
func (s *Stack) all(decide func(*Policy) Decision) Decision {
	result := Decision{Allow: len(s.Layers) > 0, Rule: "no policy is in force"}
	for _, p := range s.Layers {
		d := decide(p)
		if d.Final {
			return d
		}
		if result.Allow {
			result = d
		}
	}
	return result
}

// Decide judges a connection.
func (s *Stack) Decide(t Target) Decision {
	t.Addr = Canonical(t.Addr)
	if t.Addr.IsValid() && isForbidden(t.Addr) {
		return Decision{Rule: "built in: link-local, metadata, loopback and multicast addresses are never allowed", Final: true}
	}
	offInternet := s.Place.offInternet(t.Addr)
	// A pod's author could swap the pod's policy for public anyway, so a host alias gains them nothing there. In the imposed
	// layers, an alias must not open an address.
	byPod := s.Place.Hosts.ByPod && s.Place.Hosts.Has(t.Name, t.Addr)
	return s.all(func(p *Policy) Decision {
		return p.decide(t, offInternet, &s.Place, byPod && slices.Contains(s.Imposed, p.Name))
	})
}

// decide applies one layer. If fromHostAlias is set, the target's name can deny the connection but not allow it.
func (p *Policy) decide(t Target, offInternet string, place *Place, fromHostAlias bool) Decision {
	fits := func(r *Rule) bool { return r.hasPort(t.Port) }
	if r := cmp.Or(p.deny.byName(t.Name, fits), p.deny.byAddress(t.Addr, fits)); r != nil {
		return Decision{Rule: r.label, Final: true}
	}
	named := p.allow.byName(t.Name, fits)
	if named != nil && !fromHostAlias && (offInternet == "" || p.narrows) {
		return Decision{Allow: true, Rule: named.label}
	}
	if r := p.allow.byAddress(t.Addr, fits); r != nil {
		return Decision{Allow: true, Rule: r.label}
	}
	switch {
	case p.scope != nil && (offInternet == "" || p.scope.scope == Open || place.isNear(t)):
		return Decision{Allow: true, Rule: p.scope.label}
	case named != nil && fromHostAlias:
		return Decision{Rule: p.Name + ": " + t.Addr.String() + " is from the pod's hostAliases, so only an address rule opens it"}
	case p.scope != nil || named != nil:
		return Decision{Rule: p.Name + ": " + t.Addr.String() + " is " + offInternet + ", which only an address rule opens"}
	}
	return Decision{Rule: p.noMatch}
}

// DecideAny judges a connection to an address that the guest has looked up under some names, latest first. It also
// returns the name that the decision is about, if any.
func (s *Stack) DecideAny(addr netip.Addr, port uint16, names []string) (Decision, string) {
	best, about := s.Decide(Target{Addr: addr, Port: port}), ""
	for _, name := range names {
		d := s.Decide(Target{name, addr, port})
		if d.Final {
			return d, name
		}
		if about == "" || d.Allow && !best.Allow {
			best, about = d, name
		}
	}
	return best, about
}

// Lookup judges a DNS query. A name may be looked up if some port of it is allowed.
func (s *Stack) Lookup(name string) Decision {
	return s.all(func(p *Policy) Decision {
		if r := p.deny.byName(name, func(r *Rule) bool { return r.low <= 1 && r.hasPort(65535) }); r != nil {
			return Decision{Rule: r.label, Final: true}
		}
		if r := cmp.Or(p.allow.byName(name, func(*Rule) bool { return true }), p.scope); r != nil {
			return Decision{Allow: true, Rule: r.label}
		}
		return Decision{Rule: p.noMatch}
	})
}

func (s *Stack) some(has func(*Policy) bool) bool { return slices.ContainsFunc(s.Layers, has) }

// AllowsNames reports whether a name can allow a connection that its address alone does not.
func (s *Stack) AllowsNames() bool { return s.some(func(p *Policy) bool { return p.allow.hasNames() }) }

// Inspects reports whether the gateway must read the name even on a connection to an allowed address.
func (s *Stack) Inspects() bool {
	return s.some(func(p *Policy) bool { return p.deny.hasNames() || len(p.Credentials)+len(p.Rewrite) > 0 })
}

// FiltersLookups reports whether any DNS query could be denied or changed.
func (s *Stack) FiltersLookups() bool {
	return s.some(func(p *Policy) bool { return p.scope == nil || p.deny.hasNames() || len(p.Rewrite) > 0 })
}

// DependsOnResolvers reports whether a resolver that lies could get the guest further, or choose where a credential goes.
func (s *Stack) DependsOnResolvers() bool {
	return s.some(func(p *Policy) bool { return p.scope == nil && p.allow.hasNames() || len(p.Credentials) > 0 })
}

// IsWebPort reports whether the gateway reads the SNI or Host on a port: 80, 443, and the ports of credentials' hosts.
func (s *Stack) IsWebPort(port uint16) bool {
	return port == HTTPPort || port == TLSPort || slices.ContainsFunc(s.Credentials(), func(c *Credential) bool {
		return slices.ContainsFunc(c.hosts, func(r Rule) bool { return r.hasPort(port) })
	})
}

// Rewrite returns the name or address to resolve in place of a name.
func (s *Stack) Rewrite(name string) string {
	for _, p := range slices.Backward(s.Layers) {
		if to, ok := p.Rewrite[name]; ok {
			return to
		}
	}
	return name
}

// Credentials lists the credentials of every layer. If two share an ID, the layer nearer the container wins.
func (s *Stack) Credentials() (all []*Credential) {
	for _, p := range slices.Backward(s.Layers) {
		for _, c := range p.Credentials {
			if !slices.ContainsFunc(all, func(other *Credential) bool { return other.ID() == c.ID() }) {
				all = append(all, c)
			}
		}
	}
	return all
}

func (s *Stack) union(of func(*Policy) []string) (all []string) {
	for _, p := range s.Layers {
		all = append(all, of(p)...)
	}
	slices.Sort(all)
	return slices.Compact(all)
}

// Trust lists the files of extra roots for upstream servers.
func (s *Stack) Trust() []string { return s.union(func(p *Policy) []string { return p.Trust }) }

// Protect lists the paths that any layer protects.
func (s *Stack) Protect() []string { return s.union(func(p *Policy) []string { return p.Protect }) }

// Capture reports whether any layer asks for a packet capture.
func (s *Stack) Capture() bool { return s.some(func(p *Policy) bool { return p.Capture }) }

// Limits returns the strictest of the layers' limits.
func (s *Stack) Limits() (l Limits) {
	for _, p := range s.Layers {
		l.BytesPerSecond = lower(l.BytesPerSecond, p.Limits.BytesPerSecond)
		l.ConnectionsPerSecond = lower(l.ConnectionsPerSecond, p.Limits.ConnectionsPerSecond)
	}
	return l
}

func lower[T uint64 | float64](a, b T) T { return min(cmp.Or(a, b), cmp.Or(b, a)) }
