package containerd

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/agentvm/agentvm/cni-plugin/enforcer"
	"github.com/agentvm/agentvm/internal/api/backend"
	"github.com/agentvm/agentvm/internal/host/network"
	"github.com/agentvm/agentvm/internal/policy"
)

// A sandbox's egress is the intersection of the node's limits and these layers:
//
//   - the widest policy and the named one, which the hook attaches to the network namespace;
//   - a generated policy, which carries its secrets and denies the other sandboxes and the node;
//   - its allowed domains, in policy.AllowAnnotation.

const (
	maxDomains = 256
	maxSecrets = 64
)

var variableName = regexp.MustCompile(`^[A-Za-z_][A-Za-z0-9_]{0,127}$`)

// operatorPolicies returns the names of the policies that the hook attaches.
func operatorPolicies(n backend.Network) []string {
	names := []string{cmp.Or(n.Widest, policy.Public)}
	if n.Policy != "" {
		names = append(names, n.Policy)
	}
	return names
}

// sampleName returns a host name that the domain matches, to test against policies. It accepts only a name or a wildcard.
func sampleName(domain string) (string, error) {
	rule, err := policy.ParseRule(domain)
	if err != nil {
		return "", backend.Invalid("the domain %.300s", err)
	}
	// No rule is likely to name this label, so only a wildcard rule allows the sample.
	sample := strings.Replace(rule.String(), "*.", "any-name-at-all.", 1)
	one, err := policy.ParseRule(sample)
	if target, ok := one.Target(); err != nil || !ok || target.Name == "" || target.Port != 0 || len(domain) > 255 {
		return "", backend.Invalid("%.300q is not a domain, such as example.com or *.example.com", domain)
	}
	return sample, nil
}

// checkNetwork refuses a domain that could never be reached, and returns the values of the secrets by name.
func (s *service) checkNetwork(n backend.Network) (map[string]string, error) {
	switch {
	case n.Disabled && len(n.AllowedDomains)+len(n.Secrets) > 0:
		return nil, backend.Invalid("a sandbox without a network has no domains or secrets")
	case len(n.AllowedDomains) > maxDomains || len(n.Secrets) > maxSecrets:
		return nil, backend.Invalid("a sandbox has at most %d domains and %d secrets", maxDomains, maxSecrets)
	case n.Disabled:
		return nil, nil
	}
	layers, _, err := policy.NewLibrary(s.node).Resolve(policy.Request{Networks: operatorPolicies(n), Override: policy.Open})
	if err != nil {
		return nil, err
	}
	stack := policy.Stack{Layers: layers}
	allows := func(name string, port uint16) bool { return stack.Decide(policy.Target{Name: name, Port: port}).Allow }
	for _, domain := range n.AllowedDomains {
		sample, err := sampleName(domain)
		if err != nil {
			return nil, err
		}
		if !allows(sample, policy.TLSPort) && !allows(sample, policy.HTTPPort) {
			return nil, fmt.Errorf("%w: the operator's policy does not allow the domain %q", backend.ErrForbidden, domain)
		}
	}
	listed, err := policy.Narrowing("allowed domains", strings.Join(n.AllowedDomains, ","))
	if err != nil {
		return nil, fmt.Errorf("%w: %w", backend.ErrInvalid, err)
	}
	values := map[string]string{}
	for _, secret := range n.Secrets {
		sample, err := checkSecret(secret, values)
		switch {
		case err != nil:
			return nil, err
		case !allows(sample, policy.TLSPort):
			return nil, fmt.Errorf("%w: the operator's policy does not allow HTTPS to the domain %q", backend.ErrForbidden, secret.Domain)
		case len(n.AllowedDomains) > 0 && !(&policy.Stack{Layers: []*policy.Policy{listed}}).Lookup(sample).Allow:
			return nil, backend.Invalid("the domain %q of the secret %s is not among the allowed domains", secret.Domain, secret.Name)
		}
		values[secret.Name] = secret.Value
	}
	return values, nil
}

// checkSecret returns a sample name for the secret's domain. Its errors never contain the secret's value.
func checkSecret(secret backend.Secret, earlier map[string]string) (string, error) {
	if !variableName.MatchString(secret.Name) {
		return "", backend.Invalid("a secret's name must be that of a variable, and %.80q is not", secret.Name)
	}
	if _, err := enforcer.CleanSecret([]byte(secret.Value)); err != nil {
		return "", fmt.Errorf("%w: %s: %w", backend.ErrInvalid, secret.Name, err)
	}
	if value, ok := earlier[secret.Name]; ok && value != secret.Value {
		return "", backend.Invalid("the secret %s has two values", secret.Name)
	}
	return sampleName(secret.Domain)
}

func (s *service) policyFile(id string) string { return policy.NewLibrary(s.node).Path(id) }

// writeFiles writes the files that the sandbox's OCI spec refers to. They last only as long as one task.
func (s *service) writeFiles(p plan) error {
	if err := os.MkdirAll(s.dirOf(p.ID), 0o700); err != nil {
		return err
	}
	if err := s.subnet.WriteFiles(s.dirOf(p.ID)); err != nil || p.Network.Disabled {
		return err
	}
	node, err := network.ReadNode()
	if err != nil {
		return err
	}
	own, err := s.sandboxPolicy(p.box, node.Addresses)
	if err != nil {
		return err
	}
	return errors.Join(os.MkdirAll(s.node.PolicyDir, 0o755), os.WriteFile(s.policyFile(p.ID), own, 0o600))
}

func (s *service) sandboxPolicy(b *box, node []netip.Addr) ([]byte, error) {
	hosts := map[string][]string{}
	for _, secret := range b.Network.Secrets {
		hosts[secret.Name] = append(hosts[secret.Name], secret.Domain)
	}
	credentials := []map[string]any{}
	for _, name := range slices.Sorted(maps.Keys(hosts)) {
		credentials = append(credentials, map[string]any{"env": name, "file": filepath.Join(s.secretsDir(b.ID), name), "hosts": hosts[name]})
	}
	content, err := yaml.Marshal(map[string]any{"version": 1, "allow": []string{policy.Open}, "deny": s.subnet.Neighbours(node), "credentials": credentials})
	return append([]byte("# `agentvm serve` made this for one sandbox, and removes it. The operator's policies apply beside it.\n"), content...), err
}
