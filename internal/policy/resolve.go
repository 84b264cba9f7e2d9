package policy

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/suggest"
)

// The annotations that choose a container's egress.
const (
	PolicyAnnotation = "io.agentvm.policy"
	AllowAnnotation  = "io.agentvm.allow"

	extension = ".yaml"
)

// Choice is what the author of a container or pod asked for.
type Choice struct {
	Policy string  `json:"policy,omitempty"`
	Allow  *string `json:"allow,omitempty"`
	// Namespace is the pod's, or empty outside Kubernetes.
	Namespace string `json:"namespace,omitempty"`
}

// Choose parses the annotations. It checks their syntax, but not that the policy exists.
func Choose(annotations map[string]string, namespace string) (Choice, error) {
	c := Choice{Namespace: namespace}
	if name, ok := annotations[PolicyAnnotation]; ok {
		if err := CheckName(name); err != nil {
			return c, fmt.Errorf("annotation %s: %w", PolicyAnnotation, err)
		}
		c.Policy = name
	}
	if list, ok := annotations[AllowAnnotation]; ok {
		if _, err := Narrowing(AllowAnnotation, list); err != nil {
			return c, fmt.Errorf("annotation %s: %w", AllowAnnotation, err)
		}
		c.Allow = &list
	}
	return c, nil
}

// CheckName checks that the name of a policy or a secret is a plain file name.
func CheckName(name string) error {
	_, err := matching(`[A-Za-z0-9][A-Za-z0-9._-]{0,99}`, "a name of letters, digits, dots, hyphens and underscores")(name)
	return err
}

// Library loads the node's policies, and caches each file after the first read.
type Library struct {
	node   settings.Node
	loaded map[string]*Policy
}

// NewLibrary returns a Library with an empty cache.
func NewLibrary(node settings.Node) *Library { return &Library{node, map[string]*Policy{}} }

// Path returns the file of the named policy.
func (l *Library) Path(name string) string { return filepath.Join(l.node.PolicyDir, name+extension) }

// Load returns a policy by name.
func (l *Library) Load(name string) (p *Policy, err error) {
	if p := l.loaded[name]; p != nil {
		return p, nil
	}
	if err := CheckName(name); err != nil {
		return nil, err
	}
	p, err = ParseFile(l.Path(name))
	switch absent := errors.Is(err, fs.ErrNotExist); {
	case IsBuiltIn(name) && absent:
		p = builtIn(name)
	case IsBuiltIn(name):
		return nil, fmt.Errorf("%s has the name of a built-in policy: rename it", l.Path(name))
	case absent:
		return nil, fmt.Errorf("there is no policy %q (%s); the nearest is %q", name, l.Path(name), suggest.Nearest(name, l.Names()))
	case err != nil:
		return nil, err
	}
	l.loaded[name] = p
	return p, nil
}

// Names lists the built-in policies and the policy files.
func (l *Library) Names() []string {
	names := []string{None, Public, Open}
	entries, _ := os.ReadDir(l.node.PolicyDir) // It need not exist.
	for _, entry := range entries {
		if name, ok := strings.CutSuffix(entry.Name(), extension); ok {
			names = append(names, name)
		}
	}
	return names
}

// ParseFile reads a policy, which takes its name from the file.
func ParseFile(path string) (*Policy, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close() //nolint:errcheck // It is only read.
	content, err := io.ReadAll(io.LimitReader(f, MaxSize+1))
	if err != nil {
		return nil, err
	}
	p, err := Parse(strings.TrimSuffix(filepath.Base(path), extension), content)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return p, nil
}

// Request is everything that selects a sandbox's policies, apart from the node's settings.
type Request struct {
	// Networks names the policies of the sandbox's networks.
	Networks []string
	// Choices come from the container's spec, and from its pod by way of the CNI plugin.
	Choices []Choice
	// Override is a policy that the operator has set. It replaces the policies in Choices.
	Override string
}

// Resolve returns the layers in force, and the names of the policies that were chosen.
func (l *Library) Resolve(r Request) (layers []*Policy, chosen []string, err error) {
	var names []string
	for _, c := range r.Choices {
		if c.Namespace != "" {
			names = append(names, cmp.Or(l.node.NamespaceCeilings[c.Namespace], l.node.Ceiling))
		}
		if c.Policy != "" && r.Override == "" {
			if err := l.checkNamespace(c.Policy, r.Choices); err != nil {
				return nil, nil, fmt.Errorf("annotation %s: %w", PolicyAnnotation, err)
			}
			chosen = append(chosen, c.Policy)
		}
	}
	if len(names) == 0 {
		names = []string{l.node.Ceiling}
	}
	chosen = slices.Compact(chosen)
	if len(chosen) == 0 {
		chosen = []string{cmp.Or(r.Override, Public)}
	}
	for _, name := range slices.Concat(names, r.Networks, chosen) {
		if name == "" {
			continue
		}
		p, err := l.Load(name)
		if err != nil {
			return nil, nil, err
		}
		layers = append(slices.DeleteFunc(layers, func(other *Policy) bool { return other == p }), p)
	}
	for _, c := range r.Choices {
		if c.Allow != nil {
			p, err := Narrowing(AllowAnnotation, *c.Allow)
			if err != nil {
				return nil, nil, fmt.Errorf("annotation %s: %w", AllowAnnotation, err)
			}
			layers = append(layers, p)
		}
	}
	return layers, chosen, nil
}

// Imposed names the policies of a request that a pod's author cannot drop: the ceiling, the networks' policies and the
// operator's override.
func (l *Library) Imposed(r Request) []string {
	names := append(slices.Clone(r.Networks), r.Override)
	for _, c := range r.Choices {
		names = append(names, cmp.Or(l.node.NamespaceCeilings[c.Namespace], l.node.Ceiling))
	}
	return names
}

// checkNamespace refuses a policy that pods in the chooser's namespace may not select.
func (l *Library) checkNamespace(name string, choices []Choice) error {
	p, err := l.Load(name)
	if err != nil || name == None || name == Public {
		return err
	}
	allowed, fix := p.Namespaces, "list it under `namespaces` in the policy"
	if name == Open {
		allowed, fix = l.node.OpenNamespaces, "list it in the node's `open_namespaces` setting"
	}
	for _, c := range choices {
		if c.Namespace != "" && !slices.Contains(allowed, c.Namespace) && !slices.Contains(allowed, "*") {
			return fmt.Errorf("pods in the namespace %q may not select the policy %q: %s", c.Namespace, name, fix)
		}
	}
	return nil
}
