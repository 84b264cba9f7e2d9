package policy

import (
	"errors"
	"fmt"
	"net/netip"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"
)

const (
	formatVersion = "1"
	// MaxSize is the size limit of a policy file.
	MaxSize = 1 << 20
	// ProtectGit is the entry of protect that covers every file that makes the host's git run code.
	ProtectGit = "git"

	defaultRefresh = 5 * time.Minute
)

// Parse reads a policy file. Errors give the line.
func Parse(name string, content []byte) (*Policy, error) {
	if len(content) > MaxSize {
		return nil, errors.New("it is over the limit of 1 MiB")
	}
	root, err := parseYAML(content)
	if err != nil {
		return nil, err
	}
	p := newPolicy(name, string(content))
	var version string
	err = fields(root, map[string]reader{
		"version":     into(&version, matching(formatVersion, "a version that this release reads: 1")),
		"allow":       list(text(p.readAllow)),
		"deny":        list(text(p.readDeny)),
		"rewrite":     func(n *yaml.Node) error { return pairs(n, p.readRewrite) },
		"credentials": list(p.readCredential),
		"trust":       allInto(&p.Trust, absolutePath),
		"protect":     allInto(&p.Protect, protectEntry),
		"hide":        allInto(&p.Hide, hideEntry),
		"capture":     into(&p.Capture, parseBool),
		"namespaces":  allInto(&p.Namespaces, lowered(matching(`\*|[a-z0-9-]{1,63}`, "a Kubernetes namespace"))),
		"limits": func(n *yaml.Node) error {
			return fields(n, map[string]reader{
				"bandwidth":       into(&p.Limits.BytesPerSecond, parseBandwidth),
				"new_connections": into(&p.Limits.ConnectionsPerSecond, parseRate),
			})
		},
	})
	if err == nil && version == "" {
		err = at(root, errors.New("`version: 1` is missing"))
	}
	if err != nil {
		return nil, err
	}
	return p, nil
}

func (p *Policy) readAllow(value string, line int) error {
	r, err := ParseRule(value)
	if err == nil && r.prefix.IsSingleIP() && isForbidden(r.prefix.Addr()) {
		err = fmt.Errorf("%q: link-local, metadata, loopback and multicast addresses can never be allowed", value)
	}
	if err == nil {
		p.addAllow(r, fmt.Sprintf("allow %s (line %d)", r, line))
	}
	return err
}

func (p *Policy) readDeny(value string, line int) error {
	r, err := ParseRule(value)
	if err == nil && r.scope != "" {
		err = fmt.Errorf("%s can only be allowed: whatever is not allowed is denied", r.scope)
	}
	if err == nil {
		r.label = fmt.Sprintf("%s: deny %s (line %d)", p.Name, r, line)
		p.deny.add(&r)
	}
	return err
}

func (p *Policy) readRewrite(from string, to *yaml.Node) error {
	name, err := parseName(from)
	if err != nil {
		return fmt.Errorf("%q: a rewrite is from one plain name", from)
	}
	if p.Rewrite == nil {
		p.Rewrite = map[string]string{}
	}
	return text(func(value string, _ int) (err error) {
		if addr, err := netip.ParseAddr(value); err == nil {
			p.Rewrite[name] = Canonical(addr).String()
			return nil
		}
		if p.Rewrite[name], err = parseName(value); err != nil || looksLikeAddress(value) {
			return fmt.Errorf("%q: a rewrite is to one name or address, without a port", value)
		}
		return nil
	})(to)
}

func (p *Policy) readCredential(n *yaml.Node) error {
	c := &Credential{Refresh: defaultRefresh}
	file, command := into(&c.File, absolutePath), commandInto(&c.Command)
	var lines []int
	if err := fields(n, map[string]reader{
		"env":  into(&c.Env, matching(`[A-Za-z_][A-Za-z0-9_]*`, "the name of a variable")),
		"file": file, "command": command,
		"refresh":  into(&c.Refresh, parseRefresh),
		"optional": into(&c.Optional, parseBool),
		"methods": allInto(&c.Methods, func(value string) (string, error) {
			return matching(`[A-Z]+`, "an HTTP method")(strings.ToUpper(value))
		}),
		"paths":    allInto(&c.Paths, matching(`/[^?#\s]*`, "a path that starts with / and has no query")),
		"services": allInto(&c.Services, lowered(matching(`[a-z0-9.-]+`, "an AWS service's signing name"))),
		"aws": func(n *yaml.Node) error {
			c.AWS = true
			return fields(n, map[string]reader{"file": file, "command": command, "profile": into(&c.Profile, matching(`.+`, "a profile"))})
		},
		"hosts": list(text(func(value string, line int) error {
			r, err := credentialHost(value)
			c.hosts, lines = append(c.hosts, r), append(lines, line)
			return err
		})),
	}); err != nil {
		return err
	}
	// Refuse an empty list, which would otherwise mean no restriction.
	if err := pairs(n, func(key string, value *yaml.Node) error {
		if value := resolve(value); slices.Contains([]string{"methods", "paths", "services"}, key) && len(value.Content) == 0 && value.Tag != "!!str" {
			return fmt.Errorf("%s is empty: list some, or leave it out to allow all", key)
		}
		return nil
	}); err != nil {
		return err
	}
	switch {
	case c.AWS == (c.Env != ""):
		return errors.New("a credential needs one of env and aws")
	case (c.File == "") == (len(c.Command) == 0):
		return errors.New("a credential needs one of file and command")
	case len(c.hosts) == 0:
		return errors.New("a credential needs hosts")
	case !c.AWS && len(c.Services) > 0:
		return errors.New("services applies only to an aws credential")
	case slices.ContainsFunc(p.Credentials, func(other *Credential) bool { return other.ID() == c.ID() }):
		return fmt.Errorf("there is already a credential %s", c.ID())
	}
	for i, r := range c.hosts {
		p.addAllow(r, fmt.Sprintf("host %s of the credential %s (line %d)", r, c.ID(), lines[i]))
	}
	p.Credentials = append(p.Credentials, c)
	return nil
}

