package shim

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	eventtypes "github.com/containerd/containerd/api/events"
	task "github.com/containerd/containerd/api/runtime/task/v2"
	runcoptions "github.com/containerd/containerd/api/types/runc/options"
	"github.com/containerd/errdefs"
	"google.golang.org/protobuf/proto"

	"github.com/agentvm/agentvm/internal/sandbox/control"
	"github.com/agentvm/agentvm/internal/sandbox/ocispec"
	"github.com/agentvm/agentvm/internal/sandbox/snapshot"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/vm"
	"github.com/agentvm/agentvm/internal/vm/driver"
	"github.com/agentvm/agentvm/internal/wire"
)

var errPodCheckpoint = fmt.Errorf("a pod's container has no checkpoints, but `agentvm template save` saves it: %w", errdefs.ErrNotImplemented)

// save makes a snapshot of the container's VM, and gives it to store while the VM stands still.
func (c *container) save(ctx context.Context, purpose wire.Purpose, store func(context.Context, *snapshot.Manifest) error) (err error) {
	// A container that is being killed does not wait for its disk to be copied.
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(c.first.patient, cancel)()
	c.transition.RLock()
	defer c.transition.RUnlock()
	if err := c.require(c.first, "save", running, paused); err != nil {
		return err
	}
	if len(c.claims) > 0 {
		return fmt.Errorf("the container has the volume %s, which has one writer and cannot go back in time with it", c.wishes.Volumes[0].Name)
	}
	m, err := c.describe(ctx)
	if err != nil {
		return err
	}
	if c.resources != nil {
		if m.Resources, err = json.Marshal(ocispec.Complete(c.resources)); err != nil {
			return err
		}
	}
	c.members.Lock()
	defer c.members.Unlock()
	if len(c.workloads()) != 1 {
		return errors.New("only a pod of one container can be saved")
	}
	c.sampleAll(ctx)
	return c.explain(c.sandbox.Machine.Snapshot(&wire.QuiesceRequest{Purpose: purpose, Container: c.guestID}, func(dir string, disks driver.Disks) error {
		if err := m.Describe(c.sandbox.Driver.Info(), dir, disks); err != nil {
			return err
		}
		return store(ctx, m)
	}))
}

// describe begins a snapshot's manifest, with what never changes. It does not need the guest.
func (c *container) describe(ctx context.Context) (m *snapshot.Manifest, err error) {
	m = &snapshot.Manifest{Source: c.title(), Container: c.guestID, Shape: c.sandbox.Shape, Terminal: c.first.io.Terminal, Binds: c.binds}
	if c.block != nil {
		m.Own = c.ownSlots()
		if m.Image, err = c.imageCache().Digest(ctx, c.block.host); err != nil {
			return nil, err
		}
	}
	m.Lineage, err = c.egress.Lineage(ctx)
	return m, err
}

// saveTemplate answers the agentvm command.
func (p *pod) saveTemplate(to control.Template) error {
	workloads, templates := p.workloads(), snapshot.TemplatesOf(p.node)
	switch err := to.Check(); {
	case err != nil:
		return err
	case len(workloads) != 1:
		return fmt.Errorf("the pod has %d containers, and a template has one", len(workloads))
	case workloads[0].block == nil:
		return fmt.Errorf("a template needs a block root: run the container with the annotation %s=block", settings.RootfsAnnotation)
	case !to.Replace && templates.CheckFree(to.Ref) != nil:
		return templates.CheckFree(to.Ref)
	}
	p.saving.Lock()
	defer p.saving.Unlock()
	scratch := filepath.Join(p.sandbox.Footprint.Dir, "template")
	defer os.RemoveAll(scratch) //nolint:errcheck // It goes with the sandbox.
	err := workloads[0].save(p.life, wire.Purpose_TEMPLATE, func(ctx context.Context, m *snapshot.Manifest) error {
		return snapshot.Gather(ctx, scratch, m)
	})
	if err == nil {
		err = templates.Publish(scratch, to.Ref, to.Replace)
	}
	if errors.Is(err, syscall.ENOSPC) {
		return vm.ExplainFullDisk(p.node.StateDir, err)
	}
	return err
}

// checkpoint answers containerd, whose clients send runc's options or none.
func (c *container) checkpoint(ctx context.Context, r *task.CheckpointTaskRequest) error {
	var options runcoptions.CheckpointOptions
	if strings.HasSuffix(r.Options.GetTypeUrl(), "CheckpointOptions") {
		if err := proto.Unmarshal(r.Options.GetValue(), &options); err != nil {
			return fmt.Errorf("read the checkpoint's options: %w", errdefs.ErrInvalidArgument)
		}
	}
	if c.kubernetes {
		return errPodCheckpoint
	}
	err := c.save(ctx, wire.Purpose_CHECKPOINT, func(ctx context.Context, m *snapshot.Manifest) error {
		state, err := os.Create(filepath.Join(c.sandbox.Footprint.Dir, snapshot.SharesFile))
		if err != nil {
			return err
		}
		defer os.Remove(state.Name()) //nolint:errcheck // It goes with the sandbox.
		if err := errors.Join(c.sandbox.Files.Save(state), state.Close(), m.Add(snapshot.SharesFile, state.Name())); err != nil {
			return err
		}
		if err := snapshot.WriteCheckpoint(ctx, r.Path, m); err != nil {
			return err
		}
		c.events.Publish("/tasks/checkpointed", &eventtypes.TaskCheckpointed{ContainerID: c.id, Checkpoint: r.Path})
		if options.Exit {
			// The VM is not woken to be killed: whatever it did now, a restore would do again. The guest has synced its files.
			c.sandbox.Kill(errEnded)
		}
		return nil
	})
	if err == nil && options.Exit {
		<-c.first.exited
	}
	return err
}
