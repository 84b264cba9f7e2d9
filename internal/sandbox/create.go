package sandbox

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"time"

	"github.com/containerd/log"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sync/errgroup"

	"github.com/agentvm/agentvm/internal/audit"
	"github.com/agentvm/agentvm/internal/host/hooks"
	"github.com/agentvm/agentvm/internal/sandbox/egress"
	"github.com/agentvm/agentvm/internal/sandbox/inventory"
	"github.com/agentvm/agentvm/internal/sandbox/ocispec"
	"github.com/agentvm/agentvm/internal/sandbox/resources"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/problem"
	"github.com/agentvm/agentvm/internal/vm"
	"github.com/agentvm/agentvm/internal/wire"
	"github.com/agentvm/agentvm/rootfs"
	"github.com/agentvm/agentvm/rootfs/disk"
	"github.com/agentvm/agentvm/rootfs/podvolumes"
	"github.com/agentvm/agentvm/rootfs/share"
)

// hookGrace is how long, on hardware, a hook may keep running after its create has been cancelled.
const hookGrace = 30 * time.Second

// Config describes a container.
type Config struct {
	// Node, Namespace and Platform describe the sandbox, so Join ignores them. A nil Platform means this machine.
	Node      settings.Node
	Namespace string
	Platform  Platform

	// ID names the container, and Spec is what ocispec.Load has read from its Bundle.
	ID, Bundle string
	Spec       *specs.Spec
	// Mounts make up the root. There are none if the caller has mounted it.
	Mounts []rootfs.Mount
	// Checkpoint, unless it is empty, is the directory of a checkpoint to restore.
	Checkpoint string
	// Terminal and OpenIO are for the init process.
	Terminal bool
	OpenIO   OpenIO
	// Notify, unless it is nil, is called with each event. It runs under locks, so it must neither block nor call this package.
	Notify func(Event)
	// AfterSuspend, unless it is nil, is called in a new goroutine after each suspend. Join ignores it.
	AfterSuspend func()
	// Unread is true if nobody will read the root's layer on the host, so that nothing need be written back to it.
	Unread bool
	// Deadline, unless it is zero, replaces the end of the container's max-lifetime.
	Deadline time.Time
}

// Create makes a sandbox and its primary container, whose init process then waits for Start. If it fails, or ctx ends first,
// nothing is left. It first makes every check that needs no resources, so most bad input is refused before any are taken.
func Create(ctx context.Context, config Config) (*Container, error) {
	now, pod := time.Now(), ocispec.PodOf(config.Spec.Annotations)
	id := audit.Identity{Sandbox: config.ID, Namespace: config.Namespace, Name: ocispec.Name(config.ID, config.Spec), PodNamespace: pod.Namespace}
	s := &Sandbox{
		platform: cmp.Or[Platform](config.Platform, thisMachine{}), node: config.Node, identity: id, isPod: pod.ID != "",
		formerShares: map[string][]string{},
		recorder: recorder{
			record: inventory.Record{ID: id.Sandbox, Namespace: id.Namespace, Name: id.Name, PodNamespace: id.PodNamespace, Created: now}, lastStep: now,
		},
	}
	s.life, s.end = context.WithCancel(context.Background())
	c := s.newContainer(config)
	s.primary = c
	t, err := s.planPrimary()
	if err != nil {
		return nil, errors.Join(err, s.origin.close())
	}
	if err := s.build(ctx, t); err != nil {
		return nil, c.undoCreate(ctx, err)
	}
	s.meter = s.host.Meter(id, ocispec.UsageLabels(config.Spec.Annotations))
	c.finishCreate()
	return c, nil
}

func (s *Sandbox) newContainer(config Config) *Container {
	c := &Container{sandbox: s, config: config, guestID: config.ID, hooks: hooks.New(config.ID, config.Bundle, config.Spec), execs: map[string]*Process{}}
	c.hooks.Grace = s.node.Deadline(hookGrace)
	return c
}

func (c *Container) undoCreate(ctx context.Context, cause error) error {
	if err := c.release(context.WithoutCancel(ctx)); err != nil {
		log.G(ctx).WithError(err).Error("clean up after a failed create")
	}
	return cause
}

