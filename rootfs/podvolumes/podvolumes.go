// Package podvolumes gives a pod's containers one copy of each volume in the guest.
//
// The runtime sees only bind mounts, so the kind of a volume is inferred from the path at which kubelet keeps it.
package podvolumes

import (
	"context"
	"fmt"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire"
	"github.com/agentvm/agentvm/rootfs/share"
)

// emptyDirs is the directory that contains a pod's emptyDirs, relative to kubelet's directory for the pod.
const emptyDirs = "volumes/kubernetes.io~empty-dir"

// Set holds the volumes of one pod. Its methods must not be called concurrently.
type Set struct {
	life   context.Context
	agent  wire.AgentService
	add    func(share.Share) error
	hidden func() []string
	placed map[volumeKey]string
	copies map[volumeKey]*projection
	count  int
}

// volumeKey identifies a host directory, and the way that it is shared.
type volumeKey struct {
	device, inode       uint64
	readOnly, recursive bool
	// covers describes the mounts over parts of the directory. Containers whose covers differ must not see the same files.
	covers string
}

func describe(covers []share.Cover) (text string) {
	for _, c := range covers {
		text += fmt.Sprintf("%q%d", c.Path, c.Kind)
	}
	return text
}

// New returns an empty set, which keeps its copies up to date until life ends. add shares a directory with the guest, and hidden
// returns the policy's `hide`.
func New(life context.Context, agent wire.AgentService, add func(share.Share) error, hidden func() []string) *Set {
	return &Set{life: life, agent: agent, add: add, hidden: hidden, placed: map[volumeKey]string{}, copies: map[volumeKey]*projection{}}
}

// Place is where a container's mount is found in the guest.
type Place struct {
	// Path is empty if the container uses its own share.
	Path string
	// Subpath is the part of Path that the container mounts, or is empty for the whole.
	Subpath string
	// InGuest is true if the guest never reaches the host's files.
	InGuest bool
	// OnDisk is true for an emptyDir that is on a disk of the guest's.
	OnDisk bool
}

// Place returns where a bind mount is found in the guest, and sets up the volume at its first use. If own is true, the container
// keeps its own share of any files that do not belong to the pod. onDisk is offered each emptyDir, with kubelet's directory for
// the pod, and returns its path on a disk or "".
func (s *Set) Place(ctx context.Context, bind share.Share, own bool, onDisk func(podDir, source string) (string, error)) (Place, error) {
	source, subpath := bind.Source, ""
	if volume, rest, ok := wholeEmptyDir(source); ok {
		source, subpath = volume, rest
	}
	var st unix.Stat_t
	var disk unix.Statfs_t
	if err := unix.Stat(source, &st); err != nil || st.Mode&unix.S_IFMT != unix.S_IFDIR {
		return Place{}, err
	}
	if err := unix.Statfs(source, &disk); err != nil {
		return Place{}, err
	}
	emptyDir := strings.HasSuffix(filepath.Dir(source), "/"+emptyDirs)
	inMemory := disk.Type == unix.TMPFS_MAGIC && (emptyDir && isMountPoint(source, &st) || isPodShm(bind))
	mirrored := bind.ReadOnly && isProjection(source)

	k := volumeKey{device: st.Dev, inode: st.Ino}
	// All files of an emptyDir come from the guest, so the host has nothing in it to hide under a mount.
	var covers []share.Cover
	if !emptyDir && !inMemory {
		covers, k.covers = bind.Covers, describe(bind.Covers)
	}
	if !emptyDir && !inMemory && !mirrored {
		if own {
			return Place{}, nil
		}
		k.readOnly, k.recursive = bind.ReadOnly, bind.Recursive
	}
	if emptyDir && !inMemory && bind.Owners == nil && s.placed[k] == "" {
		path, err := onDisk(strings.TrimSuffix(filepath.Dir(source), "/"+emptyDirs), source)
		if err != nil {
			return Place{}, fmt.Errorf("the volume at %s: %w", bind.Target, err)
		}
		s.placed[k] = path
	}
	place := Place{Path: s.placed[k], Subpath: subpath, OnDisk: strings.HasPrefix(s.placed[k], wire.DisksDir+"/")}
	place.InGuest = inMemory || mirrored || place.OnDisk
	if p := s.copies[k]; p != nil {
		return place, s.update(ctx, p, bind.Target, bind.RealTarget)
	}
	if place.Path != "" {
		return place, nil
	}
	s.count++
	name := "volume-" + strconv.Itoa(s.count)
	var err error
	if place.InGuest {
		place.Path = wire.VolumesDir + "/" + name
		volume := &wire.Volume{Name: name, Top: &wire.File{Mode: st.Mode}}
		volume.Top.Uid, volume.Top.Gid = bind.Owners.Map(st.Uid, st.Gid)
		if inMemory {
			volume.Size = disk.Blocks * uint64(disk.Bsize)
		}
		if _, err = s.agent.MakeVolume(ctx, volume); err == nil && mirrored {
			p := &projection{name: name, dir: source, owners: bind.Owners, filter: filter{covers: covers}}
			if err = s.update(ctx, p, bind.Target, bind.RealTarget); err == nil {
				s.copies[k] = p
				go s.follow(p)
			}
		}
	} else {
		place.Path = wire.SharesDir + "/" + name
		// An emptyDir belongs to the pod, so the host has no reason to restrict it for any of the containers.
		err = s.add(share.Share{
			Export: share.Export{Name: name}, Source: source, Target: bind.Target, Common: true,
			ReadOnly: k.readOnly, Recursive: bind.Recursive, Owners: bind.Owners, Covers: covers,
		})
	}
	if err != nil {
		return Place{}, fmt.Errorf("the volume at %s: %w", bind.Target, err)
	}
	s.placed[k] = place.Path
	return place, nil
}

