package ocispec

import (
	"io"
	"os"
	"path"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/wire"
	"github.com/agentvm/agentvm/rootfs/share"
)

// maxLinks is the kernel's limit on the links in one path.
const maxLinks = 40

// plannedMount is a mount that the guest's OCI runtime will make.
type plannedMount struct {
	// at is a path in the container, without links.
	at string
	// share is nil unless the host serves the mount.
	share *share.Share
}

// mountTable is a container's mounts in the order in which they are made.
type mountTable []plannedMount

// FindCovers records in each share which of its paths the container's other mounts cover. The root must be mounted.
func (t *Translation) FindCovers(volumes []settings.VolumeMount) {
	mounts := slices.Clone(t.Guest.Mounts)
	for _, v := range volumes {
		mounts = withVolume(mounts, specs.Mount{Destination: v.Path})
	}
	table := mountTable{{"/", &t.Shares[0]}}
	for _, m := range mounts {
		var served *share.Share
		if i := slices.IndexFunc(t.Shares, func(s share.Share) bool { return m.Source == guestPath(s) }); i >= 0 {
			served = &t.Shares[i]
		}
		at := table.cover(m, served)
		table = append(table, plannedMount{at, served})
		if served != nil {
			served.RealTarget = at
		}
	}
	for _, masked := range t.Guest.Linux.MaskedPaths {
		// The runtime masks only what exists.
		at, _ := table.resolve(masked)
		if _, err := os.Lstat(table.onHost(at)); err == nil {
			table.cover(specs.Mount{Destination: masked}, nil)
		}
	}
	if !t.rootInGuest {
		return
	}
	t.RootMounts = t.Shares[0].Covers
	binds := t.Binds()
	for _, c := range t.RootMounts {
		isBind := slices.ContainsFunc(binds, func(b *wire.Bind) bool { return b.Target == c.Target }) ||
			slices.ContainsFunc(volumes, func(v settings.VolumeMount) bool { return v.Path == c.Target })
		if c.Kind == share.Hiding && !isBind {
			t.Masked = append(t.Masked, c.Path)
		}
	}
}

// cover records m in every earlier share that contains its mount point, because the guest can unmount the mounts in between.
// served is m's share, or nil. It returns the mount point with symlinks resolved.
func (table mountTable) cover(m specs.Mount, served *share.Share) string {
	target := path.Join("/", m.Destination)
	at, linked := table.resolve(target)
	for _, under := range table {
		s := under.share
		if s == nil || at == "/" {
			continue
		}
		rest, inside := relative(at, under.at)
		if !inside && isBelow(under.at, at) {
			rest, inside = ".", true
		}
		if inside && !isCovered(s, rest) {
			s.Covers = append(s.Covers, share.Cover{Path: rest, Target: target, Kind: kindOfCover(s, rest, m, served)})
		}
	}
	for _, link := range linked {
		under := table.innermost(link.at)
		rest, _ := relative(link.whole, under.at)
		// The host does not replace an image's symlinks.
		if !under.share.Root && isBelow(link.whole, link.at) && (served == nil || !sameFile(table.onHost(at), served.Source)) {
			under.share.Covers = append(under.share.Covers, share.Cover{Path: rest, Target: target, Kind: share.Linked})
		}
	}
	return at
}

func isCovered(s *share.Share, rest string) bool {
	return slices.ContainsFunc(s.Covers, func(c share.Cover) bool {
		return c.Kind == share.Hiding && isBelow(rest, path.Join("/", c.Path))
	})
}

func kindOfCover(under *share.Share, rest string, m specs.Mount, served *share.Share) share.CoverKind {
	covered := path.Join(under.Source, rest)
	// An empty path is harmless only in the root: the host may fill it later in a bind mount, but files that a client copies into
	// a container go to the covering mount.
	if served != nil && sameFile(covered, served.Source) || slices.Contains(m.Options, "tmpcopyup") || under.Root && isEmpty(covered) {
		return share.Harmless
	}
	return share.Hiding
}

func sameFile(a, b string) bool {
	first, _ := os.Stat(a)
	second, _ := os.Stat(b)
	return os.SameFile(first, second) // It is false if either is missing.
}

// isEmpty reports whether a file or directory is empty or missing.
func isEmpty(name string) bool {
	info, err := os.Lstat(name)
	if err != nil || !info.IsDir() {
		return err != nil || info.Size() == 0
	}
	dir, err := os.Open(name)
	if err != nil {
		return false
	}
	defer dir.Close() //nolint:errcheck // It is only read.
	_, err = dir.Readdirnames(1)
	return err == io.EOF
}

// relative returns the part of a clean path that is inside dir, which is "." for dir itself.
func relative(name, dir string) (string, bool) {
	if name == dir {
		return ".", true
	}
	return strings.CutPrefix(name, strings.TrimSuffix(dir, "/")+"/")
}

// innermost returns the mount that contains a path without symlinks.
func (table mountTable) innermost(name string) plannedMount {
	for _, m := range slices.Backward(table) {
		if isBelow(name, m.at) {
			return m
		}
	}
	return table[0]
}

// onHost returns the host's path for a path without links, or "" if it is in no share.
func (table mountTable) onHost(name string) string {
	m := table.innermost(name)
	if m.share == nil {
		return ""
	}
	rest, _ := relative(name, m.at)
	return path.Join(m.share.Source, rest)
}

// followedLink is a symlink, and the whole path that was being resolved through it.
type followedLink struct{ at, whole string }

// resolve follows the links in a path as the container will find them.
func (table mountTable) resolve(name string) (at string, links []followedLink) {
	at = "/"
	for rest := name; rest != ""; {
		var part string
		part, rest, _ = strings.Cut(rest, "/")
		next := path.Join(at, part)
		target, err := os.Readlink(table.onHost(next))
		// The source of a bind mount may be a symlink on the host, which the container does not see.
		if err != nil || table.innermost(next).at == next || len(links) == maxLinks {
			at = next
			continue
		}
		links = append(links, followedLink{next, path.Join(next, rest)})
		if path.IsAbs(target) {
			at = "/"
		}
		rest = target + "/" + rest
	}
	return at, links
}

// MountsInBinds lists the devices and tmpfs mounts inside the container's Binds. A clone must mount them again, because they
// disappear when the template's bind mounts are unmounted.
func (t *Translation) MountsInBinds() (mounts []*wire.Bind) {
	binds := t.Binds()
	for _, m := range t.Guest.Mounts {
		inner := &wire.Bind{Source: m.Source, Target: path.Join("/", m.Destination), Options: m.Options}
		if m.Type == "tmpfs" {
			inner.Source = ""
		} else if !isBind(m) || !isBelow(m.Source, "/dev") {
			continue
		}
		if slices.ContainsFunc(binds, func(b *wire.Bind) bool { return b.Target != inner.Target && isBelow(inner.Target, b.Target) }) {
			mounts = append(mounts, inner)
		}
	}
	return mounts
}
