package shim

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/containerd/containerd/api/types"
	"github.com/containerd/log"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/agentvm/agentvm/internal/sandbox/ocispec"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/stored"
	"github.com/agentvm/agentvm/internal/vm"
	"github.com/agentvm/agentvm/internal/wire"
	"github.com/agentvm/agentvm/rootfs/disk"
	"github.com/agentvm/agentvm/rootfs/image"
)

const (
	// diskSuffix follows the name of a snapshot's writable layer. The number is the version of the disk's layout.
	diskSuffix = ".agentvm-disk-1"
	// podLayers is how many slots one of a pod's containers may take for its image.
	podLayers = 3
)

// blockRoot is a container's root, as disks.
type blockRoot struct {
	host image.Root
	// disk is the path of the writable one, which lasts as long as the container's snapshot.
	disk     string
	layers   []string
	attached []*wire.Disk
	// own is how many layers, from the top, are not the image's.
	own int
}

// planBlockRoot finds the layers, and the place for the writable disk. That is beside the snapshot's writable layer, where no
// image can have put one and no commit or checkpoint archives it. kubelet counts only what is inside that layer, and never
// starts a container again, so a pod's is made anew in there.
func (c *container) planBlockRoot(rootfs []*types.Mount, spec *specs.Spec, t *ocispec.Translation) (err error) {
	if c.block, err = c.findBlockRoot(rootfs, spec, t); err != nil {
		return err
	}
	t.UseBlockRoot()
	return os.MkdirAll(c.imageCache().Dir, 0o700)
}

// hadBlockRoot reports whether the container has files on a disk, whatever the node's default is now. A node that has never had
// a block root is spared the search.
func (c *container) hadBlockRoot(rootfs []*types.Mount, spec *specs.Spec, t *ocispec.Translation) bool {
	if _, err := os.Stat(c.imageCache().Dir); err != nil {
		return false
	}
	b, err := c.findBlockRoot(rootfs, spec, t)
	return err == nil && b.hasDisk()
}

func (c *container) findBlockRoot(rootfs []*types.Mount, spec *specs.Spec, t *ocispec.Translation) (b *blockRoot, err error) {
	var options []string
	if len(rootfs) == 1 && rootfs[0].Type == "overlay" {
		options = rootfs[0].Options
	} else if !slices.ContainsFunc(spec.Mounts, func(m specs.Mount) bool { return ocispec.IsDockers(m.Source, c.id) }) {
		return nil, errors.New("a block root needs an image in the overlayfs or EROFS snapshotter, or in Docker's overlay2")
	}
	b = &blockRoot{}
	if b.host, err = image.Find(t.Shares[0].Source, options, c.id); err != nil {
		return nil, err
	}
	if b.disk = b.host.Upper + diskSuffix; c.kubernetes {
		b.disk = filepath.Join(b.host.Upper, image.DiskName)
	}
	return b, nil
}

// inheritedLayer is the path of a layer that a clone has from its template, and its image has not. They count from the top.
func (b *blockRoot) inheritedLayer(i int) string { return fmt.Sprint(b.disk, ".layer-", i) }

func (b *blockRoot) hasDisk() bool { return exists(b.disk) }

// ownSlots is for a snapshot's manifest.
func (c *container) ownSlots() (slots []int) {
	if c.adopts {
		return c.origin.Own
	}
	for _, d := range c.block.attached[1 : 1+c.block.own] {
		slots = append(slots, int(d.GetSlot()))
	}
	return slots
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return !errors.Is(err, fs.ErrNotExist)
}

// checkDisks refuses disks for a container whose files the guest would have to show under other owners.
func (c *container) checkDisks(t *ocispec.Translation) error {
	if len(t.Guest.Linux.UIDMappings) > 0 && (c.block != nil || len(c.wishes.Volumes) > 0) {
		return errors.New("a container with a user namespace cannot have a block root or a block volume")
	}
	return t.CheckVolumes(c.wishes.Volumes)
}

func (p *pod) imageCache() image.Cache { return image.CacheOf(p.node) }

