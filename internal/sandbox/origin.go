package sandbox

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
	"github.com/agentvm/agentvm/internal/sys/problem"
	"github.com/agentvm/agentvm/internal/sys/stored"
	"github.com/agentvm/agentvm/internal/vm"
	"github.com/agentvm/agentvm/internal/vm/driver"
	"github.com/agentvm/agentvm/internal/wire"
	"github.com/agentvm/agentvm/rootfs"
	"github.com/agentvm/agentvm/rootfs/share"
)

// sharedMemory is the one mount that a clone keeps, because its processes may have mapped files there.
const sharedMemory = "/dev/shm"

// origin is the template, checkpoint or stored memory that a VM is restored from. The container that was saved in it is adopted
// by the primary container, or in a pod by the first container that joins.
type origin struct {
	*snapshot.Saved
	// hostname is the name that the restored guest takes.
	hostname string
	// diskCopy is the path of the sandbox's copy of the saved writable disk.
	diskCopy string
	adopted  bool
	// ownMemory is true for the container's own stored memory, which runs on the disk itself and not on a copy. withdrawn holds
	// that memory from the start of the VM until the start of the container.
	ownMemory bool
	withdrawn *snapshot.Withdrawal
}

func (o *origin) root() rootfs.Saved {
	return rootfs.Saved{Image: o.Image, Native: o.Native, OwnSlots: o.Own}
}

// refuse returns nil if reason is nil.
func (o *origin) refuse(reason error) error {
	if reason == nil {
		return nil
	}
	return fmt.Errorf("%s cannot be used: %w", o.Title, reason)
}

// openCheckpoint does nothing if dir is empty.
func (s *Sandbox) openCheckpoint(dir string) error {
	if dir == "" {
		return nil
	}
	if s.isPod {
		return errPodCheckpoint
	}
	saved, err := snapshot.OpenCheckpoint(dir)
	if err != nil {
		return err
	}
	s.origin, s.recorder.record.Boot = &origin{Saved: saved}, "restored"
	if len(s.primary.requested.Volumes) > 0 && len(saved.Shape.SlotNumbers()) == 0 {
		return s.origin.refuse(errors.New("its VM has no place for a volume"))
	}
	return nil
}

// planOrigin settles what the VM is restored from, if anything. A clone that has run before has files to lose, so it does not go
// back to its template: it resumes its stored memory, or else starts its own command on its files.
func (s *Sandbox) planOrigin(hostname string) (err error) {
	c := s.primary
	if s.persistent().HasMemory() {
		err = s.openMemory()
	} else if s.origin == nil && c.requested.Template != "" && !c.root.Layout().HadDisk {
		err = s.openTemplate(c.requested.Template)
	}
	if err != nil || s.origin == nil {
		return err
	}
	s.origin.hostname = hostname
	s.network.Inherit(s.origin.Lineage)
	return c.planToAdopt()
}

func (s *Sandbox) openTemplate(name string) error {
	annotations := s.primary.config.Spec.Annotations
	saved, err := snapshot.TemplatesOf(s.node).Open(stored.Ref{Namespace: s.identity.PodNamespace, Name: name})
	if err != nil {
		return settings.BadAnnotation(annotations, settings.TemplateAnnotation, err)
	}
	s.origin, s.recorder.record.Boot, s.recorder.record.Template = &origin{Saved: saved}, "clone", name
	size := settings.Size(saved.DiskSize())
	_, chosen := annotations[settings.DiskSizeAnnotation]
	if size > s.node.MaxDiskSize && !saved.Native || chosen && size>>12 != s.primary.requested.DiskSize>>12 {
		return s.origin.refuse(fmt.Errorf("its disk has %s, which is not the container's disk-size or is beyond the node's max_disk_size", size))
	}
	return nil
}

// planToAdopt checks the container against the saved one whose place it takes, if there is one.
func (c *Container) planToAdopt() error {
	o := c.sandbox.origin
	if o == nil || c.isPause() {
		return nil
	}
	c.adopts, c.guestID = true, o.Container
	c.root.Inherit(o.root())
	switch {
	case o.adopted:
		return o.refuse(errors.New("a pod that is a clone has one container"))
	case o.Terminal && !c.config.Terminal:
		return o.refuse(errors.New("its process has a terminal, so the container needs one (-t)"))
	case c.config.Terminal && !o.Terminal:
		return o.refuse(errors.New("its process has no terminal, so the container cannot have one (-t)"))
	}
	return nil
}

func (c *Container) restoreRoot(ctx context.Context) error {
	err := c.root.Restore(ctx, c.sandbox.origin.root())
	if _, mismatch := errors.AsType[rootfs.Mismatch](err); mismatch {
		return c.sandbox.origin.refuse(err)
	}
	return err
}

func (s *Sandbox) originDir() string { return filepath.Join(s.plan.Footprint.Dir, "origin") }

