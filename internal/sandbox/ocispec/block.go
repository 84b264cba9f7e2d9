package ocispec

import (
	"cmp"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	securejoin "github.com/cyphar/filepath-securejoin"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/wire"
	"github.com/agentvm/agentvm/rootfs/share"
)

// PlaceRoot runs the container from a root that the guest assembles at guestPath, unless that is empty. The file server then
// keeps the host's root read-only, to follow the image's links to protected paths.
func (t *Translation) PlaceRoot(guestPath string) {
	if guestPath != "" {
		t.rootInGuest, t.Shares[0].ReadOnly, t.Guest.Root.Path = true, true, guestPath
	}
}

// isBelow also holds for the directory itself.
func isBelow(path, dir string) bool {
	return strings.HasPrefix(filepath.Join("/", path)+"/", strings.TrimSuffix(dir, "/")+"/")
}

// CheckVolumes refuses one whose path has another mount.
func (t *Translation) CheckVolumes(volumes []settings.VolumeMount) error {
	for _, v := range volumes {
		if slices.ContainsFunc(t.Guest.Mounts, func(m specs.Mount) bool { return filepath.Join("/", m.Destination) == v.Path }) {
			return fmt.Errorf("the volume %s cannot be at %s, where the container has another mount", v.Name, v.Path)
		}
	}
	return nil
}

// BindVolume mounts a block volume, before whatever is mounted inside it.
func (t *Translation) BindVolume(d *wire.Disk, target string) {
	t.Guest.Mounts = withVolume(t.Guest.Mounts, specs.Mount{
		Destination: target, Type: "bind", Options: []string{"bind", "nodev"}, Source: wire.DiskPath(int(d.GetSlot())) + "/" + wire.VolumeData,
	})
}

func withVolume(mounts []specs.Mount, volume specs.Mount) []specs.Mount {
	i := slices.IndexFunc(mounts, func(m specs.Mount) bool { return isBelow(m.Destination, volume.Destination) })
	if i < 0 {
		i = len(mounts)
	}
	return slices.Insert(mounts, i, volume)
}

// Binds lists what the container has mounted from shares and volumes.
func (t *Translation) Binds() (binds []*wire.Bind) {
	for _, m := range t.Guest.Mounts {
		if isBind(m) && !isBelow(m.Source, "/dev") {
			binds = append(binds, &wire.Bind{Source: m.Source, Target: filepath.Join("/", m.Destination), Options: m.Options})
		}
	}
	return binds
}

// Protectable returns the check of a policy's rules, which refuses a path on a disk: the host sees nothing but its blocks.
// The root must be mounted whenever that is called.
func (t *Translation) Protectable(volumes []settings.VolumeMount) func(share.Rules) error {
	root := t.Shares[0].Source
	resolve := func(path string) string {
		resolved, _ := securejoin.SecureJoin(root, path) // A loop of links leads to the root.
		return filepath.Join("/", strings.TrimPrefix(resolved, filepath.Clean(root)))
	}
	disks := map[string]string{"/": ""} // by mount point, and empty for what is not a disk
	for _, m := range t.Guest.Mounts {
		disks[filepath.Join("/", m.Destination)] = ""
	}
	if t.rootInGuest {
		disks["/"] = "the block root"
	}
	for _, v := range volumes {
		disks[v.Path] = "the volume " + v.Name
	}
	check := func(verb, entry, path string) error {
		// Below a mount, the image's links do not count.
		disk, mountPoint := diskOf(disks, path, filepath.Clean)
		if mountPoint == "/" {
			disk, _ = diskOf(disks, resolve(path), resolve)
		}
		if disk != "" {
			return fmt.Errorf("the policy %s %s, but the host cannot enforce that on %s: put the path in a bind mount", verb, entry, disk)
		}
		return nil
	}
	return func(rules share.Rules) (err error) {
		if !t.rootInGuest && len(volumes) == 0 {
			return nil
		}
		for _, entry := range rules.Protect {
			if entry != share.Git {
				err = cmp.Or(err, check("protects", entry, entry))
			}
		}
		for _, entry := range rules.Hide {
			if hidden := share.Hidden(entry); !hidden.InAnyBind() {
				err = cmp.Or(err, check("hides", entry, hidden.Base()))
			}
		}
		return err
	}
}

// diskOf finds a disk that has a path or a part of it, and the innermost mount that the path is in.
func diskOf(disks map[string]string, path string, resolve func(string) string) (disk, innermost string) {
	for mountPoint, name := range disks {
		switch at := resolve(mountPoint); {
		case name != "" && at != "/" && isBelow(at, path):
			return name, at
		case isBelow(path, at) && len(at) > len(innermost):
			disk, innermost = name, at
		}
	}
	return disk, innermost
}
