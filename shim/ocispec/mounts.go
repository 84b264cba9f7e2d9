package ocispec

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	securejoin "github.com/cyphar/filepath-securejoin"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire"
	"github.com/agentvm/agentvm/rootfs/share"
)

// guestFilesystems need nothing from the host.
var guestFilesystems = []string{"proc", "sysfs", "tmpfs", "ramfs", "devpts", "mqueue", "cgroup", "cgroup2"}

func inBundle(bundle, path string) string {
	if filepath.IsAbs(path) {
		return path
	}
	return filepath.Join(bundle, path)
}

// addShare returns the guest's path for it.
func (t *Translation) addShare(id string, s share.Share) string {
	s.Name = fmt.Sprintf("%s-%d", id, len(t.Shares))
	t.Shares = append(t.Shares, s)
	return wire.SharesDir + "/" + s.Name
}

func (t *Translation) addMounts(id, bundle string, spec *specs.Spec) error {
	t.Guest.Root = &specs.Root{Readonly: spec.Root.Readonly, Path: t.addShare(id, share.Share{
		Export: share.Export{Root: true}, Source: inBundle(bundle, spec.Root.Path), Target: "/",
		ReadOnly: spec.Root.Readonly, Recursive: true,
	})}
	for _, m := range spec.Mounts {
		m.Options = slices.DeleteFunc(slices.Clone(m.Options), hostOnlyOption)
		var err error
		switch {
		case len(m.UIDMappings)+len(m.GIDMappings) > 0 || slices.Contains(m.Options, "idmap") || slices.Contains(m.Options, "ridmap"):
			err = fmt.Errorf("the mount at %s is ID-mapped, which is not supported", m.Destination)
		case m.Type == "bind" || slices.Contains(m.Options, "bind") || slices.Contains(m.Options, "rbind"):
			m, err = t.bind(id, bundle, m)
		case !slices.Contains(guestFilesystems, m.Type):
			err = fmt.Errorf("the %q filesystem at %s cannot be mounted in a VM: mount it on the host, and bind that", m.Type, m.Destination)
		}
		if err != nil {
			return err
		}
		t.Guest.Mounts = append(t.Guest.Mounts, m)
	}
	return nil
}

// BindReadOnly adds a bind mount of our own, over all others.
func (t *Translation) BindReadOnly(id, source, target string) {
	t.Guest.Mounts = append(t.Guest.Mounts, specs.Mount{
		Destination: target, Type: "bind", Options: []string{"bind", "ro"},
		Source: t.addShare(id, share.Share{Source: source, Target: target, ReadOnly: true}),
	})
}

// hostOnlyOption matches SELinux labels, and propagation, which cannot cross from one kernel to another.
func hostOnlyOption(option string) bool {
	return strings.Contains(option, "context=") || slices.Contains([]string{"shared", "rshared", "slave", "rslave"}, option)
}

func (t *Translation) bind(id, bundle string, m specs.Mount) (specs.Mount, error) {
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
	if filepath.Clean(m.Destination) == "/dev/shm" && unix.Statfs(source, &disk) == nil && disk.Type == unix.TMPFS_MAGIC {
		return specs.Mount{Destination: m.Destination, Type: "tmpfs", Source: "shm", Options: []string{
			"nosuid", "nodev", "noexec", "mode=1777", fmt.Sprintf("size=%d", disk.Blocks*uint64(disk.Bsize)),
		}}, nil
	}
	s := share.Share{Source: source, Target: filepath.Join("/", m.Destination), Recursive: slices.Contains(m.Options, "rbind")}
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
	m.Source = t.addShare(id, s)
	return m, nil
}

// MakeMountPoints creates, in a root that the guest will be unable to write to, what its runtime would have created.
// The root must be mounted. Whatever cannot be made is left for that runtime to report.
func (t *Translation) MakeMountPoints() error {
	rootShare := t.Shares[0]
	if !rootShare.ReadOnly {
		return nil
	}
	root, err := os.OpenRoot(rootShare.Source)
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
		if m.Source == wire.SharesDir+"/"+s.Name {
			info, err := os.Stat(s.Source)
			return err == nil && !info.IsDir()
		}
	}
	return strings.HasPrefix(m.Source, "/dev/")
}
