package config

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"net/url"
	"path/filepath"
	"slices"
	"time"

	"github.com/agentvm/agentvm/internal/api/tokens"
	"github.com/agentvm/agentvm/internal/policy"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/stored"
)

// MinMemory is the smallest memory limit that a sandbox may request.
const MinMemory settings.Size = 128 << 20

func (s *Settings) check() error {
	if s.Version != 1 {
		return fmt.Errorf("version is %d, but this agentvm reads only 1", s.Version)
	}
	return cmp.Or(s.checkServer(), s.checkOffers(), s.checkTimes(), s.checkSizes(), s.checkTokens(), s.Rates.check(), s.Billing.check(), s.Node.check())
}

func (s *Settings) checkServer() error {
	if (s.TLSCert == "") != (s.TLSKey == "") {
		return errors.New("tls_cert and tls_key go together")
	}
	if !filepath.IsAbs(s.TokenDir) {
		return fmt.Errorf("token_dir is %q, but must be an absolute path", s.TokenDir)
	}
	if s.Limits.Connections < 1 {
		return errors.New("limits.connections must be 1 or more")
	}
	for _, origin := range s.Origins {
		if u, err := url.Parse(origin); err != nil || u.Host == "" || origin != u.Scheme+"://"+u.Host {
			return fmt.Errorf("origins has %q, but each must be like https://app.example, with no path", origin)
		}
	}
	return nil
}

// PolicyNames lists every policy that the settings name.
func (s *Settings) PolicyNames() []string {
	names := append([]string{s.WidestPolicy, s.Defaults.Policy}, s.Policies...)
	for token := range s.Tokens {
		names = append(names, s.Grant(token).Policies...)
	}
	slices.Sort(names)
	return slices.Compact(names)
}

func (s *Settings) checkOffers() error {
	for _, name := range s.PolicyNames() {
		if err := policy.CheckName(name); err != nil {
			return fmt.Errorf("a policy's name: %w", err)
		}
	}
	for name, ref := range s.Images {
		if name == "" || ref == "" {
			return fmt.Errorf("images has %q = %q, but needs a name and a reference", name, ref)
		}
	}
	for name := range s.Templates {
		if err := (stored.Ref{Name: name}).Check(); err != nil {
			return fmt.Errorf("templates: %w", err)
		}
	}
	_, knownTemplate := s.Templates[s.Defaults.Template]
	switch d := s.Defaults; {
	case d.Image != "" && d.Template != "":
		return errors.New("defaults has an image and a template: give only one")
	case d.Image != "" && s.Images[d.Image] == "":
		return fmt.Errorf("defaults.image is %q, but [images] has only %q", d.Image, slices.Sorted(maps.Keys(s.Images)))
	case d.Template != "" && !knownTemplate:
		return fmt.Errorf("defaults.template is %q, but there is no [templates.%s]", d.Template, d.Template)
	}
	return nil
}

func (s *Settings) checkTimes() error {
	for _, t := range []struct {
		key          string
		value, limit settings.Duration
		mayBeOff     bool
	}{
		{"limits.timeout", s.Limits.Timeout, 0, false},
		{"limits.expires_after", s.Limits.ExpiresAfter, 0, true},
		{"limits.lifetime", s.Limits.Lifetime, 0, true},
		{"limits.stall", s.Limits.Stall, 0, false},
		{"defaults.timeout", s.Defaults.Timeout, s.Limits.Timeout, false},
		{"defaults.expires_after", s.Defaults.ExpiresAfter, s.Limits.ExpiresAfter, s.Limits.ExpiresAfter == 0},
		{"defaults.idle_suspend", s.Defaults.IdleSuspend, 0, true},
		{"billing.interval", s.Billing.Interval, 0, false},
		{"billing.timeout", s.Billing.Timeout, 0, false},
	} {
		switch {
		case t.value == 0 && !t.mayBeOff:
			return fmt.Errorf("%s cannot be off with these settings", t.key)
		case t.value != 0 && t.value < settings.Duration(time.Second):
			return fmt.Errorf(`%s needs a unit, as in "90s"`, t.key)
		case t.limit != 0 && t.value > t.limit:
			return fmt.Errorf("%s is %s, which is over its limit of %s in [limits]", t.key, t.value, t.limit)
		}
	}
	if time.Duration(s.Defaults.ExpiresAfter)%time.Minute != 0 {
		return fmt.Errorf("defaults.expires_after is %s, but must be whole minutes", s.Defaults.ExpiresAfter)
	}
	return nil
}

