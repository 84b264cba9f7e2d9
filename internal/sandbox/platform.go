package sandbox

import (
	"context"

	"github.com/agentvm/agentvm/cni-plugin/enforcer"
	"github.com/agentvm/agentvm/internal/audit"
	"github.com/agentvm/agentvm/internal/sandbox/egress"
	"github.com/agentvm/agentvm/internal/sandbox/ocispec"
	"github.com/agentvm/agentvm/internal/sandbox/resources"
	"github.com/agentvm/agentvm/internal/usage"
	"github.com/agentvm/agentvm/internal/vm"
	"github.com/agentvm/agentvm/internal/wire"
	"github.com/agentvm/agentvm/rootfs"
)

// Platform plans the parts of a sandbox that need root and a VMM. Unit tests replace it.
type Platform interface {
	PlanHost(resources.Options) (Host, error)
	PlanNetwork(egress.Options) (Network, error)
	PlanRoot(rootfs.Request) (rootfs.Root, error)
}

// Host is a sandbox's resources on the host. resources.Set documents the methods.
type Host interface {
	Plan() resources.Plan
	Open() (resources.FileServer, error)
	InNetwork(func() error) error
	EnforcerHost() enforcer.Host
	StartAnchor(root string) (resources.Anchor, error)
	StartVM(context.Context, vm.Options) (*vm.Machine, error)
	SetLimits(resources.Limits) error
	RaiseOOMScore(adjust int)
	OOMKilled() bool
	WatchActivity() (idle func() bool)
	Meter(audit.Identity, map[string]string) *usage.Meter
	Close(poststop func()) error
}

// Network is a sandbox's network and its policy. egress.Link documents the methods.
type Network interface {
	Inherit(enforcer.Lineage)
	Open(enforcer.Host, *ocispec.Translation) error
	Provide(ctx context.Context, container string, t *ocispec.Translation) error
	Forget(container string) error
	Env([]string) []string
	Connect(*vm.Machine, func(*wire.Network) error) error
	CatchUp()
	SetPolicy(name string) (notes []string, err error)
	Record(audit.Record)
	Waiting() (bool, error)
	Hold(wake func()) error
	Release()
	Lineage(context.Context) (enforcer.Lineage, error)
	Close(context.Context) error
}

// thisMachine is the real Platform.
type thisMachine struct{}

func (thisMachine) PlanHost(o resources.Options) (Host, error)     { return resources.New(o) }
func (thisMachine) PlanNetwork(o egress.Options) (Network, error)  { return egress.New(o) }
func (thisMachine) PlanRoot(r rootfs.Request) (rootfs.Root, error) { return rootfs.Plan(r) }
