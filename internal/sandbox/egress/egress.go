// Package egress connects a guest to its sandbox's network namespace, behind the egress policy. It keeps the guest's addresses
// and routes in step with the namespace, and gives each container the files and variables that the policy calls for.
package egress

import (
	"context"
	"maps"
	"net"
	"slices"
	"sync"

	"github.com/agentvm/agentvm/cni-plugin/enforcer"
	"github.com/agentvm/agentvm/internal/audit"
	"github.com/agentvm/agentvm/internal/host/network"
	"github.com/agentvm/agentvm/internal/policy"
	"github.com/agentvm/agentvm/internal/sandbox/ocispec"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/vm"
	"github.com/agentvm/agentvm/internal/wire"
	"github.com/agentvm/agentvm/rootfs/share"
)

const resolvConf = "/etc/resolv.conf"

// Options describes the sandbox.
type Options struct {
	Node     settings.Node
	Identity audit.Identity
	// Annotations are the primary container's.
	Annotations map[string]string
	// Life ends when the sandbox stops.
	Life context.Context
}

// Link is one sandbox's network. Call Open, Provide for each container, Connect as the sandbox starts, and Close.
type Link struct {
	*enforcer.Enforcer
	options Options
	inPod   bool
	host    enforcer.Host
	// resolvConf is the host's file that is bound at /etc/resolv.conf, and guestResolvConf is the copy that the guest gets.
	resolvConf, guestResolvConf string
	// hasHosts is set once the enforcer has been given the hosts file. The caller serializes Provide.
	hasHosts bool

	mu       sync.Mutex // guards the rest
	closed   bool
	machine  *vm.Machine
	watcher  *network.Watcher
	loopback *net.TCPListener
	guest    *wire.Network // what the guest was last told
}

// New checks the sandbox's choice of policy, and takes nothing yet.
func New(o Options) (*Link, error) {
	choice, err := policy.Choose(o.Annotations, o.Identity.PodNamespace)
	if err != nil {
		return nil, err
	}
	l := &Link{options: o, inPod: ocispec.PodOf(o.Annotations).ID != ""}
	l.Enforcer, err = enforcer.New(o.Node, o.Identity, choice)
	return l, err
}

// Open puts the policy in force for files. Call it after the primary container's hooks, which may run the CNI plugin.
func (l *Link) Open(host enforcer.Host, primary *ocispec.Translation) (err error) {
	if i := slices.IndexFunc(primary.Shares, func(s share.Share) bool { return s.Target == resolvConf }); i >= 0 {
		l.resolvConf = primary.Shares[i].Source
	}
	l.host = host
	l.guestResolvConf, err = l.Prepare(host, l.resolvConf)
	return err
}

// Provide adds the files and variables that the policy calls for to a container.
func (l *Link) Provide(ctx context.Context, id string, t *ocispec.Translation) error {
	if err := l.readHosts(t); err != nil {
		return err
	}
	for i, s := range t.Shares {
		if s.Target == resolvConf && s.Source == l.resolvConf {
			t.Shares[i].Source = l.guestResolvConf
		}
	}
	mounts, err := l.Enforcer.Provide(ctx, enforcer.Container{ID: id, Root: t.Shares[0].Source, Env: t.Guest.Process.Env})
	for _, target := range slices.Sorted(maps.Keys(mounts)) {
		t.BindReadOnly(mounts[target], target)
	}
	t.Guest.Process.Env = l.Env(t.Guest.Process.Env)
	return err
}

// readHosts tells the enforcer what --add-host or a pod's hostAliases say. A pod's file is read only once, because the guest
// can write it from then on.
func (l *Link) readHosts(t *ocispec.Translation) error {
	if l.hasHosts {
		return nil
	}
	text, found, err := t.Hosts(l.options.Annotations)
	if !found {
		return err
	}
	hosts := policy.ParseHosts(text)
	hosts.ByPod, l.hasHosts = l.inPod, true
	return l.SetHosts(hosts)
}

// Close stops following the namespace, and completes the audit log. It can be repeated.
func (l *Link) Close(ctx context.Context) error {
	l.mu.Lock()
	l.closed = true
	if l.watcher != nil {
		l.watcher.Close()
	}
	if l.loopback != nil {
		_ = l.loopback.Close() // It may be closed already.
	}
	l.mu.Unlock()
	return l.Enforcer.Close(ctx)
}
