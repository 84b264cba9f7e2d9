package shim

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"

	eventtypes "github.com/containerd/containerd/api/events"
	task "github.com/containerd/containerd/api/runtime/task/v2"
	runtimeoptions "github.com/containerd/containerd/api/types/runtimeoptions/v1"
	"github.com/containerd/log"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/agentvm/agentvm/internal/host/hooks"
	"github.com/agentvm/agentvm/internal/sandbox"
	"github.com/agentvm/agentvm/internal/sandbox/ocispec"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/vm"
	"github.com/agentvm/agentvm/internal/wire"
	"github.com/agentvm/agentvm/rootfs/podvolumes"
	"github.com/agentvm/agentvm/shim/stdio"
)

// create makes a container: in the VM of its pod, or else in a new one. Planning makes every check that needs no
// resources, so that most bad input is refused before any are taken.
func (s *Service) create(ctx context.Context, r *task.CreateTaskRequest) (*container, error) {
	began := time.Now()
	spec, err := ocispec.Load(r.Bundle)
	if err != nil {
		return nil, err
	}
	in := ocispec.PodOf(spec.Annotations)
	c := &container{
		id: r.ID, guestID: r.ID, namespace: s.namespace, bundle: r.Bundle, name: in.Container, founder: !in.Joins,
		events: s.events, hooks: hooks.New(r.ID, r.Bundle, spec), execs: map[string]*process{},
	}
	var translation *ocispec.Translation
	build := c.found
	if c.founder {
		translation, err = c.planToFound(r, spec, began)
		c.containers = s.all
	} else if founder := s.container(in.ID); founder == nil || !founder.kubernetes {
		err = fmt.Errorf("the container is to join the pod %s, which has no VM", in.ID)
	} else {
		c.pod, build = founder.pod, c.join
		translation, err = c.planToJoin(r, spec, s.containerWithPID)
	}
	if err != nil {
		return nil, err
	}
	c.hooks.Grace = c.node.Deadline(hookGrace)
	if err := build(ctx, r, translation); err != nil {
		if cleanupErr := c.release(context.WithoutCancel(ctx)); cleanupErr != nil {
			log.G(ctx).WithError(cleanupErr).Error("clean up after a failed create")
		}
		return nil, err
	}
	if c.founder {
		c.meter = c.sandbox.Meter(c.record.Identity(), ocispec.UsageLabels(spec.Annotations))
	}
	c.setStatus(c.first, created)
	c.events.Publish("/tasks/create", &eventtypes.TaskCreate{
		ContainerID: c.id, Bundle: c.bundle, Rootfs: r.Rootfs, Pid: c.pid,
		IO: &eventtypes.TaskIO{Stdin: r.Stdin, Stdout: r.Stdout, Stderr: r.Stderr, Terminal: r.Terminal},
	})
	go c.follow(c.first)
	go c.relaySignals()
	return c, nil
}

// planToFound checks a container against the node, and plans its VM.
func (c *container) planToFound(r *task.CreateTaskRequest, spec *specs.Spec, began time.Time) (_ *ocispec.Translation, err error) {
	in := ocispec.PodOf(spec.Annotations)
	c.pod = &pod{
		kubernetes: in.ID != "", annotations: spec.Annotations, formerShares: map[string][]string{}, lastStep: began,
		record: sandbox.Record{ID: c.id, Namespace: c.namespace, Name: ocispec.Name(c.id, spec), PodNamespace: in.Namespace, Created: began},
	}
	c.life, c.end = context.WithCancel(context.Background())
	if c.node, err = loadSettings(r.Options); err != nil {
		return nil, err
	}
	translation, err := ocispec.Translate(c.id, c.bundle, spec, nil)
	if err != nil {
		return nil, err
	}
	if err := c.planEgress(); err != nil {
		return nil, err
	}
	c.hostname = translation.Guest.Hostname
	defer func() {
		if err != nil {
			err = errors.Join(err, c.origin.close())
		}
	}()
	if err := c.planFiles(r, spec, translation); err != nil {
		return nil, err
	}
	if c.limits = ocispec.Limits(spec.Linux.Resources, sandbox.Limits{}); c.kubernetes {
		c.limits = ocispec.PodLimits(spec.Annotations)
	}
	options := sandbox.Options{
		Node: c.node, ID: c.id, Key: c.bundle, Cgroup: spec.Linux.CgroupsPath, Netns: translation.Netns, Limits: c.limits, Step: c.step,
		OnDenial: c.recordDenial, Observer: c.pod, Slots: c.wishes.Rootfs == settings.BlockRoot || len(c.wishes.Volumes) > 0,
	}
	if c.origin != nil {
		options.Shape = c.origin.Shape
	}
	if profile := translation.Guest.Linux.Seccomp; profile != nil {
		options.Seccomp, _ = json.Marshal(profile) // It came from JSON.
	}
	if spec.Process.OOMScoreAdj != nil {
		options.OOMScoreAdj = *spec.Process.OOMScoreAdj
	}
	if c.sandbox, err = sandbox.Plan(options); err != nil {
		return nil, err
	}
	if c.origin != nil {
		if err := c.origin.RunsUnder(c.sandbox.Driver.Info()); err != nil {
			return nil, c.origin.refuse(err)
		}
	}
	if c.kubernetes {
		c.memoryCap = c.sandbox.PodMemory()
	}
	if err := writeDebts(c.bundle, &c.sandbox.Footprint); err != nil {
		return nil, vm.ExplainFullDisk(c.bundle, err)
	}
	return translation, nil
}

