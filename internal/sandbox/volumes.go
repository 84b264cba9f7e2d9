package sandbox

import (
	"context"
	"slices"

	"github.com/agentvm/agentvm/internal/sandbox/ocispec"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/stored"
	"github.com/agentvm/agentvm/internal/wire"
	"github.com/agentvm/agentvm/rootfs/disk"
)

// claimVolumes makes the sandbox the only user of its block volumes, until it stops.
func (s *Sandbox) claimVolumes() error {
	for _, v := range s.primary.requested.Volumes {
		ref := stored.Ref{Namespace: s.identity.PodNamespace, Name: v.Name}
		var claim *disk.Claim
		err := ref.Check()
		if err == nil {
			claim, err = disk.VolumesOf(s.node).Claim(ref, s.title())
		}
		if err != nil {
			return settings.BadAnnotation(s.primary.config.Spec.Annotations, settings.VolumesAnnotation, err)
		}
		s.claims = append(s.claims, claim)
	}
	return nil
}

// attachDisks gives the VM the container's root and any volume that it lacks, and returns what the guest is to mount.
func (c *Container) attachDisks(ctx context.Context, t *ocispec.Translation) (disks *wire.Disks, err error) {
	s := c.sandbox
	disks = &wire.Disks{Uid: t.Guest.Process.User.UID, Gid: t.Guest.Process.User.GID}
	if err := c.attachRoot(ctx, disks); err != nil || c.isPause() {
		return disks, err
	}
	c.describeTrees(t, disks)
	for i, claim := range s.claims {
		if i == len(s.blockVolumes) {
			d, err := s.machine.Attach(ctx, claim.Path, true)
			if err != nil {
				return nil, err
			}
			s.blockVolumes = append(s.blockVolumes, d)
		}
		t.BindVolume(s.blockVolumes[i], c.requested.Volumes[i].Path)
	}
	disks.Volumes = s.blockVolumes
	if e := &s.emptyDirs; e.disk != nil {
		s.followRoom(e.disk)
		disks.Volumes, disks.Trees = append(slices.Clone(disks.Volumes), e.disk), append(disks.Trees, e.trees...)
	}
	return disks, nil
}

func (c *Container) attachRoot(ctx context.Context, disks *wire.Disks) (err error) {
	s, layout := c.sandbox, c.root.Layout()
	switch {
	case layout.Disk == "" || !s.agentHasTrees():
		return nil
	case c.adopts:
		disks.Root = []*wire.Disk{{Slot: uint32(s.origin.DiskSlot())}}
	case c.hasNewDisk():
		disks.Root = []*wire.Disk{{Slot: wire.RootSlot, Size: layout.DiskSize}}
	default:
		if disks.Root, err = c.root.Attach(ctx, s.machine); err != nil {
			return err
		}
	}
	c.rootDisk, disks.Image = disks.Root[0], layout.Image
	s.followRoom(c.rootDisk)
	disks.Top, err = c.root.Top()
	return err
}
