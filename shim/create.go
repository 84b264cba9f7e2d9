package shim

import (
	"context"
	"encoding/json"
	"fmt"
	"path/filepath"
	"strings"
	"time"

	eventtypes "github.com/containerd/containerd/api/events"
	task "github.com/containerd/containerd/api/runtime/task/v2"
	runtimeoptions "github.com/containerd/containerd/api/types/runtimeoptions/v1"
	"github.com/containerd/containerd/v2/core/mount"
	"github.com/containerd/errdefs"
	"github.com/containerd/log"
	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/agentvm/agentvm/internal/machine"
	"github.com/agentvm/agentvm/internal/sandbox"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/wire"
	"github.com/agentvm/agentvm/shim/events"
	"github.com/agentvm/agentvm/shim/hooks"
	"github.com/agentvm/agentvm/shim/ocispec"
	"github.com/agentvm/agentvm/shim/stdio"
)

var errNoCheckpoints = fmt.Errorf("this release of agentvm has no checkpoints: %w", errdefs.ErrNotImplemented)

func create(ctx context.Context, namespace string, publisher *events.Publisher, r *task.CreateTaskRequest) (*container, error) {
	now := time.Now()
	c := &container{
		id: r.ID, namespace: namespace, bundle: r.Bundle, events: publisher, execs: map[string]*process{}, lastStep: now,
		record: sandbox.Record{ID: r.ID, Namespace: namespace, Created: now},
	}
	translation, err := c.plan(r)
	if err != nil {
		return nil, err
	}
	if err := writeDebts(c.bundle, c.sandbox.Footprint); err != nil {
		return nil, machine.ExplainFullDisk(c.bundle, err)
	}
	if err := c.build(ctx, r, translation); err != nil {
		if cleanupErr := c.release(context.WithoutCancel(ctx)); cleanupErr != nil {
			log.G(ctx).WithError(cleanupErr).Error("clean up after a failed create")
		}
		return nil, err
	}
	c.step("create")
	c.setStatus(c.first, created)
	c.events.Publish("/tasks/create", &eventtypes.TaskCreate{
		ContainerID: c.id, Bundle: c.bundle, Rootfs: r.Rootfs, Pid: c.pid,
		IO: &eventtypes.TaskIO{Stdin: r.Stdin, Stdout: r.Stdout, Stderr: r.Stderr, Terminal: r.Terminal},
	})
	go c.follow(c.first)
	go c.relaySignals()
	return c, nil
}

// plan makes every check that needs no resources, so that most bad input is refused before any are taken.
func (c *container) plan(r *task.CreateTaskRequest) (_ *ocispec.Translation, err error) {
	if r.Checkpoint != "" {
		return nil, errNoCheckpoints
	}
	if c.node, err = loadSettings(r.Options); err != nil {
		return nil, err
	}
	spec, err := ocispec.Load(c.bundle)
	if err != nil {
		return nil, err
	}
	translation, err := ocispec.Translate(c.id, c.bundle, spec)
	if err != nil {
		return nil, err
	}
	c.hooks = hooks.New(c.id, c.bundle, spec)
	c.record.Name = spec.Annotations["nerdctl/name"]
	if err := c.planEgress(spec); err != nil {
		return nil, err
	}
	c.limits = ocispec.Limits(spec.Linux.Resources, sandbox.Limits{})
	options := sandbox.Options{
		Node: c.node, ID: c.id, Key: c.bundle, Cgroup: spec.Linux.CgroupsPath, Netns: translation.Netns, Limits: c.limits, Step: c.step,
		OnDenial: c.recordDenial,
	}
	if spec.Process.OOMScoreAdj != nil {
		options.OOMScoreAdj = *spec.Process.OOMScoreAdj
	}
	c.sandbox, err = sandbox.Plan(options)
	return translation, err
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

// build takes the resources. The VM comes up beside the work on the host, which needs only the namespace.
func (c *container) build(ctx context.Context, r *task.CreateTaskRequest, translation *ocispec.Translation) error {
	if err := c.sandbox.Open(); err != nil {
		return err
	}
	c.step("prepare host")
	// The hooks are left to finish if the VM fails: one that is killed may leave what its poststop cannot undo.
	vmCtx, abandonVM := context.WithCancel(ctx)
	defer abandonVM()
	var vm, host errgroup.Group
	vm.Go(func() error { return c.sandbox.Start(vmCtx) })
	host.Go(func() error { return c.prepareRoot(ctx, r, translation) })
	host.Go(func() error {
		io, err := c.openStdio(ctx, stdio.Config{Stdin: r.Stdin, Stdout: r.Stdout, Stderr: r.Stderr, Terminal: r.Terminal}, c.id)
		if err == nil {
			c.first = c.newProcess("", io)
		}
		return err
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
	c.step("attach files")

	spec, err := json.Marshal(translation.Guest)
	if err != nil {
		return err
	}
	_, err = c.agent.Create(ctx, &wire.CreateRequest{Container: c.id, Spec: spec, Stdio: c.first.io.Connect(c.sandbox.Machine.NewStream)})
	return c.explain(err)
}

func (c *container) prepareRoot(ctx context.Context, r *task.CreateTaskRequest, translation *ocispec.Translation) (err error) {
	if err := mount.All(mount.FromProto(r.Rootfs), rootMount(c.bundle)); err != nil {
		return fmt.Errorf("mount the container's root: %w", err)
	}
	if c.anchor, err = c.sandbox.StartAnchor(translation.Shares[0].Source); err != nil {
		return err
	}
	c.pid, c.record.TaskPID = uint32(c.anchor.PID()), c.anchor.PID()
	if err := c.hooks.Create(ctx, c.anchor.PID(), c.sandbox.Network.Do); err != nil {
		return err
	}
	return c.prepareEgress(ctx, translation)
}

func (c *container) shareFiles(translation *ocispec.Translation) error {
	if err := translation.MakeMountPoints(); err != nil {
		return err
	}
	for _, s := range translation.Shares {
		if err := c.sandbox.Files.Add(s); err != nil {
			return err
		}
	}
	return nil
}

// rootMount is where containerd expects a shim to mount the root. Docker mounts its own elsewhere.
func rootMount(bundle string) string { return filepath.Join(bundle, "rootfs") }

// explain replaces the failure of a call by the loss of the VM, if that was its cause.
func (c *container) explain(err error) error {
	if err == machine.ErrLost {
		return c.sandbox.Why()
	}
	return err
}
