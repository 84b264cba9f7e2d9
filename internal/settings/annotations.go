package settings

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/agentvm/agentvm/internal/sys/suggest"
)

// The annotations that this package reads.
const (
	RootfsAnnotation      = annotationPrefix + "rootfs"
	DiskSizeAnnotation    = annotationPrefix + "disk-size"
	VolumesAnnotation     = annotationPrefix + "volumes"
	TemplateAnnotation    = annotationPrefix + "template"
	IdleSuspendAnnotation = annotationPrefix + "idle-suspend"
	MaxLifetimeAnnotation = annotationPrefix + "max-lifetime"

	annotationPrefix = "io.agentvm."
)

// The kinds of root.
const (
	NativeRoot = "native"
	SharedRoot = "shared"
	BlockRoot  = "block"
)

// The sizes that any disk can have.
const (
	SmallestDisk Size = 16 << 20
	LargestDisk  Size = 4 << 40
)

// defaultDiskSize is a block root's. A native root has no size unless it asks for one.
const defaultDiskSize Size = 10 << 30

// Requested is what a container's annotations ask for, apart from its policy. Zero means that they do not say.
type Requested struct {
	Rootfs                   string
	DiskSize                 Size
	Volumes                  []VolumeMount
	Template                 string
	IdleSuspend, MaxLifetime Duration
}

// VolumeMount is a block volume, and where the container has it.
type VolumeMount struct{ Name, Path string }

// readers has a function for each key.
func (r *Requested) readers() map[string]func(value string) error {
	byPolicy := func(string) error { return nil } // Package policy reads these.
	return map[string]func(string) error{
		"io.agentvm.policy": byPolicy,
		"io.agentvm.allow":  byPolicy,
		RootfsAnnotation: func(value string) error {
			r.Rootfs = value
			return checkRootfs(value)
		},
		DiskSizeAnnotation: func(value string) error {
			if err := r.DiskSize.UnmarshalText([]byte(value)); err != nil || r.DiskSize >= SmallestDisk {
				return err
			}
			return fmt.Errorf("a disk needs at least %s", SmallestDisk)
		},
		VolumesAnnotation: r.readVolumes,
		TemplateAnnotation: func(value string) error {
			if r.Template = strings.TrimSpace(value); r.Template == "" {
				return errors.New("it must name a template")
			}
			return nil
		},
		IdleSuspendAnnotation: func(value string) error { return r.IdleSuspend.UnmarshalText([]byte(value)) },
		MaxLifetimeAnnotation: func(value string) error { return r.MaxLifetime.UnmarshalText([]byte(value)) },
	}
}

func checkRootfs(value string) error {
	if kinds := []string{NativeRoot, BlockRoot, SharedRoot}; !slices.Contains(kinds, value) {
		return fmt.Errorf("it must be native, block or shared; the nearest is %q", suggest.Nearest(value, kinds))
	}
	return nil
}

func (r *Requested) readVolumes(list string) error {
	for entry := range strings.SplitSeq(list, ",") {
		name, at, _ := strings.Cut(entry, ":")
		v := VolumeMount{strings.TrimSpace(name), path.Clean(strings.TrimSpace(at))}
		switch {
		case v.Name == "" || !path.IsAbs(v.Path) || strings.ContainsAny(v.Path, ":\x00"):
			return fmt.Errorf("%q is not NAME:/path", entry)
		case v.Path == "/":
			return errors.New("a volume cannot be the root")
		case slices.ContainsFunc(r.Volumes, func(other VolumeMount) bool { return other.Name == v.Name || other.Path == v.Path }):
			return fmt.Errorf("%q repeats a name or a path", entry)
		}
		r.Volumes = append(r.Volumes, v)
	}
	return nil
}

// CheckAnnotations refuses an unknown io.agentvm.* key, a near miss of a valid key, or a bad value. Other keys are not ours.
func CheckAnnotations(all map[string]string) error {
	_, err := readAnnotations(all)
	return err
}

func readAnnotations(all map[string]string) (r Requested, err error) {
	readers := r.readers()
	for _, key := range slices.Sorted(maps.Keys(all)) {
		read, ok := readers[key]
		if !ok {
			if meant := meantAnnotation(key, slices.Collect(maps.Keys(readers))); meant != "" {
				return r, fmt.Errorf("unknown annotation %q; the nearest is %q", key, meant)
			}
			continue
		}
		if err := read(all[key]); err != nil {
			return r, BadAnnotation(all, key, err)
		}
	}
	return r, nil
}

// BadAnnotation names the key that err is about.
func BadAnnotation(all map[string]string, key string, err error) error {
	return fmt.Errorf("annotation %s=%q: %w", key, all[key], err)
}

// Grant reads a container's annotations, holds them to the node's ceilings, and fills in the node's defaults.
func (n Node) Grant(all map[string]string) (Requested, error) {
	r, err := readAnnotations(all)
	if err != nil {
		return r, err
	}
	if r.Rootfs == "" && r.Template != "" && n.Rootfs == SharedRoot {
		r.Rootfs = NativeRoot
	}
	r.Rootfs = cmp.Or(r.Rootfs, n.Rootfs)
	_, saysLifetime := all[MaxLifetimeAnnotation]
	switch {
	case r.Rootfs == SharedRoot && r.Template != "":
		return r, BadAnnotation(all, RootfsAnnotation, errors.New("a clone of a template has a native or a block root"))
	case r.Rootfs == SharedRoot && r.DiskSize > 0:
		return r, BadAnnotation(all, DiskSizeAnnotation, fmt.Errorf("a shared root has no disk: add %s=native", RootfsAnnotation))
	case r.DiskSize > n.MaxDiskSize:
		return r, BadAnnotation(all, DiskSizeAnnotation, fmt.Errorf("the node allows %s at most, by its max_disk_size", n.MaxDiskSize))
	case n.MaxLifetime > 0 && saysLifetime && (r.MaxLifetime == 0 || r.MaxLifetime > n.MaxLifetime):
		return r, BadAnnotation(all, MaxLifetimeAnnotation, fmt.Errorf("the node allows %s at most, by its max_lifetime", n.MaxLifetime))
	}
	if r.Rootfs == BlockRoot {
		r.DiskSize = cmp.Or(r.DiskSize, min(defaultDiskSize, n.MaxDiskSize))
	}
	r.MaxLifetime = cmp.Or(r.MaxLifetime, n.MaxLifetime)
	return r, nil
}
