package shim

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/agentvm/agentvm/internal/sandbox/ocispec"
	"github.com/agentvm/agentvm/internal/sandbox/snapshot"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/sparse"
	"github.com/agentvm/agentvm/internal/sys/stored"
	"github.com/agentvm/agentvm/internal/vm"
	"github.com/agentvm/agentvm/internal/vm/driver"
	"github.com/agentvm/agentvm/internal/wire"
)

// sharedMemory is the one mount that a clone keeps, because its processes may have mapped files there.
const sharedMemory = "/dev/shm"

// origin is the template, checkpoint or saved memory that a VM comes from. The container in it is adopted by the founder, or
// in a pod by the first that joins.
type origin struct {
	*snapshot.Saved
	// disk is the copy of its writable disk.
	disk    string
	adopted bool
	// resumes is true for the container's own saved memory, which runs on the disk itself and has no copy. memory is that,
	// from the start of the VM until the start of the container.
	resumes bool
	memory  *snapshot.Withdrawal
}

// openCheckpoint gives the container the kind of root that it had.
func (c *container) openCheckpoint(dir string) error {
	if c.kubernetes {
		return errPodCheckpoint
	}
	saved, err := snapshot.OpenCheckpoint(dir)
	if err != nil {
		return err
	}
	c.origin, c.record.Boot, c.wishes.Rootfs = &origin{Saved: saved}, "restored", settings.SharedRoot
	if saved.Image != "" {
		c.wishes.Rootfs = settings.BlockRoot
	}
	if len(c.wishes.Volumes) > 0 && !saved.Shape.Slots {
		return c.origin.refuse(errors.New("its VM has no place for a volume"))
	}
	return nil
}

// openTemplate does nothing for a clone that has run before. That has files to lose, so it starts its own command on them,
// unless it has saved memory.
func (c *container) openTemplate() error {
	if c.persistent().HasMemory() {
		return c.openMemory()
	}
	if c.origin != nil || c.wishes.Template == "" || c.block != nil && c.block.hasDisk() {
		return nil
	}
	saved, err := snapshot.TemplatesOf(c.node).Open(stored.Ref{Namespace: c.record.PodNamespace, Name: c.wishes.Template})
	if err != nil {
		return settings.BadAnnotation(c.annotations, settings.TemplateAnnotation, err)
	}
	c.origin, c.record.Boot, c.record.Template = &origin{Saved: saved}, "clone", c.wishes.Template
	size := settings.Size(saved.DiskSize())
	if _, chosen := c.annotations[settings.DiskSizeAnnotation]; size > c.node.MaxDiskSize || chosen && size>>12 != c.wishes.DiskSize>>12 {
		return c.origin.refuse(fmt.Errorf("its disk has %s, which is not the container's disk-size or is beyond the node's max_disk_size", size))
	}
	return nil
}

func (o *origin) refuse(reason error) error {
	return fmt.Errorf("%s cannot be used: %w", o.Title, reason)
}

// planToAdopt checks the container against the one whose place it takes.
func (c *container) planToAdopt(terminal bool) error {
	o := c.origin
	c.adopts, c.guestID = true, o.Container
	switch {
	case o.adopted:
		return o.refuse(errors.New("a pod that is a clone has one container"))
	case o.Terminal && !terminal:
		return o.refuse(errors.New("its process has a terminal, so the container needs one (-t)"))
	case terminal && !o.Terminal:
		return o.refuse(errors.New("its process has no terminal, so the container cannot have one (-t)"))
	}
	return nil
}

// checkImage comes before the VM runs, unless the container joins a pod.
func (c *container) checkImage(ctx context.Context) error {
	if c.origin.Image == "" {
		return nil
	}
	if c.block == nil {
		return c.origin.refuse(errors.New("it needs a block root"))
	}
	digest, err := c.imageCache().Digest(ctx, c.block.host)
	if err == nil && digest != c.origin.Image {
		return c.origin.refuse(errors.New("it was saved from another image"))
	}
	return err
}

func (p *pod) originDir() string { return filepath.Join(p.sandbox.Footprint.Dir, "origin") }

