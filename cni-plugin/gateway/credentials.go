package gateway

import (
	"context"
	"encoding/base64"
	"fmt"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/sync/singleflight"

	"github.com/agentvm/agentvm/cni-plugin/protocol"
	"github.com/agentvm/agentvm/internal/audit"
	"github.com/agentvm/agentvm/internal/policy"
)

// credentialsFor lists the credentials in use that may go to a host.
func (g *gateway) credentialsFor(name string, port uint16) []*policy.Credential {
	c := g.config.Load()
	return slices.DeleteFunc(c.Stack.Credentials(), func(credential *policy.Credential) bool {
		return c.Placeholders[credential.ID()] == "" || !credential.IsFor(name, port)
	})
}

// addCredentials puts real secrets into a request that will go over verified TLS to name. The caller calls release when the
// request is over. onlyS3 reports that the request was signed for S3, and that the host has no other credential.
func (s *session) addCredentials(r *http.Request, name string) (onlyS3 bool, release func(), err error) {
	release = func() {}
	config := s.config.Load()
	for _, c := range config.Stack.Credentials() {
		placeholder, forHost := config.Placeholders[c.ID()], c.IsFor(name, s.destination.Port())
		if placeholder == "" {
			continue
		}
		if !swap(r, placeholder, placeholder) {
			// Load the secret anyway, to mask it: the host may echo a secret that it received before this gateway started.
			if forHost && !s.secrets.knows(c.ID()) {
				_, _ = s.secret(r, c) // This request does not depend on the secret.
			}
			continue
		}
		// The path is recorded without the query, where a secret may already be.
		record := audit.Record{
			Event: audit.Credential, Target: r.URL.Host, Verdict: audit.Deny, Detail: c.ID() + " for " + r.Method + " " + r.URL.EscapedPath(),
		}
		record.Rule = refusalReason(c, r, forHost)
		if record.Rule != "" {
			s.report(record)
			continue
		}
		secret, err := s.secret(r, c)
		switch {
		case err != nil:
		case c.AWS:
			release, err = resign(r, c, placeholder, secret)
			signed, _ := parseSignature(r)
			onlyS3 = signed.service == "s3" && len(s.credentialsFor(name, s.destination.Port())) == 1
		default:
			swap(r, placeholder, secret.Value)
		}
		if err != nil {
			record.Rule = err.Error()
			s.report(record)
			return false, release, err
		}
		record.Verdict, record.Rule = audit.Allow, "the credential "+c.ID()
		s.report(record)
	}
	return onlyS3, release, nil
}

func (s *session) secret(r *http.Request, c *policy.Credential) (protocol.Secret, error) {
	// Fetch each credential once at a time, however many requests the guest abandons while its command is slow.
	var result singleflight.Result
	select {
	case result = <-s.fetches.DoChan(c.ID(), func() (any, error) { return s.fetch(context.Background(), c.ID()) }):
	case <-r.Context().Done():
		return protocol.Secret{}, r.Context().Err()
	}
	secret := result.Val.(protocol.Secret)
	if result.Err != nil {
		return secret, fmt.Errorf("the secret of the credential %s is not available: containerd's log says why", c.ID())
	}
	s.secrets.remember(c.ID(), secret)
	return secret, nil
}

// refusalReason says why a request may not have a credential, and is empty if it may.
func refusalReason(c *policy.Credential, r *http.Request, forHost bool) string {
	overridden := r.Header.Get("X-HTTP-Method-Override")+r.Header.Get("X-HTTP-Method")+r.Header.Get("X-Method-Override") != "" || r.URL.Query().Has("_method")
	switch {
	case !forHost:
		return "the host is not among those of the credential " + c.ID()
	case len(c.Methods) > 0 && (overridden || !slices.Contains(c.Methods, r.Method)):
		return "the method is not among those of the credential " + c.ID()
	case len(c.Paths) > 0 && (ambiguous(r.URL.Path) || !slices.ContainsFunc(c.Paths, func(pattern string) bool { return matches(pattern, r.URL.EscapedPath()) })):
		return "the path is not among those of the credential " + c.ID()
	}
	return ""
}

// ambiguous reports whether some server could resolve a decoded path to a place outside the directories that it names.
func ambiguous(path string) bool {
	for segment := range strings.SplitSeq(path, "/") {
		if bare, _, _ := strings.Cut(segment, ";"); strings.TrimSpace(bare) == ".." {
			return true
		}
	}
	lower := strings.ToLower(path)
	return strings.ContainsAny(path, "\\\x00") || strings.Contains(lower, "%2e") || strings.Contains(lower, "%2f") || strings.Contains(lower, "%5c") || strings.Contains(lower, "%25")
}

// matches reports whether a path fits a pattern in which * matches anything, including slashes.
func matches(pattern, path string) bool {
	ok, _ := regexp.MatchString("(?s)^"+strings.ReplaceAll(regexp.QuoteMeta(pattern), `\*`, ".*")+"$", path) // A quoted pattern compiles.
	return ok
}

// swap replaces a placeholder in the headers, in Basic authentication and in the query, and reports whether it was
// there. The path and the body are left alone, because servers store those.
func swap(r *http.Request, placeholder, value string) (found bool) {
	replace := func(text, value string) string {
		found = found || strings.Contains(text, placeholder)
		return strings.ReplaceAll(text, placeholder, value)
	}
	for key, values := range r.Header {
		for i, text := range values {
			values[i] = replace(text, value)
			if scheme, encoded, _ := strings.Cut(text, " "); key == "Authorization" && strings.EqualFold(scheme, "Basic") {
				if pair, err := base64.StdEncoding.DecodeString(strings.TrimSpace(encoded)); err == nil && strings.Contains(string(pair), placeholder) {
					values[i] = scheme + " " + base64.StdEncoding.EncodeToString([]byte(replace(string(pair), value)))
				}
			}
		}
	}
	r.URL.RawQuery = replace(r.URL.RawQuery, url.QueryEscape(value))
	return found
}
