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

// mounted is a mount as the guest's runtime will make it.
type mounted struct {
	// at is a path in the container, without links.
	at string
	// share is nil unless the host serves the mount.
	share *share.Share
}

// mountTable is a container's mounts in the order in which they are made.
type mountTable []mounted

// FindCovers tells each share what the container mounts over it. The root must be mounted.
func (t *Translation) FindCovers(volumes []settings.VolumeMount) {
	mounts := slices.Clone(t.Guest.Mounts)
	for _, v := range volumes {
		mounts = withVolume(mounts, specs.Mount{Destination: v.Path})
	}
	table := mountTable{{"/", &t.Shares[0]}}
	for _, m := range mounts {
		var own *share.Share
		if i := slices.IndexFunc(t.Shares, func(s share.Share) bool { return m.Source == guestPath(s) }); i >= 0 {
			own = &t.Shares[i]
		}
		at := table.cover(m, own)
		if table = append(table, mounted{at, own}); own != nil {
			own.RealTarget = at
		}
	}
	for _, masked := range t.Guest.Linux.MaskedPaths {
		// The runtime masks only what exists.
		at, _ := table.resolve(masked)
		if _, err := os.Lstat(table.onHost(at)); err == nil {
			table.cover(specs.Mount{Destination: masked}, nil)
		}
	}
	if t.rootInGuest { // The guest has the whole image on a disk.
		t.Shares[0].Covers = nil
	}
}

// cover notes a mount in each earlier share that has its place, since the guest can take away the mounts in between.
// It returns that place.
func (table mountTable) cover(m specs.Mount, own *share.Share) string {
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
			s.Covers = append(s.Covers, share.Cover{Path: rest, Target: target, Kind: kindOfCover(s, rest, m, own)})
		}
	}
	for _, link := range linked {
		under := table.innermost(link.at)
		rest, _ := relative(link.whole, under.at)
		// An image's links are not the host's to replace.
		if !under.share.Root && isBelow(link.whole, link.at) && (own == nil || !sameFile(table.onHost(at), own.Source)) {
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

func kindOfCover(under *share.Share, rest string, m specs.Mount, own *share.Share) share.CoverKind {
	covered := path.Join(under.Source, rest)
	// The host can fill an empty place in a bind later. What a client copies into a container goes to the covering mount.
	if own != nil && sameFile(covered, own.Source) || slices.Contains(m.Options, "tmpcopyup") || under.Root && isEmpty(covered) {
		return share.Harmless
	}
	return share.Hiding
}

func sameFile(a, b string) bool {
	first, _ := os.Stat(a)
	second, _ := os.Stat(b)
	return os.SameFile(first, second) // It is false if either is missing.
}

// isEmpty also holds for a path that is missing.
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

// innermost returns the mount that a path without links is in.
func (table mountTable) innermost(name string) mounted {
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

// followed is a link, and the whole path that was being resolved through it.
type followed struct{ at, whole string }

// resolve follows the links in a path as the container will find them.
func (table mountTable) resolve(name string) (at string, links []followed) {
	at = "/"
	for rest := name; rest != ""; {
		var part string
		part, rest, _ = strings.Cut(rest, "/")
		next := path.Join(at, part)
		target, err := os.Readlink(table.onHost(next))
		// The source of a bind may be a link on the host, which the container does not see.
		if err != nil || table.innermost(next).at == next || len(links) == maxLinks {
			at = next
			continue
		}
		if links = append(links, followed{next, path.Join(next, rest)}); path.IsAbs(target) {
			at = "/"
		}
		rest = target + "/" + rest
	}
	return at, links
}

// MountsInBinds lists the devices and tmpfs mounts inside the container's Binds. A clone loses its template's with the
// template's binds.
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