func (c *container) layersDir() string { return filepath.Join(c.sandbox.Footprint.Dir, "layers", c.id) }

// makeDisks makes the files of a block root, with as many layers as there are slots for.
func (c *container) makeDisks(ctx context.Context, slots int) (err error) {
	b := c.block
	if c.kubernetes {
		slots = min(slots, podLayers)
		err = os.RemoveAll(b.disk)
	}
	var inherited []string
	for ; exists(b.inheritedLayer(len(inherited))); slots-- {
		inherited = append(inherited, b.inheritedLayer(len(inherited)))
	}
	if slots <= 0 {
		return errors.New("the VM has no room for the layers of this block root")
	}
	if err := errors.Join(err, os.MkdirAll(c.layersDir(), 0o700)); err != nil {
		return err
	}
	if b.layers, err = c.imageCache().Disks(ctx, b.host, slots, c.layersDir()); err != nil {
		return vm.ExplainFullDisk(c.node.StateDir, fmt.Errorf("make the image's disk: %w", err))
	}
	if filepath.Base(b.layers[0]) == image.OwnName && len(b.layers) > 1 {
		b.own = 1
	}
	b.layers, b.own = slices.Insert(b.layers, b.own, inherited...), b.own+len(inherited)
	if b.hasDisk() {
		return nil
	}
	if err := disk.Format(ctx, b.disk, int64(c.wishes.DiskSize)); err != nil {
		return vm.ExplainFullDisk(filepath.Dir(b.disk), err)
	}
	return nil
}

// attachDisks gives the VM what it lacks of the container's disks, and returns what the guest is to mount.
func (c *container) attachDisks(ctx context.Context, t *ocispec.Translation) (*wire.Disks, error) {
	disks := &wire.Disks{Uid: t.Guest.Process.User.UID, Gid: t.Guest.Process.User.GID}
	if b := c.block; b != nil && len(b.layers) > 0 {
		for i, path := range append([]string{b.disk}, b.layers...) {
			d, err := c.sandbox.Machine.Attach(ctx, path, i == 0)
			if err != nil {
				return nil, c.explain(err)
			}
			b.attached = append(b.attached, d)
		}
		disks.Root = b.attached
	}
	if c.isPause() {
		return disks, nil
	}
	for i, claim := range c.claims {
		if i == len(c.blockVolumes) {
			d, err := c.sandbox.Machine.Attach(ctx, claim.Path, true)
			if err != nil {
				return nil, c.explain(err)
			}
			c.blockVolumes = append(c.blockVolumes, d)
		}
		t.BindVolume(c.blockVolumes[i], c.wishes.Volumes[i].Path)
	}
	disks.Volumes = c.blockVolumes
	return disks, nil
}

// detachDisks frees the slots of a container that has left its pod. Unless the guest has let go of them, they stay taken,
// or it would write the old filesystem's blocks to the next disk.
func (c *container) detachDisks(ctx context.Context, guestErr error) {
	if c.block == nil {
		return
	}
	err := guestErr
	for _, d := range c.block.attached {
		if err == nil {
			err = c.sandbox.Machine.Detach(ctx, d)
		}
	}
	if c.block.attached = nil; err == nil {
		err = os.RemoveAll(c.layersDir())
	}
	if err != nil && c.life.Err() == nil {
		log.G(ctx).WithError(err).Warn("the pod's VM keeps the container's disks")
	}
}

// claimVolumes makes the sandbox their one writer, until it stops.
func (p *pod) claimVolumes(volumes []settings.VolumeMount) error {
	for _, v := range volumes {
		ref := stored.Ref{Namespace: p.record.PodNamespace, Name: v.Name}
		err := ref.Check()
		if err == nil {
			var claim *disk.Claim
			if claim, err = disk.VolumesOf(p.node).Claim(ref, p.title()); err == nil {
				p.claims = append(p.claims, claim)
			}
		}
		if err != nil {
			return settings.BadAnnotation(p.annotations, settings.VolumesAnnotation, err)
		}
	}
	return nil
}
