package policy

import (
	"errors"
	"fmt"
	"net/netip"
	"net/url"
	"strconv"
	"strings"
	"unicode/utf8"

	"golang.org/x/net/idna"
)

// Rule is one destination in a list: a name, a wildcard, a range of addresses, or a built-in scope.
type Rule struct {
	name   string
	below  bool // whether it matches the subdomains of name, or every name if name is empty
	prefix netip.Prefix
	scope  string
	// low and high are zero if no port is given.
	low, high uint16
	// label is the text that identifies the rule in a Decision.
	label string
}

// ParseRule reads a destination as people type it.
func ParseRule(text string) (Rule, error) {
	r, err := parseRule(strings.TrimSpace(text))
	if err != nil {
		return Rule{}, fmt.Errorf("%q: %w", text, err)
	}
	return r, nil
}

func parseRule(text string) (r Rule, err error) {
	if lower := strings.ToLower(text); lower == Public || lower == Open {
		return Rule{scope: lower}, nil
	}
	host, ports, err := splitDestination(text)
	if err != nil {
		return r, err
	}
	if ports != nil {
		if r.low, r.high, err = parsePorts(*ports); err != nil {
			return r, err
		}
	}
	if before, after, ok := strings.Cut(host, "/"); ok && strings.Trim(after, "0123456789") != "" && !looksLikeAddress(before) {
		return r, errPath
	}
	if looksLikeAddress(host) {
		r.prefix, err = parsePrefix(host)
		return r, err
	}
	if host == "*" {
		r.below = true
		return r, nil
	}
	host, r.below = strings.CutPrefix(host, "*.")
	r.name, err = parseName(host)
	return r, err
}

var errPath = errors.New("a destination cannot have a path, because only the host is visible in TLS: remove it")

func splitDestination(text string) (host string, ports *string, err error) {
	if strings.Contains(text, "://") {
		return splitURL(text)
	}
	if inner, rest, ok := strings.Cut(strings.TrimPrefix(text, "["), "]"); ok && strings.HasPrefix(text, "[") {
		length, after, hasPorts := strings.Cut(rest, ":")
		if hasPorts {
			ports = &after
		}
		return inner + length, ports, nil
	}
	// In a bare IPv6 address, only what follows a prefix length can be a port.
	last := strings.LastIndexByte(text, ':')
	if last < 0 || strings.Count(text, ":") > 1 && !strings.Contains(text[:last], "/") {
		return strings.TrimSuffix(text, "/"), nil, nil
	}
	if strings.Contains(strings.TrimSuffix(text[last:], "/"), "/") {
		return "", nil, errPath
	}
	return text[:last], new(strings.TrimSuffix(text[last+1:], "/")), nil
}

func splitURL(text string) (host string, ports *string, err error) {
	u, err := url.Parse(text)
	switch {
	case err != nil:
		return "", nil, errors.New("it is not a valid URL")
	case u.Path != "" && u.Path != "/" || u.RawQuery != "" || u.Fragment != "":
		return "", nil, errPath
	case u.User != nil:
		return "", nil, errors.New("a destination cannot have a user")
	}
	port := u.Port()
	if port == "" {
		if port = map[string]string{"http": "80", "ws": "80", "https": "443", "wss": "443", "ssh": "22"}[u.Scheme]; port == "" {
			return "", nil, fmt.Errorf("the port of %s:// is not known: write HOST:PORT", u.Scheme)
		}
	}
	return u.Hostname(), &port, nil
}

func parsePorts(text string) (low, high uint16, err error) {
	if text == "*" {
		return 1, 65535, nil
	}
	first, last, isRange := strings.Cut(text, "-")
	if !isRange {
		last = first
	}
	from, fromErr := strconv.ParseUint(first, 10, 16)
	to, toErr := strconv.ParseUint(last, 10, 16)
	if fromErr != nil || toErr != nil || from == 0 || to < from {
		return 0, 0, errors.New("the port must be from 1 to 65535, a range such as 8000-8100, or *")
	}
	return uint16(from), uint16(to), nil
}