func isMountPoint(dir string, st *unix.Stat_t) bool {
	var parent unix.Stat_t
	return unix.Stat(filepath.Dir(dir), &parent) == nil && parent.Dev != st.Dev
}

// isPodShm distinguishes the /dev/shm that containerd creates for a pod from a hostPath.
func isPodShm(bind share.Share) bool {
	parts := strings.Split(bind.Source, "/")
	ours, _ := filepath.Match("sandboxes/*/shm", strings.Join(parts[max(len(parts)-3, 0):], "/")) // The pattern is valid.
	return ours && bind.Target == "/dev/shm"
}

// wholeEmptyDir finds the emptyDir of which source is a subPath. kubelet bind-mounts the subPath at
// POD/volume-subpaths/VOLUME/CONTAINER/INDEX, and only the mount table says which subPath that is.
func wholeEmptyDir(source string) (volume, subpath string, ok bool) {
	pod, rest, ok := strings.Cut(source, "/volume-subpaths/")
	if !ok {
		return "", "", false
	}
	name, _, _ := strings.Cut(rest, "/")
	volume = filepath.Join(pod, emptyDirs, name)
	var whole, part unix.Stat_t
	resolved, err := filepath.EvalSymlinks(source)
	if err != nil || unix.Stat(volume, &whole) != nil || unix.Stat(source, &part) != nil {
		return "", "", false
	}
	mounts, err := mountinfo.GetMounts(mountinfo.SingleEntryFilter(resolved))
	if err != nil || len(mounts) == 0 {
		return "", "", false
	}
	// The mount's root is relative to the top of its filesystem, which may be any parent of the volume, or the volume itself.
	for subpath, ok = strings.CutPrefix(mounts[0].Root, "/"); ok; _, subpath, ok = strings.Cut(subpath, "/") {
		var st unix.Stat_t
		if unix.Lstat(filepath.Join(volume, subpath), &st) == nil && st.Dev == part.Dev && st.Ino == part.Ino {
			return volume, subpath, true
		}
	}
	return "", "", false
}
