package shim

import (
	"sync"

	"github.com/agentvm/agentvm/shim/ocispec"
)

// protection keeps protected paths off the disks of a pod's containers, whichever of the two comes first.
type protection struct {
	mu      sync.Mutex
	entries []string
	checks  map[string]func(entries []string) error // by container
}

// protect replaces the protected set.
func (p *pod) protect(entries []string) error {
	p.protection.mu.Lock()
	defer p.protection.mu.Unlock()
	for _, check := range p.protection.checks {
		if err := check(entries); err != nil {
			return err
		}
	}
	err := p.sandbox.Files.Protect(entries)
	if err == nil {
		p.protection.entries = entries
	}
	return err
}

// submitToProtection refuses a container that the set in force cannot be enforced on. Its root must be mounted.
func (c *container) submitToProtection(t *ocispec.Translation) error {
	if c.isPause() {
		return nil
	}
	c.protection.mu.Lock()
	defer c.protection.mu.Unlock()
	check := t.Protectable(c.wishes.Volumes)
	c.protection.checks[c.id] = check
	return check(c.protection.entries)
}

func (c *container) leaveProtection() {
	c.protection.mu.Lock()
	defer c.protection.mu.Unlock()
	delete(c.protection.checks, c.id)
}