// planFiles settles what a founder's root is, and whether it goes on from a template or checkpoint.
func (c *container) planFiles(r *task.CreateTaskRequest, spec *specs.Spec, t *ocispec.Translation) (err error) {
	if c.wishes, err = c.node.Grant(spec.Annotations); err != nil {
		return err
	}
	if c.kubernetes {
		c.podLifetime = time.Duration(c.wishes.MaxLifetime)
	} else if _, chosen := spec.Annotations[settings.RootfsAnnotation]; !chosen && c.hadBlockRoot(r.Rootfs, spec, t) {
		c.wishes.Rootfs = settings.BlockRoot
	}
	if r.Checkpoint != "" {
		if err := c.openCheckpoint(r.Checkpoint); err != nil {
			return err
		}
	}
	if c.wishes.Rootfs == settings.BlockRoot && !c.isPause() {
		if err := c.planBlockRoot(r.Rootfs, spec, t); err != nil {
			return err
		}
	}
	if err := c.checkDisks(t); err != nil {
		return err
	}
	if err := c.openTemplate(); err != nil || c.origin == nil {
		return err
	}
	if c.egress.Inherit(c.origin.Lineage); c.isPause() {
		return nil
	}
	return c.planToAdopt(r.Terminal)
}

// loadSettings reads the file that the runtime's options name, or else the node's. Clients may also send runc's
// options, which do not concern us.
func loadSettings(options *anypb.Any) (settings.Node, error) {
	var ours runtimeoptions.Options
	if strings.HasSuffix(options.GetTypeUrl(), "runtimeoptions.v1.Options") {
		if err := proto.Unmarshal(options.GetValue(), &ours); err != nil {
			return settings.Node{}, fmt.Errorf("read the runtime's options: %w", err)
		}
	}
	if ours.ConfigPath == "" && len(ours.ConfigBody) > 0 {
		return settings.Parse("the runtime's options", ours.ConfigBody)
	}
	return settings.Load(ours.ConfigPath)
}

// found takes the resources. The VM comes up beside the work on the host, which needs only the namespace.
func (c *container) found(ctx context.Context, r *task.CreateTaskRequest, t *ocispec.Translation) error {
	if err := c.claimVolumes(c.wishes.Volumes); err != nil {
		return err
	}
	if err := c.sandbox.Open(); err != nil {
		return err
	}
	if err := c.sandbox.Footprint.WriteTask(sandbox.Task{ID: c.id, Namespace: c.namespace, Bundle: c.bundle, Spec: c.hooks.Spec()}); err != nil {
		return vm.ExplainFullDisk(c.node.StateDir, err)
	}
	c.step("prepare host")
	// The hooks are left to finish if the VM fails: one that is killed may leave what its poststop cannot undo.
	vmCtx, abandonVM := context.WithCancel(ctx)
	defer abandonVM()
	var vm, host errgroup.Group
	if c.origin != nil {
		vm.Go(func() error { return c.startFromOrigin(vmCtx) })
	} else if vm.Go(func() error { return c.sandbox.Start(vmCtx) }); c.block != nil {
		vm.Go(func() error { return c.makeDisks(vmCtx, wire.Slots/2) })
	}
	host.Go(func() error { return c.openFirst(ctx, r) })
	host.Go(func() error {
		if err := c.prepareRoot(ctx, r.Rootfs, t); err != nil {
			return err
		}
		c.note(func(r *sandbox.Record) { r.TaskPID = int(c.pid) })
		if err := c.prepareEgress(t); err != nil {
			return err
		}
		return c.shareFiles(ctx, t)
	})
	if err := host.Wait(); err != nil {
		abandonVM()
		_ = vm.Wait() // The first failure is the cause.
		return err
	}
	if err := vm.Wait(); err != nil {
		return err
	}
	c.agent = c.sandbox.Machine.Agent
	c.volumes = podvolumes.New(c.life, c.agent, c.sandbox.Files.Add, c.hidden)
	c.step("attach files")
	defer c.step("create")
	return c.createInGuest(ctx, t)
}

func (c *container) openFirst(ctx context.Context, r *task.CreateTaskRequest) error {
	io, err := c.openStdio(ctx, stdio.Config{Stdin: r.Stdin, Stdout: r.Stdout, Stderr: r.Stderr, Terminal: r.Terminal}, c.id)
	if err == nil {
		c.first = c.newProcess("", io)
	}
	return err
}

func (c *container) createInGuest(ctx context.Context, t *ocispec.Translation) error {
	disks, err := c.attachDisks(ctx, t)
	if err != nil {
		return err
	}
	c.resources = t.Guest.Linux.Resources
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
	_, err = c.agent.Create(ctx, &wire.CreateRequest{
		Container: c.id, Spec: spec, Founder: c.founder, Subpaths: t.Subpaths, OwnNetwork: t.OwnNetwork, PodMemory: c.memoryCap,
		Disks: disks, Stdio: c.first.io.Connect(c.sandbox.Machine.NewStream),
	})
	return c.explain(err)
}

// explain replaces the failure of a call by the loss of the VM, if that was its cause.
func (p *pod) explain(err error) error {
	if errors.Is(err, vm.ErrLost) {
		return p.sandbox.Why()
	}
	return err
}
