package sandbox

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"syscall"

	"github.com/containerd/errdefs"

	"github.com/agentvm/agentvm/internal/sandbox/control"
	"github.com/agentvm/agentvm/internal/sandbox/ocispec"
	"github.com/agentvm/agentvm/internal/sandbox/snapshot"
	"github.com/agentvm/agentvm/internal/sys/problem"
	"github.com/agentvm/agentvm/internal/vm"
	"github.com/agentvm/agentvm/internal/vm/driver"
	"github.com/agentvm/agentvm/internal/wire"
)

var errPodCheckpoint = fmt.Errorf("a pod's container has no checkpoints, but `agentvm template save` saves it: %w", errdefs.ErrNotImplemented)

// save takes a snapshot of the container's VM, and calls store while the VM stands still.
func (c *Container) save(ctx context.Context, purpose wire.Purpose, store func(context.Context, *snapshot.Manifest) error) error {
	s := c.sandbox
	// A container that is being killed does not wait for its disk to be copied.
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(c.init.outputWait, cancel)()
	c.transition.RLock()
	defer c.transition.RUnlock()
	if err := c.init.require("save", Running, Paused); err != nil {
		return err
	}
	if len(s.claims) > 0 {
		return fmt.Errorf("the container has the volume %s, which has one writer and cannot go back in time with it", c.requested.Volumes[0].Name)
	}
	m, err := c.newManifest(ctx, purpose)
	if err != nil {
		return err
	}
	if c.guestResources != nil {
		if m.Resources, err = json.Marshal(ocispec.Complete(c.guestResources)); err != nil {
			return err
		}
	}
	s.membership.Lock()
	defer s.membership.Unlock()
	if len(s.workloads()) != 1 {
		return errors.New("only a pod of one container can be saved")
	}
	if purpose == wire.Purpose_CHECKPOINT {
		s.writeBackAhead(ctx)
	}
	s.refreshStats(ctx)
	return s.explain(s.machine.Snapshot(&wire.QuiesceRequest{Purpose: purpose, Container: c.guestID}, func(dir string, disks driver.Disks) error {
		if d := s.emptyDirs.disk; d != nil { // A clone gets its own emptyDirs.
			disks[d.GetSlot()], m.SpentSlots = "", append(m.SpentSlots, int(d.GetSlot()))
		}
		if err := m.Describe(s.plan.Driver, dir, disks); err != nil {
			return err
		}
		return s.withImages(m, func() error { return store(ctx, m) })
	}))
}

// withPart adds a part of the file server's state to a manifest, and calls store while that part exists.
func (s *Sandbox) withPart(m *snapshot.Manifest, name string, save func(*os.File) error, store func() error) error {
	state, err := os.Create(filepath.Join(s.plan.Footprint.Dir, name))
	if err != nil {
		return err
	}
	defer os.Remove(state.Name()) //nolint:errcheck // It goes with the sandbox.
	if err := errors.Join(save(state), state.Close(), m.Add(name, state.Name())); err != nil {
		return err
	}
	return store()
}

// withImages is withPart for the state of a native root's image.
func (s *Sandbox) withImages(m *snapshot.Manifest, store func() error) error {
	if !m.Native {
		return store()
	}
	return s.withPart(m, snapshot.ImagesFile, s.files.SaveImages, store)
}

// newManifest fills in the part of a manifest that does not need the guest.
func (c *Container) newManifest(ctx context.Context, purpose wire.Purpose) (*snapshot.Manifest, error) {
	s := c.sandbox
	root, err := c.root.Save(ctx, purpose)
	if err != nil {
		return nil, err
	}
	m := &snapshot.Manifest{
		Source: s.title(), Container: c.guestID, Shape: s.plan.Shape, Terminal: c.init.io.Terminal, Binds: c.binds,
		DiskVolumes: c.trees.volumeTargets(),
		Image:       root.Image, Native: root.Native, Own: root.OwnSlots, WritesBack: s.agentHasTrees(),
	}
	if s.origin != nil {
		m.SpentSlots = slices.Clone(s.origin.SpentSlots)
	}
	m.Lineage, err = s.network.Lineage(ctx)
	return m, err
}

// SaveTemplate saves the sandbox's one workload under a name, from which clones can start. The workload keeps running.
func (s *Sandbox) SaveTemplate(to control.Template) error {
	workloads, templates := s.workloads(), snapshot.TemplatesOf(s.node)
	if err := to.Check(); err != nil {
		return err
	}
	if len(workloads) != 1 {
		return fmt.Errorf("the pod has %d containers, and a template has one", len(workloads))
	}
	if err := templates.CheckFree(to.Ref); err != nil && !to.Replace {
		return err
	}
	s.savingTemplate.Lock()
	defer s.savingTemplate.Unlock()
	scratch := filepath.Join(s.plan.Footprint.Dir, "template")
	defer os.RemoveAll(scratch) //nolint:errcheck // It goes with the sandbox.
	err := workloads[0].save(s.life, wire.Purpose_TEMPLATE, func(ctx context.Context, m *snapshot.Manifest) error {
		return snapshot.Gather(ctx, scratch, m)
	})
	if err == nil {
		err = templates.Publish(scratch, to.Ref, to.Replace)
	}
	if _, refused := errors.AsType[vm.GuestError](err); refused {
		return control.ErrGuestRefused.WithMessage(err.Error())
	}
	if errors.Is(err, syscall.ENOSPC) {
		return problem.ExplainFullDisk(s.node.StateDir, err)
	}
	return err
}

// Checkpoint saves the container's VM into a directory, which Config.Checkpoint can name. With exit, the container then ends.
func (c *Container) Checkpoint(ctx context.Context, dir string, exit bool) error {
	s := c.sandbox
	if s.isPod {
		return errPodCheckpoint
	}
	err := c.save(context.WithoutCancel(ctx), wire.Purpose_CHECKPOINT, func(ctx context.Context, m *snapshot.Manifest) error {
		write := func() error { return snapshot.WriteCheckpoint(ctx, dir, m) }
		if err := s.withPart(m, snapshot.SharesFile, s.files.Save, write); err != nil {
			return err
		}
		c.notify(Event{Kind: ContainerCheckpointed, Checkpoint: dir})
		if exit {
			// The VM is not woken to be killed: whatever it did now, a restore would do again. The guest has synced its files.
			if s.agentHasTrees() {
				_ = c.trees.record.MarkComplete() // Without the mark, the next start compares the files as it does after a crash.
			}
			s.kill(errEnded)
		}
		return nil
	})
	if err == nil && exit {
		<-c.init.exited
	}
	return err
}
