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

// PlaceRoot runs the container from a root that the guest assembles at guestPath. The file server then
// keeps the host's root read-only, and uses it to resolve the image's symlinks to protected paths.
func (t *Translation) PlaceRoot(guestPath string) {
	t.rootInGuest, t.Shares[0].ReadOnly, t.Guest.Root.Path = true, true, guestPath
}

// isBelow reports whether path is dir or is inside dir.
func isBelow(path, dir string) bool {
	return strings.HasPrefix(filepath.Join("/", path)+"/", strings.TrimSuffix(dir, "/")+"/")
}

// CheckVolumes refuses a block volume whose path is already a mount point in the container.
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

// Protectable returns a function that checks a policy's file rules. It refuses a path on a disk, because the host sees only the
// disk's blocks. rootDisk names the root if that is on a disk. The root must be mounted whenever the function is called.
func (t *Translation) Protectable(rootDisk string, volumes []settings.VolumeMount) func(share.Rules) error {
	root := t.Shares[0].Source
	resolve := func(path string) string {
		resolved, _ := securejoin.SecureJoin(root, path) // A loop of links leads to the root.
		return filepath.Join("/", strings.TrimPrefix(resolved, filepath.Clean(root)))
	}
	disks := map[string]string{} // each disk's name by mount point, and empty for other mounts
	for _, m := range t.Guest.Mounts {
		disks[filepath.Join("/", m.Destination)] = ""
	}
	disks["/"] = rootDisk
	for _, v := range volumes {
		disks[v.Path] = "the volume " + v.Name
	}
	check := func(verb, entry, path string) error {
		// The image's symlinks do not apply below another mount.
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
		if rootDisk == "" && len(volumes) == 0 {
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

// diskOf finds a disk that holds path or anything below it, and the innermost mount that contains path.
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