func credentialHost(value string) (Rule, error) {
	r, err := ParseRule(value)
	if r.low == 0 {
		r.low, r.high = TLSPort, TLSPort
	}
	switch {
	case err != nil:
	case r.name == "":
		err = fmt.Errorf("%q: a credential goes to a host name, which its certificate is checked against", value)
	case r.low != r.high || r.low == HTTPPort || r.low == DNSPort:
		err = fmt.Errorf("%q: a credential goes to one port, and only over TLS", value)
	}
	return r, err
}

func commandInto(field *[]string) reader {
	return func(n *yaml.Node) error {
		if resolve(n).Kind != yaml.SequenceNode {
			return errors.New("a command is a list of words, as in [gh, auth, token]")
		}
		return allInto(field, matching(`(?s).+`, "a word"))(n)
	}
}

// matching returns a validator. It compiles the pattern only when used, because every container's start loads this package.
func matching(pattern, what string) func(string) (string, error) {
	return func(value string) (string, error) {
		if ok, _ := regexp.MatchString("^(?:"+pattern+")$", value); !ok {
			return "", fmt.Errorf("%q is not %s", value, what)
		}
		return value, nil
	}
}

func lowered(clean func(string) (string, error)) func(string) (string, error) {
	return func(value string) (string, error) { return clean(strings.ToLower(value)) }
}

func absolutePath(value string) (string, error) {
	if !path.IsAbs(value) || strings.ContainsRune(value, 0) {
		return "", fmt.Errorf("%q is not an absolute path", value)
	}
	return path.Clean(value), nil
}

func protectEntry(value string) (string, error) {
	switch {
	case strings.EqualFold(value, ProtectGit):
		return ProtectGit, nil
	case strings.ContainsAny(value, "*?"):
		return "", fmt.Errorf("%q: protect takes no patterns; a directory covers all below it", value)
	}
	return absolutePath(value)
}

func parseBool(value string) (bool, error) {
	switch strings.ToLower(value) {
	case "true", "yes", "on":
		return true, nil
	case "false", "no", "off":
		return false, nil
	}
	return false, fmt.Errorf("%q is not true or false", value)
}

func parseRefresh(value string) (time.Duration, error) {
	d, err := time.ParseDuration(strings.ReplaceAll(strings.ToLower(value), " ", ""))
	if err != nil || d <= 0 {
		return 0, fmt.Errorf("%q is not a duration, such as 30m", value)
	}
	return d, nil
}

// splitAmount splits a value into a positive number and a unit.
func splitAmount(value string) (amount float64, unit string, ok bool) {
	unit = strings.TrimLeft(value, "0123456789.")
	amount, err := strconv.ParseFloat(strings.TrimSuffix(value, unit), 64)
	return amount, strings.ReplaceAll(unit, " ", ""), err == nil && amount > 0 && amount < 1e12
}

func parseBandwidth(value string) (uint64, error) {
	amount, unit, ok := splitAmount(value)
	unit = strings.TrimSuffix(unit, "/s")
	scale, bits := strings.CutSuffix(strings.ToLower(unit), "bit")
	switch {
	case bits:
	case strings.HasSuffix(unit, "bps"):
		scale, bits = strings.TrimSuffix(scale, "bps"), true
	case strings.HasSuffix(unit, "B"):
		scale = strings.TrimSuffix(scale, "b")
	default:
		ok = false // "10mb" could mean bits or bytes.
	}
	amount *= map[string]float64{"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "ki": 1 << 10, "mi": 1 << 20, "gi": 1 << 30}[scale]
	if bits {
		amount /= 8
	}
	if !ok || amount < 1000 || amount > 12.5e9 {
		return 0, fmt.Errorf("%q is not a bandwidth from 8kbit to 100Gbit, such as 100Mbit or 10MB/s", value)
	}
	return uint64(amount), nil
}

func parseRate(value string) (float64, error) {
	amount, unit, ok := splitAmount(strings.ToLower(value))
	seconds := map[string]float64{"": 1, "/s": 1, "/sec": 1, "/second": 1, "/m": 60, "/min": 60, "/minute": 60, "/h": 3600, "/hour": 3600}[unit]
	if !ok || seconds == 0 {
		return 0, fmt.Errorf("%q is not a rate, such as 200/s or 30/min", value)
	}
	return amount / seconds, nil
}