func (c *Container) finishCreate() {
	c.sandbox.mu.Lock()
	c.sandbox.containers = append(c.sandbox.containers, c)
	c.sandbox.mu.Unlock()
	c.init.setStatus(Created)
	c.notify(Event{Kind: ContainerCreated})
	go c.init.follow()
	go c.relaySignals()
}

// planPrimary checks the primary container against the node, and plans the VM.
func (s *Sandbox) planPrimary() (*ocispec.Translation, error) {
	c, spec := s.primary, s.primary.config.Spec
	t, err := ocispec.Translate(c.ID(), c.Bundle(), spec, nil)
	if err != nil {
		return nil, err
	}
	if s.network, err = s.platform.PlanNetwork(egress.Options{Node: s.node, Identity: s.identity, Annotations: spec.Annotations, Life: s.life}); err != nil {
		return nil, err
	}
	if c.requested, err = s.node.Grant(spec.Annotations); err != nil {
		return nil, err
	}
	if err := s.openCheckpoint(c.config.Checkpoint); err != nil {
		return nil, err
	}
	if err := c.planRoot(t); err != nil {
		return nil, err
	}
	if err := s.planOrigin(t.Guest.Hostname); err != nil {
		return nil, err
	}
	if err := s.planHost(t); err != nil {
		return nil, err
	}
	s.planPodLifetime()
	return t, c.writeCleanupFile()
}

func (s *Sandbox) planHost(t *ocispec.Translation) (err error) {
	c, spec := s.primary, s.primary.config.Spec
	c.limits = ocispec.Limits(spec.Linux.Resources, resources.Limits{})
	if s.isPod {
		c.limits = ocispec.PodLimits(spec.Annotations)
	}
	options := resources.Options{
		Node: s.node, ID: c.ID(), Key: c.Bundle(), Cgroup: spec.Linux.CgroupsPath, Netns: t.Netns, Limits: c.limits,
		OnDenial: s.recordDenial, Slots: c.root.Layout().Slots || len(c.requested.Volumes) > 0,
	}
	// A new native root of the default size takes the disk that the boot cache has mounted already.
	layout := c.root.Layout()
	if s.origin != nil {
		options.Shape = s.origin.Shape
	} else if layout.Image != "" && !layout.HadDisk && c.requested.DiskSize == 0 && len(c.requested.Volumes) == 0 {
		options.Slots, options.RootDisk, s.newDisk = false, layout.DiskSize, layout.Disk+".new"
	}
	if spec.Process.OOMScoreAdj != nil {
		options.OOMScoreAdj = *spec.Process.OOMScoreAdj
	}
	if s.host, err = s.platform.PlanHost(options); err != nil {
		return err
	}
	s.plan = s.host.Plan()
	s.podMemory = s.plan.PodMemory
	if s.origin != nil {
		return s.origin.refuse(s.origin.RunsUnder(s.plan.Driver))
	}
	return nil
}