// looksLikeAddress is also true for a mistyped address, because no host name ends in a numeric label.
func looksLikeAddress(host string) bool {
	host, _, _ = strings.Cut(host, "/")
	host = strings.TrimSuffix(host, ".")
	last := host[strings.LastIndexByte(host, '.')+1:]
	return strings.Contains(host, ":") || last != "" && strings.Trim(last, "0123456789") == ""
}

func parsePrefix(text string) (netip.Prefix, error) {
	prefix, err := netip.ParsePrefix(text)
	if addr, addrErr := netip.ParseAddr(text); addrErr == nil && addr.Zone() == "" {
		prefix, err = netip.PrefixFrom(addr, addr.BitLen()), nil
	}
	switch {
	case err != nil:
		return prefix, errors.New("it is not a valid address or CIDR, such as 10.20.0.0/16")
	case prefix != prefix.Masked():
		return prefix, fmt.Errorf("write %s for the network, or %s for the one address", prefix.Masked(), prefix.Addr())
	case prefix.Bits() >= 96 && Canonical(prefix.Addr()).Is4():
		return netip.PrefixFrom(Canonical(prefix.Addr()), prefix.Bits()-96), nil
	}
	return prefix, nil
}

func parseName(text string) (name string, err error) {
	if utf8.RuneCountInString(text) != len(text) {
		if text, err = idna.Lookup.ToASCII(text); err != nil {
			return "", errors.New("it is not a valid international name")
		}
	}
	name, ok := CleanName(text)
	switch {
	case strings.Contains(text, "*"):
		return "", errors.New("a wildcard must be the whole first label, as in *.example.com")
	case strings.HasPrefix(text, "."):
		return "", fmt.Errorf("write *%s for the names below it", text)
	case !ok:
		return "", errors.New("it is not a valid host name")
	}
	return name, nil
}

// CleanName validates a name from the network, and returns it in lower case without its final dot.
func CleanName(text string) (string, bool) {
	text = strings.TrimSuffix(text, ".")
	if len(text) > 253 {
		return "", false
	}
	for label := range strings.SplitSeq(text, ".") {
		if len(label) == 0 || len(label) > 63 || strings.ContainsFunc(label, func(r rune) bool {
			return (r < 'a' || r > 'z') && (r < 'A' || r > 'Z') && (r < '0' || r > '9') && r != '-' && r != '_'
		}) {
			return "", false
		}
	}
	return strings.ToLower(text), true
}

// String returns the rule in its shortest form.
func (r Rule) String() string {
	text := r.scope + r.name
	switch {
	case r.below:
		text = strings.TrimSuffix("*."+text, ".")
	case r.prefix.IsSingleIP():
		text = r.prefix.Addr().String()
	case r.prefix.IsValid():
		text = r.prefix.String()
	}
	if r.low != 0 && r.prefix.Addr().Is6() {
		text = "[" + text + "]"
	}
	switch {
	case r.low == 0:
		return text
	case r.low == r.high:
		return fmt.Sprintf("%s:%d", text, r.low)
	case r.low == 1 && r.high == 65535:
		return text + ":*"
	}
	return fmt.Sprintf("%s:%d-%d", text, r.low, r.high)
}

// Target returns the rule's destination, and whether that is a single host.
func (r Rule) Target() (t Target, ok bool) {
	t = Target{Name: r.name, Addr: r.prefix.Addr(), Port: r.low}
	return t, r.scope == "" && !r.below && r.low == r.high && (r.name != "" || r.prefix.IsSingleIP())
}

func (r *Rule) hasPort(port uint16) bool { return r.low == 0 || r.low <= port && port <= r.high }

func (r *Rule) hasName(name string) bool {
	if !r.below {
		return name == r.name
	}
	return r.name == "" || strings.HasSuffix(name, "."+r.name)
}
