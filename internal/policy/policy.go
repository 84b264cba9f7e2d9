// Package policy reads egress policies, and decides what a stack of them allows. docs/policies.md has the format.
package policy

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"time"
)

// The built-in policies. Public and Open are also scopes that an allow list can name.
const (
	None   = "none"
	Public = "public"
	Open   = "open"
)

// The ports whose traffic the gateway can always parse.
const (
	DNSPort  = 53
	HTTPPort = 80
	TLSPort  = 443
)

// Policy is a parsed policy file, a built-in policy, or a narrowing list.
type Policy struct {
	Name string
	// Rewrite maps a name to the name or address that is resolved in its place.
	Rewrite     map[string]string
	Credentials []*Credential
	Trust       []string
	Protect     []string
	Hide        []string
	Capture     bool
	Limits      Limits
	Namespaces  []string

	source      string
	allow, deny index
	scope       *Rule // the widest scope in the allow list
	// narrows marks a list that only restricts other layers, so its names may lead to private addresses without an address rule.
	narrows bool
	noMatch string
}

// Limits are a policy's rate limits. Zero means no limit.
type Limits struct {
	BytesPerSecond       uint64
	ConnectionsPerSecond float64
}

// Credential describes a secret that the gateway substitutes for the guest's placeholder.
type Credential struct {
	// Env is the variable that holds the placeholder. It is empty for AWS keys.
	Env string
	// Exactly one of File and Command supplies the secret.
	File    string
	Command []string
	Refresh time.Duration
	// Optional leaves the credential out if its file or program does not exist.
	Optional bool

	AWS      bool
	Profile  string
	Services []string

	Methods, Paths []string
	hosts          []Rule
}

// ID names a credential within a sandbox.
func (c *Credential) ID() string {
	if c.AWS {
		return "aws"
	}
	return c.Env
}

// IsFor reports whether the credential may go to a host.
func (c *Credential) IsFor(name string, port uint16) bool {
	return slices.ContainsFunc(c.hosts, func(r Rule) bool { return r.hasName(name) && r.hasPort(port) })
}

func newPolicy(name, source string) *Policy {
	return &Policy{Name: name, source: source, noMatch: name + ": no allow rule matches"}
}

func (p *Policy) addAllow(r Rule, label string) {
	r.label = p.Name + ": " + label
	switch {
	case r.scope != "":
		if p.scope == nil || r.scope == Open {
			p.scope = &r
		}
	case r.low == 0 && !r.prefix.IsValid():
		for _, port := range []uint16{HTTPPort, TLSPort} {
			web := r
			web.low, web.high = port, port
			p.allow.add(&web)
		}
	default:
		p.allow.add(&r)
	}
}

// Narrowing parses a comma-separated list of destinations, which restricts other layers. An empty list allows nothing.
func Narrowing(name, list string) (*Policy, error) {
	p := newPolicy(name, list)
	p.narrows = true
	for text := range strings.SplitSeq(list, ",") {
		if strings.TrimSpace(text) == "" {
			continue
		}
		r, err := ParseRule(text)
		if err != nil {
			return nil, err
		}
		p.addAllow(r, "allow "+r.String())
	}
	return p, nil
}

func builtIn(name string) *Policy {
	p := newPolicy(name, "")
	if name != None {
		p.addAllow(Rule{scope: name}, "built in")
	}
	return p
}

// IsBuiltIn reports whether a name belongs to a built-in policy.
func IsBuiltIn(name string) bool { return name == None || name == Public || name == Open }

// encoded is a policy's JSON form. It carries the source text, which the receiving process parses again.
type encoded struct {
	Name    string
	Source  []byte
	Narrows bool
}

// MarshalJSON implements json.Marshaler.
func (p *Policy) MarshalJSON() ([]byte, error) {
	return json.Marshal(encoded{p.Name, []byte(p.source), p.narrows})
}

// UnmarshalJSON implements json.Unmarshaler.
func (p *Policy) UnmarshalJSON(data []byte) error {
	var e encoded
	err := json.Unmarshal(data, &e)
	var parsed *Policy
	switch {
	case err != nil:
	case e.Narrows:
		parsed, err = Narrowing(e.Name, string(e.Source))
	case IsBuiltIn(e.Name):
		parsed = builtIn(e.Name)
	default:
		parsed, err = Parse(e.Name, e.Source)
	}
	if err != nil {
		return fmt.Errorf("policy %s: %w", e.Name, err)
	}
	*p = *parsed
	return nil
}
