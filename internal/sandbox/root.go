package sandbox

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"

	"github.com/containerd/log"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/agentvm/agentvm/internal/sandbox/ocispec"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/problem"
	"github.com/agentvm/agentvm/rootfs"
	"github.com/agentvm/agentvm/rootfs/share"
)

var errUserNamespace = errors.New("a container with a user namespace cannot have a native root, a block root or a block volume")

// planRoot chooses the container's root, and checks it and the block volumes against the spec.
func (c *Container) planRoot(t *ocispec.Translation) (err error) {
	s, spec := c.sandbox, c.config.Spec
	request := rootfs.Request{
		Node: s.node, ID: c.ID(), Path: t.Shares[0].Source, Mounts: c.config.Mounts, DiskSize: int64(c.requested.DiskSize),
		Kind: c.requested.Rootfs, KindDefault: spec.Annotations[settings.RootfsAnnotation] == "", InPod: s.isPod, Pause: c.isPause(),
		Docker: slices.ContainsFunc(spec.Mounts, func(m specs.Mount) bool { return ocispec.IsDockers(m.Source, c.ID()) }),
		Clone:  c.requested.Template != "", Unread: c.config.Unread || s.persistent().Exists(),
	}
	if filepath.Clean(request.Path) != filepath.Join(c.Bundle(), "rootfs") {
		request.Mounts = nil // The spec names another root than the one that they make.
	}
	// The guest would have to show the files on a disk under other owners.
	if len(t.Guest.Linux.UIDMappings) > 0 {
		if request.Obstacle = errUserNamespace; len(c.requested.Volumes) > 0 {
			return errUserNamespace
		}
	} else if !c.isPrimary() && s.origin == nil && s.plan.Shape.Slots && s.spareSlots() < 1 {
		request.Obstacle = errNoSlot(s)
	}
	if c.config.Checkpoint != "" {
		request.Checkpoint = new(s.origin.root())
	}
	if c.root, err = s.platform.PlanRoot(request); err != nil {
		return err
	}
	if reason := c.root.Layout().Fallback; reason != nil && !c.isPause() {
		c.logFallback(reason)
	}
	return t.CheckVolumes(c.requested.Volumes)
}

func (c *Container) logFallback(reason error) {
	log.L.WithError(reason).WithField("container", c.ID()).Warn("the container gets a shared root, which is slower to write to")
}

// openRecord reads what is known of the container's earlier runs. It must come before the disk is made.
func (c *Container) openRecord() (err error) {
	if layout := c.root.Layout(); layout.WritesBack {
		if c.trees.record, err = rootfs.OpenRecord(layout.Disk); err != nil {
			return problem.ExplainFullDisk(layout.Upper, err)
		}
	}
	return nil
}

// settleRoot falls back to a shared root if the policy has a rule for a path in the root, or if the host's layer is too large to
// copy. Hooks may have changed either, so they are known only now.
func (c *Container) settleRoot(t *ocispec.Translation) error {
	layout := c.root.Layout()
	if layout.Disk == "" {
		return nil
	}
	reason := t.Protectable(layout.Title, nil)(c.sandbox.protection.current())
	if reason == nil && layout.Optional && !layout.HadDisk {
		reason = rootfs.CheckImport(layout.Upper, layout.Disk, layout.DiskSize)
	}
	if reason == nil {
		t.PlaceRoot(layout.GuestPath)
		return nil
	}
	// Unless the last write-back was completed, the disk has files that a shared root would lack.
	if !layout.Optional || c.adopts || !c.trees.hostIsComplete() {
		return reason
	}
	c.logFallback(reason)
	c.root = rootfs.Shared()
	c.trees.close()
	if c.sandbox.isPod { // Its disk is inside the layer.
		return os.Remove(layout.Disk)
	}
	return nil
}

// shareRoot gives the file server what the guest needs to assemble the root itself.
func (c *Container) shareRoot(t *ocispec.Translation) error {
	s, layout := c.sandbox, c.root.Layout()
	if layout.Image != "" {
		tree, err := c.root.MountImage(s.plan.Footprint.Dir, t.Masked)
		if err != nil {
			return err
		}
		image := share.Share{Export: share.Export{Name: layout.Image}, Target: "/", Image: true, Tree: tree}
		c.trees.served = append(c.trees.served, image.Name)
		if err := errors.Join(s.files.Add(image), tree.Close()); err != nil {
			return err
		}
	}
	return c.addRootTree(t)
}

// keepNewDisk makes the disk that the VM came with the container's own for later starts.
func (c *Container) keepNewDisk(ctx context.Context) error {
	if !c.hasNewDisk() {
		return nil
	}
	return c.root.Keep(ctx, c.sandbox.newDisk, nil)
}

func (c *Container) hasNewDisk() bool {
	return c.sandbox.newDisk != "" && c.root.Layout().Disk != ""
}

// removeNewDisk removes the VM's own name for the disk that it came with.
func (s *Sandbox) removeNewDisk() error { return os.RemoveAll(s.newDisk) }
