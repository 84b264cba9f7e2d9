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

	"github.com/agentvm/agentvm/internal/disk"
	"github.com/agentvm/agentvm/internal/machine"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/stored"
	"github.com/agentvm/agentvm/internal/wire"
	"github.com/agentvm/agentvm/rootfs/image"
	"github.com/agentvm/agentvm/shim/ocispec"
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
}

// planBlockRoot finds the layers, and the place for the writable disk. That is beside the snapshot's writable layer, where no
// image can have put one and no commit or checkpoint archives it. kubelet counts only what is inside that layer, and never
// starts a container again, so a pod's is made anew in there.
func (c *container) planBlockRoot(rootfs []*types.Mount, spec *specs.Spec, t *ocispec.Translation) (err error) {
	var options []string
	if len(rootfs) == 1 && rootfs[0].Type == "overlay" {
		options = rootfs[0].Options
	} else if !slices.ContainsFunc(spec.Mounts, func(m specs.Mount) bool { return ocispec.IsDockers(m.Source, c.id) }) {
		return errors.New("a block root needs an image in the overlayfs or EROFS snapshotter, or in Docker's overlay2")
	}
	b := &blockRoot{}
	if b.host, err = image.Find(t.Shares[0].Source, options, c.id); err != nil {
		return err
	}
	if b.disk = b.host.Upper + diskSuffix; c.kubernetes {
		b.disk = filepath.Join(b.host.Upper, image.DiskName)
	}
	c.block = b
	t.UseBlockRoot()
	return nil
}

func (b *blockRoot) hasDisk() bool {
	_, err := os.Lstat(b.disk)
	return !errors.Is(err, fs.ErrNotExist)
}

// checkDisks refuses disks for a container whose files the guest would have to show under other owners.
func (c *container) checkDisks(t *ocispec.Translation) error {
	if len(t.Guest.Linux.UIDMappings) > 0 && (c.block != nil || len(c.wishes.Volumes) > 0) {
		return errors.New("a container with a user namespace cannot have a block root or a block volume")
	}
	return t.CheckVolumes(c.wishes.Volumes)
}

func (p *pod) imageCache() image.Cache {
	return image.Cache{Dir: filepath.Join(p.node.StateDir, "images"), MaxBytes: int64(p.node.ImageCacheSize)}
}

func (c *container) layersDir() string { return filepath.Join(c.sandbox.Footprint.Dir, "layers", c.id) }

// makeDisks makes the files of a block root, with as many layers as there are slots for.
func (c *container) makeDisks(ctx context.Context, slots int) (err error) {
	b := c.block
	if c.kubernetes {
		slots = min(slots, podLayers)
		err = os.RemoveAll(b.disk)
	}
	if slots == 0 {
		return errors.New("the pod's VM has no room for another block root")
	}
	if err := errors.Join(err, os.MkdirAll(c.layersDir(), 0o700)); err != nil {
		return err
	}
	if b.layers, err = c.imageCache().Disks(ctx, b.host, slots, c.layersDir()); err != nil {
		return machine.ExplainFullDisk(c.node.StateDir, fmt.Errorf("make the image's disk: %w", err))
	}
	if b.hasDisk() {
		return nil
	}
	if err := disk.Format(ctx, b.disk, int64(c.wishes.DiskSize)); err != nil {
		return machine.ExplainFullDisk(filepath.Dir(b.disk), err)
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