// startFromOrigin restores the VM, on a copy of the disk. A pod's container has no snapshot yet to keep that in.
func (c *container) startFromOrigin(ctx context.Context) error {
	o := c.origin
	defer o.Close()
	if o.disk = filepath.Join(c.originDir(), "disk"); c.adopts {
		if err := c.checkImage(ctx); err != nil {
			return err
		}
		if c.block != nil {
			o.disk = c.block.disk + ".new"
		}
	}
	disks, err := c.placeOrigin(ctx)
	if err != nil {
		return vm.ExplainFullDisk(c.node.StateDir, err)
	}
	c.step("copy the disk")
	if err := c.sandbox.Restore(ctx, c.originDir(), o.Purpose, disks); err != nil {
		return o.refuse(err)
	}
	// The VMM has its own link or copy, which goes at the first suspend.
	return os.Remove(filepath.Join(c.originDir(), driver.MemoryFile))
}

// placeOrigin lays out the snapshot to restore.
func (c *container) placeOrigin(ctx context.Context) (disks driver.Disks, err error) {
	o := c.origin
	if !o.resumes {
		if err := os.RemoveAll(o.disk); err != nil {
			return disks, err
		}
		return o.Place(ctx, c.originDir(), o.disk)
	}
	if disks, err = o.Place(ctx, c.originDir(), c.block.disk); err == nil {
		o.memory, err = c.persistent().WithdrawMemory()
	}
	return disks, err
}

// continueShares has the file server take up where a checkpoint's left off.
func (c *container) continueShares(ctx context.Context) error {
	state, err := os.Open(filepath.Join(c.originDir(), snapshot.SharesFile))
	if err != nil {
		return err
	}
	if err := errors.Join(c.sandbox.Files.Load(state), state.Close()); err != nil {
		return c.origin.refuse(err)
	}
	return c.sandbox.ConnectFiles(ctx)
}

// adopt makes the saved container this one. A clone gets all its mounts anew, and a restored container only those it lacks.
func (c *container) adopt(ctx context.Context, t *ocispec.Translation, disks *wire.Disks) error {
	o := c.origin
	r := &wire.AdoptRequest{
		Container: c.guestID, Founder: c.founder, Subpaths: t.Subpaths, Disks: disks, PodMemory: c.memoryCap,
		Hostname: c.hostname, Generation: rand.Text(),
	}
	kept := o.Binds
	if o.Purpose == wire.Purpose_TEMPLATE {
		kept, r.Unmount = []string{sharedMemory}, slices.DeleteFunc(slices.Clone(o.Binds), func(target string) bool { return target == sharedMemory })
		r.Covers = t.MountsInBinds()
	} else if err := c.continueShares(ctx); err != nil {
		return err
	}
	r.Binds = slices.DeleteFunc(t.Binds(), func(b *wire.Bind) bool { return slices.Contains(kept, b.Target) })
	r.Stdio = c.first.io.Connect(c.sandbox.Machine.NewStream)
	o.adopted, c.inGuest = true, true
	oom, err := c.agent.Adopt(ctx, r)
	if err != nil {
		return c.explain(err)
	}
	c.oomKills = oom.Kills
	if limits, err := json.Marshal(ocispec.Complete(t.Guest.Linux.Resources)); err != nil {
		return err
	} else if !bytes.Equal(limits, o.Resources) {
		if _, err := c.agent.Update(ctx, &wire.UpdateRequest{Container: c.guestID, Resources: limits}); err != nil {
			return c.explain(err)
		}
	}
	return nil
}

// keepDisk makes the copy the container's own, once it has started. The VM goes on using the first name.
func (c *container) keepDisk(ctx context.Context) error {
	if c.block == nil || c.kubernetes {
		return nil
	}
	o := c.origin
	if memory := o.memory; o.resumes {
		o.memory = nil
		return memory.Commit()
	}
	// Where a checkpoint is restored, the host's root has what it had.
	for i := 0; o.Purpose == wire.Purpose_TEMPLATE && i < len(o.Own); i++ {
		kept := c.block.inheritedLayer(i)
		if err := errors.Join(os.RemoveAll(kept), sparse.CopyFile(ctx, kept, filepath.Join(c.originDir(), wire.SlotName(o.Own[i])), 0o444)); err != nil {
			return err
		}
	}
	link := o.disk + "-link"
	if err := errors.Join(os.RemoveAll(link), os.Link(o.disk, link)); err != nil {
		return err
	}
	return os.Rename(link, c.block.disk)
}

// close follows the end of the VM.
func (o *origin) close() error {
	if o == nil {
		return nil
	}
	o.Close()
	memory := o.memory
	o.memory = nil
	return errors.Join(memory.Undo(), os.RemoveAll(o.disk))
}
