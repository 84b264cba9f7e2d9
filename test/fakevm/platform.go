// Package fakevm is a sandbox.Platform for unit tests. It needs no root and no VMM: the guest is a fake agent in the test's own
// process, behind real sockets, and a `sleep` process stands for the VMM. All between that and the client is the real code.
package fakevm

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/agentvm/agentvm/cni-plugin/enforcer"
	"github.com/agentvm/agentvm/internal/audit"
	"github.com/agentvm/agentvm/internal/sandbox"
	"github.com/agentvm/agentvm/internal/sandbox/egress"
	"github.com/agentvm/agentvm/internal/sandbox/inventory"
	"github.com/agentvm/agentvm/internal/sandbox/ocispec"
	"github.com/agentvm/agentvm/internal/sandbox/resources"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/stored"
	"github.com/agentvm/agentvm/internal/usage"
	"github.com/agentvm/agentvm/internal/vm"
	"github.com/agentvm/agentvm/internal/vm/driver"
	"github.com/agentvm/agentvm/internal/wire"
	"github.com/agentvm/agentvm/rootfs"
	"github.com/agentvm/agentvm/rootfs/share"
)

// Platform serves one sandbox. Its zero value is ready.
type Platform struct {
	// Busy makes the host see the sandbox as working, and OOM makes it report an out-of-memory kill.
	Busy, OOM atomic.Bool

	mu     sync.Mutex // guards the rest
	onStep func(step string) error
	held   map[string]int
	faults []string
	vmm    *vmm
	guest  *guest
	files  *fileServer
	anchor *anchor
	wake   func()
	layers []share.Layer
	status share.LayerStatus
}

// OnStep makes f run before each step that takes a resource, and before each call to the guest. Its error fails the step.
func (p *Platform) OnStep(f func(step string) error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.onStep = f
}

func (p *Platform) step(name string) error {
	p.mu.Lock()
	f := p.onStep
	p.mu.Unlock()
	if f == nil {
		return nil
	}
	return f(name)
}

// take runs a step, and counts what it takes as held until release is called.
func (p *Platform) take(name string) (release func(), err error) {
	if err := p.step(name); err != nil {
		return nil, err
	}
	count := func(n int) {
		p.mu.Lock()
		defer p.mu.Unlock()
		if p.held == nil {
			p.held = map[string]int{}
		}
		p.held[name] += n
		maps.DeleteFunc(p.held, func(_ string, n int) bool { return n == 0 })
	}
	count(1)
	return sync.OnceFunc(func() { count(-1) }), nil
}

// Held lists the resources that have been taken and not released.
func (p *Platform) Held() []string {
	running := p.VMMState() != NoVMM
	p.mu.Lock()
	defer p.mu.Unlock()
	held := slices.Sorted(maps.Keys(p.held))
	if running {
		held = append(held, "VMM")
	}
	return held
}

func (p *Platform) fault(format string, args ...any) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.faults = append(p.faults, fmt.Sprintf(format, args...))
}

// Faults lists the ways in which the host has misused the VM.
func (p *Platform) Faults() []string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Clone(p.faults)
}

// SendPacket stands for traffic to the guest.
func (p *Platform) SendPacket() {
	p.mu.Lock()
	wake := p.wake
	p.mu.Unlock()
	if wake != nil {
		wake()
	}
}

// KillFileServer makes the file server die.
func (p *Platform) KillFileServer() {
	p.mu.Lock()
	files := p.files
	p.mu.Unlock()
	files.Kill()
}

// SignalAnchor sends a signal to the host process that stands for the newest container.
func (p *Platform) SignalAnchor(sig syscall.Signal) {
	p.mu.Lock()
	a := p.anchor
	p.mu.Unlock()
	if sig == syscall.SIGKILL {
		a.Close()
	} else {
		a.signals <- sig
	}
}

// PlanHost implements sandbox.Platform.
func (p *Platform) PlanHost(o resources.Options) (sandbox.Host, error) {
	shape := driver.Shape{VCPUs: 1, Memory: 256 << 20, Slots: o.Slots}
	plan := resources.Plan{Footprint: inventory.NewFootprint(o.Node, o.ID, o.Key), Users: 1, Shape: shape, Driver: fakeDriver{p}.Info()}
	return &host{p: p, node: o.Node, plan: plan}, p.step("plan host")
}

