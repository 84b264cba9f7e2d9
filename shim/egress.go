package shim

import (
	"context"
	"maps"
	"path/filepath"
	"slices"

	"github.com/agentvm/agentvm/cni-plugin/enforcer"
	"github.com/agentvm/agentvm/internal/audit"
	"github.com/agentvm/agentvm/internal/policy"
	"github.com/agentvm/agentvm/internal/sandbox"
	"github.com/agentvm/agentvm/internal/sandbox/control"
	"github.com/agentvm/agentvm/internal/sandbox/ocispec"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/rootfs/share"
)

const resolvConf = "/etc/resolv.conf"

func (p *pod) planEgress() error {
	choice, err := policy.Choose(p.annotations, p.record.PodNamespace)
	if err == nil {
		p.egress, err = enforcer.New(p.node, p.record.Identity(), choice)
	}
	return err
}

// prepareEgress comes after the founder's hooks, which may run the CNI plugin.
func (p *pod) prepareEgress(founder *ocispec.Translation) (err error) {
	if i := slices.IndexFunc(founder.Shares, func(s share.Share) bool { return s.Target == resolvConf }); i >= 0 {
		p.resolvConf = founder.Shares[i].Source
	}
	override, err := p.persistent().PolicyOverride()
	if err != nil {
		return err
	}
	s := p.sandbox
	p.guestResolvConf, err = p.egress.Prepare(enforcer.Host{
		Network: s.Network, Dir: filepath.Join(s.Footprint.Dir, "egress"),
		Gateway: settings.LibFile("agentvm-gateway"), UID: sandbox.GatewayUser(), Launch: s.Launch, Protect: p.protect, Fail: s.Kill,
		Override: override, KeepOverride: p.persistent().KeepPolicyOverride,
		Changed: func(name string) { p.note(func(r *sandbox.Record) { r.Policy = name }) },
	}, p.resolvConf)
	if err == nil {
		p.control, err = control.Listen(sandbox.ControlSocket(s.Footprint.Record), p.commands())
	}
	return err
}

// provide adds the files and variables that the policy calls for to a container.
func (c *container) provide(ctx context.Context, t *ocispec.Translation) error {
	if err := c.findHosts(t); err != nil {
		return err
	}
	for i, s := range t.Shares {
		if s.Target == resolvConf && s.Source == c.resolvConf {
			t.Shares[i].Source = c.guestResolvConf
		}
	}
	mounts, err := c.egress.Provide(ctx, enforcer.Container{ID: c.id, Root: t.Shares[0].Source, Env: t.Guest.Process.Env})
	for _, target := range slices.Sorted(maps.Keys(mounts)) {
		t.BindReadOnly(mounts[target], target)
	}
	t.Guest.Process.Env = c.egress.Env(t.Guest.Process.Env)
	return err
}

// findHosts passes on what --add-host or a pod's hostAliases say. A pod's file is read only once, because the guest
// can write it from then on.
func (p *pod) findHosts(t *ocispec.Translation) error {
	if p.link.hasHosts {
		return nil
	}
	text, found, err := t.Hosts(p.annotations)
	if !found {
		return err
	}
	hosts := policy.ParseHosts(text)
	hosts.ByPod, p.link.hasHosts = p.kubernetes, true
	return p.egress.SetHosts(hosts)
}

func (p *pod) recordDenial(d share.Denial) {
	event := audit.Protect
	if d.Hidden {
		event = audit.Hide
	}
	p.egress.Record(audit.Record{Event: event, Target: d.Path, Verdict: audit.Deny, Rule: event + " " + d.Rule, Detail: d.Operation})
}
