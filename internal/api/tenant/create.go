package tenant

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/agentvm/agentvm/internal/api/backend"
	"github.com/agentvm/agentvm/internal/api/config"
	"github.com/agentvm/agentvm/internal/policy"
	"github.com/agentvm/agentvm/internal/settings"
)

// Request describes the sandbox that a caller wants. A zero field gets the operator's default.
type Request struct {
	Name string
	// Image, Template and Policy are names from the settings.
	Image, Template, Policy string
	Memory                  settings.Size
	ExpiresAfter            time.Duration
	IdleSuspend             *settings.Duration
	// Offline blocks all traffic. Otherwise Domains, if it is not empty, narrows the policy.
	Offline bool
	Domains []string
	Secrets []backend.Secret
}

// Create returns once the sandbox runs.
func (a *Account) Create(ctx context.Context, r Request) (backend.Sandbox, error) {
	spec, err := a.spec(r)
	if err != nil {
		return backend.Sandbox{}, err
	}
	return a.add(ctx, backend.Sandbox{Spec: spec}, func(ctx context.Context) (backend.Sandbox, error) {
		return a.Gate.service.Create(ctx, spec)
	})
}

// Fork copies a sandbox. If name is empty, the copy gets its parent's name.
func (a *Account) Fork(ctx context.Context, id, name string) (backend.Sandbox, error) {
	parent, err := a.Get(ctx, id)
	if err := cmp.Or(err, checkName(cmp.Or(name, parent.Name)), a.mayFork(parent)); err != nil {
		return backend.Sandbox{}, err
	}
	return a.add(ctx, backend.Sandbox{Spec: parent.Spec, Parent: id}, func(ctx context.Context) (backend.Sandbox, error) {
		return a.Gate.service.Fork(ctx, a.ref(id), name)
	})
}

// mayFork refuses to copy a sandbox whose policy, template or memory limit the operator no longer offers.
func (a *Account) mayFork(parent backend.Sandbox) error {
	s := a.Gate.Settings
	if !parent.Network.Disabled && parent.Network.Widest != s.WidestPolicy || parent.Memory > int64(s.Limits.Memory) ||
		parent.Template != "" && !slices.Contains(a.grant.Templates, parent.Template) {
		return fmt.Errorf("%w: the server's widest policy, templates or limit on memory have changed since this sandbox was made", backend.ErrForbidden)
	}
	return a.mayUsePolicy(parent.Network.Policy)
}

// Named returns the newest unexpired sandbox with a name, and creates the sandbox if there is none.
func (a *Account) Named(ctx context.Context, name string) (box backend.Sandbox, made bool, err error) {
	unlock, err := a.queueForLock(ctx, a.naming, "named")
	if err != nil {
		return box, false, err
	}
	defer unlock()
	all, err := a.List(ctx)
	if err != nil {
		return box, false, err
	}
	for _, box := range slices.Backward(all) {
		if box.Name == name && box.Status != backend.Expired {
			return box, false, nil
		}
	}
	box, err = a.Create(ctx, Request{Name: name})
	return box, true, err
}

func (a *Account) add(ctx context.Context, wanted backend.Sandbox, create func(context.Context) (backend.Sandbox, error)) (backend.Sandbox, error) {
	return billableResult(ctx, a, 0, func(ctx context.Context) (none backend.Sandbox, err error) {
		release, err := a.reserve(ctx, wanted.Memory)
		if err != nil {
			return none, err
		}
		defer release()
		if err := a.mayCreate(ctx, wanted); err != nil {
			return none, err
		}
		return create(ctx)
	})
}

func checkName(name string) error {
	if name == "" || utf8.RuneCountInString(name) > backend.MaxName || !utf8.ValidString(name) || strings.ContainsFunc(name, unicode.IsControl) {
		return backend.Invalid("name must have 1 to %d characters, none of them control characters", backend.MaxName)
	}
	return nil
}

func (a *Account) spec(r Request) (spec backend.Spec, err error) {
	s := a.Gate.Settings
	spec = backend.Spec{
		Owner: a.Token, Name: r.Name, Disk: int64(s.Limits.Disk), MaxLifetime: time.Duration(s.Limits.Lifetime),
		ExpiresAfter: cmp.Or(r.ExpiresAfter, time.Duration(s.Defaults.ExpiresAfter)),
		IdleSuspend:  time.Duration(*cmp.Or(r.IdleSuspend, &s.Defaults.IdleSuspend)),
	}
	if err := checkName(r.Name); err != nil {
		return spec, err
	}
	if spec.Image, spec.Template, err = a.source(r); err != nil {
		return spec, err
	}
	memory := cmp.Or(r.Memory, s.Templates[spec.Template].Memory, s.Defaults.Memory)
	if memory < config.MinMemory || memory > s.Limits.Memory {
		return spec, backend.Invalid("memory_limit is %s, but this server allows from %s to %s", memory, config.MinMemory, s.Limits.Memory)
	}
	if most := time.Duration(s.Limits.ExpiresAfter); most != 0 && spec.ExpiresAfter > most {
		return spec, backend.Invalid("expires_after may be at most %d minutes on this server", most/time.Minute)
	}
	spec.Memory = int64(memory)
	spec.Network, err = a.network(r)
	return spec, err
}

// Offers returns the names that the token may give in a Request.
func (a *Account) Offers() (images, templates, policies []string) {
	policies = append([]string{a.Gate.Settings.Defaults.Policy, policy.None}, a.grant.Policies...)
	slices.Sort(policies)
	return slices.Sorted(maps.Keys(a.Gate.Settings.Images)), a.grant.Templates, slices.Compact(policies)
}

func (a *Account) source(r Request) (ref, template string, err error) {
	s := a.Gate.Settings
	if r.Image == "" && r.Template == "" {
		r.Image, r.Template = s.Defaults.Image, s.Defaults.Template
	}
	images, templates, _ := a.Offers()
	switch {
	case r.Image != "" && r.Template != "":
		return "", "", backend.Invalid("give image or template, not both")
	case slices.Contains(images, r.Image):
		return s.Images[r.Image], "", nil
	case slices.Contains(templates, r.Template):
		return "", r.Template, nil
	case r.Image != "":
		return "", "", backend.Invalid("no image is named %.80q; there are %q", r.Image, images)
	case r.Template != "":
		return "", "", backend.Invalid("no template is named %.80q; there are %q", r.Template, templates)
	}
	return "", "", backend.Invalid("this server has no default, so give an image, of %q, or a template, of %q", images, templates)
}

func (a *Account) mayUsePolicy(name string) error {
	if _, _, policies := a.Offers(); name != "" && !slices.Contains(policies, name) {
		return fmt.Errorf("%w: this token has no policy %.80q; it has %q", backend.ErrForbidden, name, policies)
	}
	return nil
}

func (a *Account) network(r Request) (backend.Network, error) {
	s := a.Gate.Settings
	if r.Policy == "" && len(r.Domains) == 0 {
		r.Policy = s.Defaults.Policy
	}
	if err := a.mayUsePolicy(r.Policy); err != nil {
		return backend.Network{}, err
	}
	if r.Offline || r.Policy == policy.None {
		if len(r.Domains)+len(r.Secrets) > 0 {
			return backend.Network{}, backend.Invalid("a sandbox without a network can have no allowed_domains or domain_secrets")
		}
		return backend.Network{Disabled: true, Widest: s.WidestPolicy}, nil
	}
	return backend.Network{Widest: s.WidestPolicy, Policy: r.Policy, AllowedDomains: r.Domains, Secrets: r.Secrets}, nil
}