type host struct {
	p       *Platform
	node    settings.Node
	plan    resources.Plan
	release func()
	files   *fileServer
	machine *vm.Machine
}

func (h *host) Plan() resources.Plan                                 { return h.plan }
func (h *host) InNetwork(do func() error) error                      { return do() }
func (h *host) EnforcerHost() enforcer.Host                          { return enforcer.Host{} }
func (h *host) SetLimits(resources.Limits) error                     { return h.p.step("limits") }
func (h *host) RaiseOOMScore(int)                                    {}
func (h *host) OOMKilled() bool                                      { return h.p.OOM.Load() }
func (h *host) WatchActivity() func() bool                           { return func() bool { return !h.p.Busy.Load() } }
func (h *host) Meter(audit.Identity, map[string]string) *usage.Meter { return nil }

func (h *host) Open() (_ resources.FileServer, err error) {
	if h.release, err = h.p.take("jail"); err != nil {
		return nil, err
	}
	release, err := h.p.take("file server")
	if err != nil {
		return nil, err
	}
	h.files = &fileServer{p: h.p, done: make(chan struct{})}
	h.files.kill = sync.OnceFunc(func() { release(); close(h.files.done) })
	h.p.mu.Lock()
	defer h.p.mu.Unlock()
	h.p.files = h.files
	return h.files, os.MkdirAll(h.plan.Footprint.Dir, 0o700)
}

func (h *host) StartVM(ctx context.Context, o vm.Options) (_ *vm.Machine, err error) {
	o.Node, o.Driver = h.node, fakeDriver{h.p}
	o.Node.Templates, o.Config.Shape, o.Config.Dir = false, h.plan.Shape, filepath.Join(h.plan.Footprint.Dir, "vm")
	h.machine, err = vm.Start(ctx, o)
	return h.machine, err
}

func (h *host) Close(poststop func()) error {
	if h.machine != nil {
		h.machine.CloseAndWait()
	}
	if h.files != nil {
		h.files.Kill()
	}
	if h.release != nil {
		defer h.release()
	}
	poststop()
	return h.plan.Footprint.RemoveFiles()
}

var lastPID atomic.Int64

type anchor struct {
	pid     int
	signals chan syscall.Signal
	closed  chan struct{}
	close   func()
}

func (h *host) StartAnchor(string) (resources.Anchor, error) {
	release, err := h.p.take("anchor")
	if err != nil {
		return nil, err
	}
	a := &anchor{pid: int(lastPID.Add(1)), signals: make(chan syscall.Signal), closed: make(chan struct{})}
	a.close = sync.OnceFunc(func() { release(); close(a.closed) })
	h.p.mu.Lock()
	defer h.p.mu.Unlock()
	h.p.anchor = a
	return a, nil
}

func (a *anchor) PID() int { return a.pid }
func (a *anchor) Close()   { a.close() }

func (a *anchor) NextSignal() (syscall.Signal, error) {
	select {
	case sig := <-a.signals:
		return sig, nil
	case <-a.closed:
		return 0, os.ErrProcessDone
	}
}

type fileServer struct {
	p    *Platform
	done chan struct{}
	kill func()
}

func (f *fileServer) Add(share.Share) error                    { return f.p.step("share") }
func (f *fileServer) Remove(string) error                      { return nil }
func (f *fileServer) Enforce(share.Rules) error                { return nil }
func (f *fileServer) Settle() error                            { return nil }
func (f *fileServer) Protecting() bool                         { return false }
func (f *fileServer) Attach(share.Channel, syscall.Conn) error { return f.p.step("connect files") }
func (f *fileServer) Save(*os.File) error                      { return nil }
func (f *fileServer) Load(*os.File) error                      { return nil }
func (f *fileServer) SaveImages(*os.File) error                { return nil }
func (f *fileServer) LoadImages(*os.File) error                { return nil }
func (f *fileServer) Done() <-chan struct{}                    { return f.done }
func (f *fileServer) Err() error                               { return errors.New("the file server died") }
func (f *fileServer) Kill()                                    { f.kill() }

