package ocispec

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	securejoin "github.com/cyphar/filepath-securejoin"
	"github.com/moby/sys/mountinfo"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire"
	"github.com/agentvm/agentvm/rootfs/share"
)

// guestFilesystems need nothing from the host.
var guestFilesystems = []string{"proc", "sysfs", "tmpfs", "ramfs", "devpts", "mqueue", "cgroup", "cgroup2"}

func isBind(m specs.Mount) bool {
	return m.Type == "bind" || slices.Contains(m.Options, "bind") || slices.Contains(m.Options, "rbind")
}

func inBundle(bundle, path string) string {
	if filepath.IsAbs(path) {
		return path
	}
	return filepath.Join(bundle, path)
}

// addShare names and adds a share, and returns its path in the guest.
func (t *Translation) addShare(s share.Share) string {
	s.Name, s.Container = fmt.Sprintf("%s-%d", t.id, len(t.Shares)), t.id
	t.Shares = append(t.Shares, s)
	return guestPath(s)
}

func guestPath(s share.Share) string { return wire.SharesDir + "/" + s.Name }

// Redirect mounts the guest's path source, or a subpath of source, in place of a share.
func (t *Translation) Redirect(s share.Share, source, subpath string) {
	if subpath != "" {
		part := &wire.Subpath{Volume: source, Path: subpath, Source: filepath.Join(wire.BundlesDir, t.id, s.Name)}
		t.Subpaths, source = append(t.Subpaths, part), part.Source
	}
	for i, m := range t.Guest.Mounts {
		if m.Source == guestPath(s) {
			t.Guest.Mounts[i].Source = source
		}
	}
}

func (t *Translation) addMounts(bundle string, spec *specs.Spec) error {
	t.Guest.Root = &specs.Root{Readonly: spec.Root.Readonly, Path: t.addShare(share.Share{
		Export: share.Export{Root: true}, Source: inBundle(bundle, spec.Root.Path), Target: "/",
		ReadOnly: spec.Root.Readonly, Recursive: true,
	})}
	for _, m := range spec.Mounts {
		m.Options = slices.DeleteFunc(slices.Clone(m.Options), hostOnlyOption)
		var err error
		switch {
		case isBind(m):
			m, err = t.bind(bundle, m)
		case !slices.Contains(guestFilesystems, m.Type):
			err = fmt.Errorf("the %q filesystem at %s cannot be mounted in a VM: mount it on the host, and bind that", m.Type, m.Destination)
		}
		if err != nil {
			return err
		}
		t.Guest.Mounts = append(t.Guest.Mounts, m)
		if err := t.bindWritableSubmounts(m); err != nil {
			return err
		}
	}
	return nil
}

// bindWritableSubmounts shares the writable host mounts below m, which must be the mount added last. Kubernetes promises that a
// read-only volume leaves its submounts writable, unless the pod asks otherwise. Outside Kubernetes they become read-only.
func (t *Translation) bindWritableSubmounts(m specs.Mount) error {
	s := t.Shares[len(t.Shares)-1]
	if t.peers == nil || m.Source != guestPath(s) || !s.ReadOnly || !s.Recursive || slices.Contains(m.Options, "rro") {
		return nil
	}
	top, err := filepath.EvalSymlinks(s.Source)
	if err != nil {
		return err
	}
	all, err := mountinfo.GetMounts(mountinfo.PrefixFilter(top))
	for _, sub := range all {
		rest, _ := filepath.Rel(top, sub.Mountpoint) // Both are absolute.
		if rest == "." || !isWritableStorage(sub) {
			continue
		}
		target := filepath.Join(s.Target, rest)
		t.Guest.Mounts = append(t.Guest.Mounts, specs.Mount{
			Destination: target, Type: "bind", Options: []string{"bind"},
			Source: t.addShare(share.Share{Source: sub.Mountpoint, Target: target, Mount: sub.ID}),
		})
	}
	return err
}

// isWritableStorage is false for a mount that another mount hides, and for filesystems whose writes control the host's kernel.
func isWritableStorage(m *mountinfo.Info) bool {
	if !strings.HasPrefix(m.Options, "rw") || slices.Contains([]string{"devtmpfs", "efivarfs", "hugetlbfs"}, m.FSType) ||
		!share.IsTopOfMount(unix.AT_FDCWD, m.Mountpoint, m.ID) {
		return false
	}
	var disk unix.Statfs_t
	info, err := os.Stat(m.Mountpoint)
	return err == nil && info.IsDir() && unix.Statfs(m.Mountpoint, &disk) == nil && disk.Blocks > 0
}

// BindReadOnly adds a read-only bind mount that agentvm provides, on top of all other mounts.
func (t *Translation) BindReadOnly(source, target string) {
	t.Guest.Mounts = append(t.Guest.Mounts, specs.Mount{
		Destination: target, Type: "bind", Options: []string{"bind", "ro"},
		Source: t.addShare(share.Share{Source: source, Target: target, ReadOnly: true, Provided: true}),
	})
}

// hostOnlyOption matches SELinux labels.
func hostOnlyOption(option string) bool { return strings.Contains(option, "context=") }

