package sandbox

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/sandbox/ocispec"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/wire"
	"github.com/agentvm/agentvm/rootfs"
	"github.com/agentvm/agentvm/rootfs/share"
)

// mountRootAndRunHooks also starts the process that stands for the container, which the hooks are given.
func (c *Container) mountRootAndRunHooks(ctx context.Context, t *ocispec.Translation) (err error) {
	s := c.sandbox
	mounts := c.config.Mounts
	if c.root.Layout().WritesBack {
		if mounts, err = rootfs.WithOwnWorkDir(mounts); err != nil {
			return err
		}
	}
	if err := rootfs.MountIn(c.Bundle(), mounts); err != nil {
		return err
	}
	if c.anchor, err = s.host.StartAnchor(t.Shares[0].Source); err != nil {
		return err
	}
	return c.hooks.Create(ctx, c.PID(), s.host.InNetwork)
}

// shareFiles returns once the guest can reach the container's root and binds.
func (c *Container) shareFiles(ctx context.Context, t *ocispec.Translation) error {
	if err := c.sandbox.network.Provide(ctx, c.ID(), t); err != nil {
		return err
	}
	if err := c.settleRoot(t); err != nil {
		return err
	}
	makeMountPoints := t.MakeMountPoints
	if c.adopts {
		makeMountPoints = t.RestoreMountPoints
	}
	if err := makeMountPoints(); err != nil {
		return err
	}
	t.FindCovers(c.requested.Volumes)
	c.boundFiles = map[string]fileStamp{}
	for _, s := range t.Shares {
		if inGuest, err := c.placeVolume(ctx, t, s); err != nil {
			return err
		} else if inGuest {
			continue
		}
		if err := c.sandbox.files.Add(s); err != nil {
			return err
		}
		c.shares = append(c.shares, s.Name)
		if stamp, isFile := stampOf(s.Source); isFile {
			c.boundFiles[s.Name] = stamp
		}
	}
	if err := c.shareRoot(t); err != nil {
		return err
	}
	if !c.isPause() {
		check := t.Protectable(c.root.Layout().Title, slices.Concat(c.requested.Volumes, c.trees.onDisk))
		if err := c.sandbox.protection.add(c.ID(), check); err != nil {
			return err
		}
	}
	return c.sandbox.files.Settle()
}

// placeVolume puts an anonymous volume on a disk. It makes a container use the pod's copy of any other bind, so that locks, sockets
// and mapped files work between containers. It reports whether the volume lives in the guest, and so needs no share.
func (c *Container) placeVolume(ctx context.Context, t *ocispec.Translation, s share.Share) (inGuest bool, err error) {
	if onDisk, err := c.placeAnonymous(t, s); onDisk || err != nil {
		return onDisk, err
	}
	if c.isPrimary() || s.Root || s.Mount != 0 || strings.HasPrefix(s.Source, c.sandbox.plan.Footprint.Dir+"/") {
		return false, nil
	}
	place, err := c.sandbox.podVolumes.Place(ctx, s, hasReadOnlyPart(s, t.Shares), func(podDir, source string) (string, error) {
		reserved := 0
		if c.root.Layout().Disk != "" && !c.adopts {
			reserved = 1
		}
		return c.sandbox.placeEmptyDir(ctx, podDir, source, reserved)
	})
	if place.OnDisk {
		c.trees.onDisk = append(c.trees.onDisk, settings.VolumeMount{Name: "at " + s.Target, Path: s.Target})
	}
	if place.Path != "" {
		t.Redirect(s, place.Path, place.Subpath)
	}
	return place.InGuest, err
}

// hasReadOnlyPart reports whether another bind makes some of the same files read-only. The host enforces that only in
// the container's own share.
func hasReadOnlyPart(outer share.Share, all []share.Share) bool {
	return !outer.ReadOnly && slices.ContainsFunc(all, func(inner share.Share) bool {
		rest, inside := strings.CutPrefix(inner.Target, outer.Target+"/")
		if !inside || !inner.ReadOnly {
			return false
		}
		covered, _ := os.Stat(filepath.Join(outer.Source, rest))
		covering, _ := os.Stat(inner.Source)
		return os.SameFile(covered, covering) // It is false if either is missing.
	})
}

// fileStamp is a file, and what changes when it is written.
type fileStamp struct {
	path    string
	size    int64
	changed unix.Timespec
}

func stampOf(path string) (stamp fileStamp, isFile bool) {
	var st unix.Stat_t
	err := unix.Stat(path, &st)
	return fileStamp{path, st.Size, st.Ctim}, err == nil && st.Mode&unix.S_IFMT == unix.S_IFREG
}

// changedFiles lists the bound files that have been written since the create, as Docker does to /etc/hosts.
func (c *Container) changedFiles() (guestPaths []string) {
	for name, before := range c.boundFiles {
		if now, _ := stampOf(before.path); now != before {
			guestPaths = append(guestPaths, wire.SharesDir+"/"+name)
		}
	}
	return guestPaths
}
