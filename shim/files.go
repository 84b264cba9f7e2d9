package shim

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/containerd/containerd/api/types"
	"github.com/containerd/containerd/v2/core/mount"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/sandbox/ocispec"
	"github.com/agentvm/agentvm/internal/wire"
	"github.com/agentvm/agentvm/rootfs/share"
)

// rootMount is where containerd expects a shim to mount the root. Docker mounts its own elsewhere.
func rootMount(bundle string) string { return filepath.Join(bundle, "rootfs") }

// prepareRoot mounts the root, starts the process that stands for the container in it, and runs the hooks.
func (c *container) prepareRoot(ctx context.Context, rootfs []*types.Mount, t *ocispec.Translation) (err error) {
	if err := mount.All(mount.FromProto(rootfs), rootMount(c.bundle)); err != nil {
		return fmt.Errorf("mount the container's root: %w", err)
	}
	if err := c.submitToProtection(t); err != nil {
		return err
	}
	if c.anchor, err = c.sandbox.StartAnchor(t.Shares[0].Source); err != nil {
		return err
	}
	c.pid = uint32(c.anchor.PID())
	return c.hooks.Create(ctx, c.anchor.PID(), c.sandbox.Network.Do)
}

// shareFiles returns once the guest can reach the container's root and binds.
func (c *container) shareFiles(ctx context.Context, t *ocispec.Translation) error {
	if err := c.provide(ctx, t); err != nil {
		return err
	}
	makeMountPoints := t.MakeMountPoints
	if c.adopts {
		makeMountPoints = t.RestoreMountPoints
	}
	if err := makeMountPoints(); err != nil {
		return err
	}
	t.FindCovers(c.wishes.Volumes)
	c.boundFiles = map[string]fileStamp{}
	for _, s := range t.Shares {
		if inGuest, err := c.placeVolume(ctx, t, s); err != nil {
			return err
		} else if inGuest {
			continue
		}
		if err := c.sandbox.Files.Add(s); err != nil {
			return err
		}
		c.shares = append(c.shares, s.Name)
		if stamp, isFile := stampOf(s.Source); isFile {
			c.boundFiles[s.Name] = stamp
		}
	}
	return c.sandbox.Files.Settle()
}

// placeVolume makes a container use the pod's copy of a bind, so that locks, sockets and mapped files work between
// containers. It reports whether that copy is the guest's own.
func (c *container) placeVolume(ctx context.Context, t *ocispec.Translation, s share.Share) (inGuest bool, err error) {
	if c.founder || s.Root || s.Mount != 0 || strings.HasPrefix(s.Source, c.sandbox.Footprint.Dir+"/") {
		return false, nil
	}
	place, err := c.volumes.Place(ctx, s, hasReadOnlyPart(s, t.Shares))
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
func (c *container) changedFiles() (guestPaths []string) {
	for name, before := range c.boundFiles {
		if now, _ := stampOf(before.path); now != before {
			guestPaths = append(guestPaths, wire.SharesDir+"/"+name)
		}
	}
	return guestPaths
}