// PlanNetwork implements sandbox.Platform.
func (p *Platform) PlanNetwork(egress.Options) (sandbox.Network, error) {
	return &network{p: p}, p.step("plan network")
}

type network struct {
	p       *Platform
	host    enforcer.Host
	release func()
}

func (n *network) Inherit(enforcer.Lineage) {}
func (n *network) Provide(context.Context, string, *ocispec.Translation) error {
	return n.p.step("provide")
}
func (n *network) Forget(string) error                               { return nil }
func (n *network) Env(env []string) []string                         { return env }
func (n *network) CatchUp()                                          {}
func (n *network) Record(audit.Record)                               {}
func (n *network) Waiting() (bool, error)                            { return false, nil }
func (n *network) Release()                                          { _ = n.Hold(nil) }
func (n *network) Lineage(context.Context) (enforcer.Lineage, error) { return enforcer.Lineage{}, nil }

func (n *network) Open(host enforcer.Host, _ *ocispec.Translation) (err error) {
	n.host = host
	n.release, err = n.p.take("enforcer")
	return err
}

func (n *network) Connect(_ *vm.Machine, configure func(*wire.Network) error) error {
	return configure(nil)
}

func (n *network) SetPolicy(name string) ([]string, error) {
	n.host.Changed(name)
	return []string{"a note on " + name}, nil
}

func (n *network) Hold(wake func()) error {
	n.p.mu.Lock()
	defer n.p.mu.Unlock()
	n.p.wake = wake
	return nil
}

func (n *network) Close(context.Context) error {
	if n.release != nil {
		n.release()
	}
	return nil
}

// PlanRoot implements sandbox.Platform. A shared root is the real one, to which the default falls back. A root on a disk is a
// small file beside the root. It is written back only if the container asks for a native root.
func (p *Platform) PlanRoot(r rootfs.Request) (rootfs.Root, error) {
	native := r.Kind == settings.NativeRoot && !r.KindDefault
	if r.Kind != settings.BlockRoot && !native && !r.Clone || r.Pause {
		return rootfs.Plan(r)
	}
	b := &blockRoot{p: p, disk: r.Path + ".disk", hadDisk: stored.Exists(r.Path + ".disk")}
	if native {
		b.upper = r.Path
	}
	return b, nil
}

type blockRoot struct {
	p        *Platform
	disk     string
	upper    string
	hadDisk  bool
	attached *wire.Disk
}

func (b *blockRoot) Layout() rootfs.Layout {
	return rootfs.Layout{
		GuestPath: "/root", Disk: b.disk, HadDisk: b.hadDisk, Slots: true, Title: "the block root", Upper: b.upper,
		WritesBack: b.upper != "",
	}
}

func (*blockRoot) Inherit(rootfs.Saved)                          {}
func (*blockRoot) MountImage(string, []string) (*os.File, error) { return nil, errors.ErrUnsupported }
func (*blockRoot) Top() (*wire.File, error)                      { return &wire.File{Mode: 0o755}, nil }

func (b *blockRoot) Prepare(context.Context, string, int) error {
	if err := b.p.step("make disk"); err != nil || stored.Exists(b.disk) {
		return err
	}
	return os.WriteFile(b.disk, make([]byte, 4096), 0o600)
}

func (b *blockRoot) Attach(ctx context.Context, vm rootfs.VM) (_ []*wire.Disk, err error) {
	b.attached, err = vm.Attach(ctx, b.disk, true)
	return []*wire.Disk{b.attached}, err
}

func (b *blockRoot) Save(context.Context, wire.Purpose) (rootfs.Saved, error) {
	return rootfs.Saved{Image: "fake"}, nil
}

func (b *blockRoot) Restore(context.Context, rootfs.Saved) error { return b.p.step("check image") }

func (b *blockRoot) Keep(_ context.Context, disk string, _ []string) error {
	return os.Link(disk, b.disk)
}

func (b *blockRoot) Release(ctx context.Context, vm rootfs.VM) error {
	if b.attached == nil {
		return nil
	}
	return vm.Detach(ctx, b.attached)
}