func (t *Translation) bind(bundle string, m specs.Mount) (specs.Mount, error) {
	if err := t.checkPropagation(m); err != nil {
		return m, err
	}
	m.Options = slices.DeleteFunc(m.Options, propagates)
	source := inBundle(bundle, m.Source)
	var st unix.Stat_t
	if err := unix.Stat(source, &st); err != nil {
		return m, fmt.Errorf("bind %s at %s: %w", source, m.Destination, err)
	}
	switch kind := st.Mode & unix.S_IFMT; kind {
	case unix.S_IFSOCK:
		return m, fmt.Errorf("the host socket %s cannot be bound into a VM, which has its own kernel: reach the service over the network", source)
	case unix.S_IFIFO:
		return m, fmt.Errorf("the host FIFO %s cannot be bound into a VM, which has its own kernel", source)
	case unix.S_IFCHR, unix.S_IFBLK:
		var ok bool
		if m.Source, ok = guestDevice(int64(unix.Major(st.Rdev)), int64(unix.Minor(st.Rdev))); !ok || kind == unix.S_IFBLK {
			return m, refuseDevice(source)
		}
		return m, nil
	}
	var disk unix.Statfs_t
	if st.Mode&unix.S_IFMT == unix.S_IFREG && st.Size == 0 && unix.Statfs(source, &disk) == nil && share.IsGenerated(disk.Type) {
		return m, fmt.Errorf("%s is a file of the host's kernel, which a VM would read as empty: bind a copy of it", source)
	}
	if t.peers == nil && filepath.Clean(m.Destination) == "/dev/shm" && unix.Statfs(source, &disk) == nil && disk.Type == unix.TMPFS_MAGIC {
		return specs.Mount{Destination: m.Destination, Type: "tmpfs", Source: "shm", Options: []string{
			"nosuid", "nodev", "noexec", "mode=1777", fmt.Sprintf("size=%d", disk.Blocks*uint64(disk.Bsize)),
		}}, nil
	}
	s := share.Share{Source: source, Target: filepath.Join("/", m.Destination), Recursive: slices.Contains(m.Options, "rbind")}
	s.Owners, m = t.takeOwners(m)
	if s.Owners != nil && (len(s.Owners.UIDs) == 0 || len(s.Owners.GIDs) == 0) {
		return m, fmt.Errorf("the mount at %s is ID-mapped, and has no mappings", m.Destination)
	}
	for _, option := range m.Options {
		switch option {
		case "ro", "rro":
			s.ReadOnly = true
		case "rw", "rrw":
			s.ReadOnly = false
		}
	}
	if !s.Recursive && !slices.Contains(m.Options, "bind") {
		m.Options = append(m.Options, "bind")
	}
	m.Source = t.addShare(s)
	return m, nil
}

// takeOwners moves a mount's ID mapping to the host, since the guest's kernel cannot map a share.
func (t *Translation) takeOwners(m specs.Mount) (*share.Owners, specs.Mount) {
	count, recursive := len(m.Options), slices.Contains(m.Options, "ridmap")
	m.Options = slices.DeleteFunc(m.Options, func(option string) bool { return option == "idmap" || option == "ridmap" })
	owners := &share.Owners{UIDs: m.UIDMappings, GIDs: m.GIDMappings, Recursive: recursive}
	m.UIDMappings, m.GIDMappings = nil, nil
	switch {
	case len(owners.UIDs)+len(owners.GIDs) > 0:
		return owners, m
	case len(m.Options) < count:
		return &share.Owners{UIDs: t.Guest.Linux.UIDMappings, GIDs: t.Guest.Linux.GIDMappings, Recursive: recursive}, m
	}
	return nil, m
}

// MakeMountPoints creates the mount points in a read-only root, where the guest's OCI runtime cannot. The root must be mounted. A
// mount point that cannot be created is left for that runtime to report.
func (t *Translation) MakeMountPoints() error {
	if !t.Shares[0].ReadOnly {
		return nil
	}
	return t.RestoreMountPoints()
}

// RestoreMountPoints creates the mount points in any shared root. A restored guest would drop a mount whose mount point is gone.
func (t *Translation) RestoreMountPoints() error {
	if t.rootInGuest {
		return nil
	}
	root, err := os.OpenRoot(t.Shares[0].Source)
	if err != nil {
		return err
	}
	defer root.Close() //nolint:errcheck // It is only a directory.
	var covered []string
	for _, m := range append(slices.Clone(t.Guest.Mounts), specs.Mount{Destination: t.Guest.Process.Cwd}) {
		// The image's links are resolved as the container will see them.
		resolved, err := securejoin.SecureJoin(root.Name(), m.Destination)
		if err != nil {
			return fmt.Errorf("find %s in the image: %w", m.Destination, err)
		}
		path, _ := filepath.Rel(root.Name(), resolved) // It is below the root.
		if slices.ContainsFunc(covered, func(dir string) bool { return strings.HasPrefix(path, dir+"/") }) {
			continue
		}
		covered = append(covered, path)
		if !t.bindsFile(m) {
			_ = root.MkdirAll(path, 0o755)
		} else if root.MkdirAll(filepath.Dir(path), 0o755) == nil {
			f, _ := root.OpenFile(path, os.O_CREATE|os.O_EXCL, 0o644)
			_ = f.Close()
		}
	}
	return nil
}

func (t *Translation) bindsFile(m specs.Mount) bool {
	for _, s := range t.Shares {
		if m.Source == guestPath(s) {
			info, err := os.Stat(s.Source)
			return err == nil && !info.IsDir()
		}
	}
	return strings.HasPrefix(m.Source, "/dev/")
}