// restoreVM starts the VM from the origin.
func (s *Sandbox) restoreVM(ctx context.Context, options vm.Options) (err error) {
	o := s.origin
	defer o.Close()
	if s.primary.adopts {
		if err := s.primary.restoreRoot(ctx); err != nil {
			return err
		}
	}
	if options.Config.Disks, err = s.placeOrigin(ctx); err != nil {
		return problem.ExplainFullDisk(s.node.StateDir, err)
	}
	s.step("copy the disk")
	options.From, options.Purpose, options.SpentSlots = s.originDir(), o.Purpose, o.SpentSlots
	if err := s.startVM(ctx, options); err != nil {
		return o.refuse(err)
	}
	// The VMM has its own link to the memory or copy of it, which goes at the first suspend.
	return os.Remove(filepath.Join(s.originDir(), driver.MemoryFile))
}

// placeOrigin lays out the snapshot's files for the VMM. The copy of the writable disk goes beside the container's own disk. A
// pod has no such place until its container joins, so its copy goes in the jail.
func (s *Sandbox) placeOrigin(ctx context.Context) (disks driver.Disks, err error) {
	o, disk := s.origin, s.primary.root.Layout().Disk
	o.diskCopy = filepath.Join(s.originDir(), "disk")
	if disk != "" {
		o.diskCopy = disk + ".new"
	}
	if !o.ownMemory {
		if err := os.RemoveAll(o.diskCopy); err != nil {
			return disks, err
		}
		return o.Place(ctx, s.originDir(), o.diskCopy)
	}
	if disks, err = o.Place(ctx, s.originDir(), disk); err == nil {
		o.withdrawn, err = s.persistent().WithdrawMemory()
	}
	return disks, err
}

// loadPart gives the file server a part of the state that the origin's file server had.
func (s *Sandbox) loadPart(name string, load func(*os.File) error) error {
	state, err := os.Open(filepath.Join(s.originDir(), name))
	if err != nil {
		return err
	}
	return s.origin.refuse(errors.Join(load(state), state.Close()))
}

func (s *Sandbox) restoreShares(ctx context.Context) error {
	if err := s.loadPart(snapshot.SharesFile, s.files.Load); err != nil {
		return err
	}
	return s.connectFiles(ctx, wire.FilesChannel, share.Files)
}

// adopt turns the saved container into this one. A clone gets all its mounts anew, and a restored container only those it lacks.
func (c *Container) adopt(ctx context.Context, t *ocispec.Translation, disks *wire.Disks) error {
	s, o := c.sandbox, c.sandbox.origin
	r := &wire.AdoptRequest{
		Container: c.guestID, Founder: c.isPrimary(), Subpaths: t.Subpaths, Disks: disks, PodMemory: s.podMemory,
		Hostname: o.hostname, Generation: rand.Text(),
	}
	kept := o.Binds
	if o.Purpose == wire.Purpose_TEMPLATE {
		kept, r.Covers = []string{sharedMemory}, t.MountsInBinds()
		r.Unmount = slices.DeleteFunc(slices.Clone(o.Binds), func(target string) bool { return target == sharedMemory })
	} else if err := s.restoreShares(ctx); err != nil {
		return err
	}
	if o.Native {
		if err := s.loadPart(snapshot.ImagesFile, s.files.LoadImages); err != nil {
			return err
		}
	}
	r.Binds = slices.DeleteFunc(t.Binds(), func(b *wire.Bind) bool { return slices.Contains(kept, b.Target) })
	r.Stdio = c.init.connectIO()
	o.adopted, c.inGuest = true, true
	if err := c.whileConnecting(ctx, disks, func(ctx context.Context) error {
		oom, err := c.agent().Adopt(ctx, r)
		c.oomKills = oom.GetKills()
		return err
	}); err != nil {
		return s.explain(err)
	}
	limits, err := json.Marshal(ocispec.Complete(t.Guest.Linux.Resources))
	if err == nil && !bytes.Equal(limits, o.Resources) {
		_, err = c.agent().Update(ctx, &wire.UpdateRequest{Container: c.guestID, Resources: limits})
	}
	return s.explain(err)
}

// keepRestoredDisk is called once an adopted container has started, when there is no going back to the origin.
func (c *Container) keepRestoredDisk(ctx context.Context) error {
	o := c.sandbox.origin
	if o.ownMemory {
		withdrawn := o.withdrawn
		o.withdrawn = nil
		return withdrawn.Commit()
	}
	var layers []string
	if o.Purpose == wire.Purpose_TEMPLATE { // A container that restores a checkpoint has these files in its root on the host.
		for _, slot := range o.Own {
			layers = append(layers, filepath.Join(c.sandbox.originDir(), wire.SlotName(slot)))
		}
	}
	return c.root.Keep(ctx, o.diskCopy, layers)
}

// close is called once the VM has ended, or was never started. It accepts nil.
func (o *origin) close() error {
	if o == nil {
		return nil
	}
	o.Close()
	withdrawn := o.withdrawn
	o.withdrawn = nil
	return errors.Join(withdrawn.Undo(), os.RemoveAll(o.diskCopy))
}
