package shim

import (
	"context"
	"maps"
	"net/netip"
	"path/filepath"
	"slices"

	"github.com/containerd/log"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/agentvm/agentvm/cni-plugin/warden"
	"github.com/agentvm/agentvm/internal/audit"
	"github.com/agentvm/agentvm/internal/policy"
	"github.com/agentvm/agentvm/internal/sandbox"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/wire"
	"github.com/agentvm/agentvm/rootfs/share"
	"github.com/agentvm/agentvm/shim/ocispec"
)

const resolvConf = "/etc/resolv.conf"

func (c *container) planEgress(spec *specs.Spec) error {
	choice, err := policy.Choose(spec.Annotations, spec.Annotations["io.kubernetes.cri.sandbox-namespace"])
	if err == nil {
		c.egress, err = warden.New(c.node, audit.Identity{Sandbox: c.id, Namespace: c.namespace, Name: c.record.Name}, choice)
	}
	return err
}

// prepareEgress comes after the hooks, which may run the CNI plugin. It shares the container's files, with those that
// the policy adds.
func (c *container) prepareEgress(ctx context.Context, t *ocispec.Translation) error {
	s := c.sandbox
	host := warden.Host{
		Network: s.Network, Dir: filepath.Join(s.Footprint.Dir, "egress"), Socket: sandbox.ControlSocket(s.Footprint.Record),
		Gateway: settings.LibFile("agentvm-gateway"), UID: sandbox.GatewayUser(), Launch: s.Launch,
		Protect: s.Files.Protect, Changed: c.setPolicyName, Fail: s.Kill,
	}
	container := warden.Container{Root: t.Shares[0].Source, Env: t.Guest.Process.Env}
	bound := slices.IndexFunc(t.Shares, func(s share.Share) bool { return s.Target == resolvConf })
	if bound >= 0 {
		container.ResolvConf = t.Shares[bound].Source
	}
	if err := c.egress.Prepare(ctx, host, container, func(p warden.Provision) error {
		if bound >= 0 {
			t.Shares[bound].Source = p.ResolvConf
		}
		for _, target := range slices.Sorted(maps.Keys(p.ReadOnly)) {
			t.BindReadOnly(c.id, p.ReadOnly[target], target)
		}
		return c.shareFiles(t)
	}); err != nil {
		return err
	}
	t.Guest.Process.Env = c.egress.Env(t.Guest.Process.Env)
	return nil
}

// connect routes the namespace to the guest, behind the egress rules.
func (c *container) connect() (*wire.Network, error) {
	node, err := warden.NodeAddresses()
	if err != nil {
		return nil, err
	}
	return c.sandbox.Network.Connect(func(own []netip.Prefix) error { return c.egress.Guard(own, node) })
}

func (c *container) setPolicyName(name string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.record.Policy = name; c.record.Status != "" {
		c.publish()
	}
}

func (c *container) recordDenial(d share.Denial) {
	c.egress.Record(audit.Record{Event: audit.Protect, Target: d.Path, Verdict: audit.Deny, Rule: "protect " + d.Rule, Detail: d.Operation})
}

// closeEgress completes the audit log of a VM that has ended.
func (c *container) closeEgress(ctx context.Context) {
	if err := c.egress.Close(ctx); err != nil {
		log.G(ctx).WithError(err).Warn("stop the egress control")
	}
}