func (s *Settings) checkSizes() error {
	type bounds struct{ value, least, most settings.Size }
	const unbounded = 1 << 60
	sizes := map[string]bounds{
		"limits.body":     {s.Limits.Body, 1 << 10, 1 << 30},
		"limits.file":     {s.Limits.File, 1 << 10, unbounded},
		"limits.output":   {s.Limits.Output, 1 << 10, 16 << 20},
		"limits.disk":     {cmp.Or(s.Limits.Disk, unbounded), 1 << 20, unbounded},
		"limits.memory":   {s.Limits.Memory, MinMemory, unbounded},
		"defaults.memory": {s.Defaults.Memory, MinMemory, s.Limits.Memory},
		"quota.memory":    {s.Quota.Memory, MinMemory, unbounded},
	}
	for name, t := range s.Templates {
		sizes["templates."+name+".memory"] = bounds{cmp.Or(t.Memory, MinMemory), MinMemory, s.Limits.Memory}
	}
	for name, t := range s.Tokens {
		sizes["tokens."+name+".memory"] = bounds{cmp.Or(t.Memory, MinMemory), MinMemory, unbounded}
	}
	for _, key := range slices.Sorted(maps.Keys(sizes)) {
		switch b := sizes[key]; {
		case b.value < b.least:
			return fmt.Errorf("%s is %d bytes, but must be at least %s", key, int64(b.value), b.least)
		case b.value > b.most:
			return fmt.Errorf("%s is %s, which is over the limit of %s", key, b.value, b.most)
		}
	}
	return nil
}

func (s *Settings) checkTokens() error {
	if s.Quota.Sandboxes < 0 || s.Quota.Requests < 1 {
		return errors.New("quota needs sandboxes of 0 or more, and requests of 1 or more")
	}
	for name := range s.Tokens {
		if err := tokens.CheckName(name); err != nil {
			return fmt.Errorf("tokens: %w", err)
		}
		grant := s.Grant(name)
		if grant.Sandboxes < 0 || grant.Requests < 1 {
			return fmt.Errorf("tokens.%s needs sandboxes of 0 or more, and requests of 1 or more", name)
		}
		for _, template := range grant.Templates {
			if _, ok := s.Templates[template]; !ok {
				return fmt.Errorf("tokens.%s.templates has %q, but there is no [templates.%s]", name, template, template)
			}
		}
	}
	return nil
}

func (b Billing) check() error {
	if (b.URL == "") != (b.SecretFile == "") {
		return errors.New("billing.url and billing.secret_file go together")
	}
	if b.URL == "" {
		return nil
	}
	// The webhook's response is not signed, so it must not cross a network without TLS.
	u, err := url.Parse(b.URL)
	if err != nil || u.Host == "" || u.Scheme != "https" && (u.Scheme != "http" || !IsLoopback(u.Hostname())) {
		return errors.New("billing.url must start with https://, or with http:// and a loopback address")
	}
	return nil
}

func (n Node) check() error {
	if n.Namespace == "" {
		return errors.New("node.namespace cannot be empty")
	}
	if _, err := netip.ParsePrefix(n.Subnet); err != nil && n.Subnet != "" {
		return fmt.Errorf("node.subnet is %q, but must be like 10.87.0.0/16", n.Subnet)
	}
	for _, resolver := range n.Resolvers {
		if _, err := netip.ParseAddr(resolver); err != nil {
			return fmt.Errorf("node.resolvers has %q, which is not an address", resolver)
		}
	}
	return nil
}

// IsLoopback reports whether only this machine can reach a host.
func IsLoopback(host string) bool {
	address, err := netip.ParseAddr(host)
	return host == "localhost" || err == nil && address.IsLoopback()
}