// build takes the resources. The VM starts in parallel with the work on the host, which needs only the network namespace.
func (s *Sandbox) build(ctx context.Context, t *ocispec.Translation) (err error) {
	c := s.primary
	if err := s.claimVolumes(); err != nil {
		return err
	}
	if s.files, err = s.host.Open(); err != nil {
		return err
	}
	if err := c.openRecord(); err != nil {
		return err
	}
	s.plan = s.host.Plan()
	task := inventory.Task{ID: c.ID(), Namespace: s.identity.Namespace, Bundle: c.Bundle(), Spec: c.hooks.Spec(), Users: s.plan.Users}
	if err := s.plan.Footprint.WriteTask(task); err != nil {
		return problem.ExplainFullDisk(s.node.StateDir, err)
	}
	s.step("prepare host")

	// A failure of the VM does not cancel the hooks, because a hook that is killed may leave what its poststop cannot undo.
	vmCtx, cancelVM := context.WithCancel(ctx)
	defer cancelVM()
	var forVM, forHost errgroup.Group
	options := vm.Options{
		Step: s.step, Observer: observer{s}, RootDisk: s.newDisk, Format: disk.Format,
		Progress: func() uint64 { return s.layerStatus().Progress },
	}
	if profile := t.Guest.Linux.Seccomp; profile != nil {
		options.Seccomp, _ = json.Marshal(profile) // It came from JSON.
	}
	if s.origin != nil {
		forVM.Go(func() error { return s.restoreVM(vmCtx, options) })
	} else {
		forVM.Go(func() error { return s.startVM(vmCtx, options) })
	}
	if root := c.root; s.origin == nil && s.newDisk == "" {
		forVM.Go(func() error { return root.Prepare(vmCtx, s.plan.Footprint.Dir, s.plan.Driver.DiskSlots) })
	}
	forHost.Go(func() error { return c.openInit(ctx) })
	forHost.Go(func() error { return s.prepareHost(ctx, t) })
	if err := forHost.Wait(); err != nil {
		cancelVM()
		_ = forVM.Wait() // The first failure is the cause.
		return err
	}
	if err := forVM.Wait(); err != nil {
		return err
	}
	s.podVolumes = podvolumes.New(s.life, s.machine.Agent, s.files.Add, s.protection.hidden)
	s.step("attach files")
	defer s.step("create")
	return c.createInGuest(ctx, t)
}

// prepareHost mounts the primary container's root, runs its hooks, puts the policy in force, and shares its files.
func (s *Sandbox) prepareHost(ctx context.Context, t *ocispec.Translation) error {
	if err := s.primary.mountRootAndRunHooks(ctx, t); err != nil {
		return err
	}
	s.updateRecord(func(r *inventory.Record) { r.TaskPID = s.primary.PID() })
	host := s.host.EnforcerHost()
	host.Protect, host.Fail, host.KeepOverride = s.protect, s.kill, s.persistent().KeepPolicyOverride
	host.Changed = func(name string) { s.updateRecord(func(r *inventory.Record) { r.Policy = name }) }
	var err error
	if host.Override, err = s.persistent().PolicyOverride(); err != nil {
		return err
	}
	if err := s.network.Open(host, t); err != nil {
		return err
	}
	if err := s.listenForCommands(); err != nil {
		return err
	}
	return s.primary.shareFiles(ctx, t)
}

// startVM starts the VM, and connects it to the file server. After a checkpoint, that waits until the server has its state back.
func (s *Sandbox) startVM(ctx context.Context, options vm.Options) error {
	machine, err := s.host.StartVM(ctx, options)
	if err != nil {
		return err
	}
	s.mu.Lock()
	s.machine, err = machine, s.killReason
	s.mu.Unlock()
	if err != nil {
		return err
	}
	go func() {
		<-s.files.Done()
		s.kill(s.files.Err())
	}()
	if options.Purpose != wire.Purpose_CHECKPOINT {
		if err := s.connectFiles(ctx, wire.FilesChannel, share.Files); err != nil {
			return err
		}
	}
	return s.host.SetLimits(s.primary.limits)
}

func (c *Container) openInit(ctx context.Context) error {
	io, err := c.config.OpenIO(ctx)
	if err == nil {
		c.init = c.newProcess("", io)
	}
	return err
}

func (c *Container) createInGuest(ctx context.Context, t *ocispec.Translation) error {
	s := c.sandbox
	disks, err := c.attachDisks(ctx, t)
	if err != nil {
		return s.explain(err)
	}
	c.guestResources = t.Guest.Linux.Resources
	for _, b := range t.Binds() {
		c.binds = append(c.binds, b.Target)
	}
	if c.adopts {
		return c.adopt(ctx, t, disks)
	}
	spec, err := json.Marshal(t.Guest)
	if err != nil {
		return err
	}
	c.inGuest = true
	return s.explain(c.whileConnecting(ctx, disks, func(ctx context.Context) error {
		_, err := c.agent().Create(ctx, &wire.CreateRequest{
			Container: c.ID(), Spec: spec, Founder: c.isPrimary(), Subpaths: t.Subpaths, OwnNetwork: t.OwnNetwork, PodMemory: s.podMemory,
			Disks: disks, Stdio: c.init.connectIO(),
		})
		return err
	}))
}
