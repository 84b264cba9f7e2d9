package shim

import (
	"sync"

	"github.com/agentvm/agentvm/internal/sandbox/ocispec"
	"github.com/agentvm/agentvm/rootfs/share"
)

// protection keeps protected and hidden paths off the disks of a pod's containers, whichever of the two comes first.
type protection struct {
	mu     sync.Mutex
	rules  share.Rules
	checks map[string]func(share.Rules) error // by container
}

// protect replaces the protected and the hidden set.
func (p *pod) protect(protect, hide []string) error {
	p.protection.mu.Lock()
	defer p.protection.mu.Unlock()
	rules := share.Rules{Protect: protect, Hide: hide}
	for _, check := range p.protection.checks {
		if err := check(rules); err != nil {
			return err
		}
	}
	err := p.sandbox.Files.Enforce(rules)
	if err == nil {
		p.protection.rules = rules
	}
	return err
}

// hidden returns the policy's `hide` as it is now.
func (p *pod) hidden() []string {
	p.protection.mu.Lock()
	defer p.protection.mu.Unlock()
	return p.protection.rules.Hide
}

// submitToProtection refuses a container that the rules in force cannot be enforced on. Its root must be mounted.
func (c *container) submitToProtection(t *ocispec.Translation) error {
	if c.isPause() {
		return nil
	}
	c.protection.mu.Lock()
	defer c.protection.mu.Unlock()
	if c.protection.checks == nil {
		c.protection.checks = map[string]func(share.Rules) error{}
	}
	check := t.Protectable(c.wishes.Volumes)
	c.protection.checks[c.id] = check
	return check(c.protection.rules)
}

func (c *container) leaveProtection() {
	c.protection.mu.Lock()
	defer c.protection.mu.Unlock()
	delete(c.protection.checks, c.id)
}
