package sandbox

import (
	"sync"

	"github.com/agentvm/agentvm/internal/audit"
	"github.com/agentvm/agentvm/rootfs/share"
)

// protection makes sure that no protected or hidden path lies on a disk, where the host could not enforce the rule. It checks
// each new container against the rules, and each new policy against the containers.
type protection struct {
	mu     sync.Mutex // guards the rest
	rules  share.Rules
	checks map[string]func(share.Rules) error // by container
}

// protect replaces the protected and the hidden paths.
func (s *Sandbox) protect(protect, hide []string) error {
	p, rules := &s.protection, share.Rules{Protect: protect, Hide: hide}
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, check := range p.checks {
		if err := check(rules); err != nil {
			return err
		}
	}
	err := s.files.Enforce(rules)
	if err == nil {
		p.rules = rules
	}
	return err
}

// current returns the rules in force.
func (p *protection) current() share.Rules {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.rules
}

func (p *protection) hidden() []string { return p.current().Hide }

// add registers a container's check, and applies it to the rules in force.
func (p *protection) add(container string, check func(share.Rules) error) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.checks == nil {
		p.checks = map[string]func(share.Rules) error{}
	}
	p.checks[container] = check
	return check(p.rules)
}

func (p *protection) remove(container string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.checks, container)
}

func (s *Sandbox) recordDenial(d share.Denial) {
	event := audit.Protect
	if d.Hidden {
		event = audit.Hide
	}
	s.network.Record(audit.Record{Event: event, Target: d.Path, Verdict: audit.Deny, Rule: event + " " + d.Rule, Detail: d.Operation})
}
