package rootfs

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/agentvm/agentvm/internal/sys/problem"
	"github.com/agentvm/agentvm/internal/sys/sparse"
	"github.com/agentvm/agentvm/internal/wire"
	"github.com/agentvm/agentvm/rootfs/disk"
	"github.com/agentvm/agentvm/rootfs/image"
)

const (
	// diskSuffix follows the name of a snapshot's writable layer. The number is the version of the disk's layout.
	diskSuffix = ".agentvm-disk-1"
	// podLayers is how many slots one of a pod's containers may take for its image.
	podLayers = 3
)

// block is a root that the guest assembles from disks: read-only layers, and a writable disk over them.
type block struct {
	Request
	cache image.Cache
	host  image.Root
	// disk is the path of the writable disk, which lasts as long as the container's snapshot.
	disk      string
	layersDir string
	layers    []string // topmost first
	// ownLayers counts the layers, from the top, that are not the image's. ownSlots are their slots.
	ownLayers int
	ownSlots  []int
	attached  []*wire.Disk
}

func planBlock(r Request) (Root, error) {
	b, err := findBlock(r)
	if err != nil {
		return nil, err
	}
	return b, os.MkdirAll(b.cache.Dir, 0o700)
}

// hasDisk reports whether the container has files on a disk. A node that has never had a block root is spared the search.
func hasDisk(r Request) bool {
	if _, err := os.Stat(image.CacheOf(r.Node).Dir); err != nil {
		return false
	}
	b, err := findBlock(r)
	return err == nil && Exists(b.disk)
}

// findBlock finds the layers, and the place for the writable disk. That is beside the snapshot's writable layer, where no image
// can have put a file and no commit or checkpoint archives it. A pod's disk goes inside that layer instead, because kubelet
// counts only what is inside, and never starts a container a second time.
func findBlock(r Request) (b *block, err error) {
	var options []string
	if len(r.Mounts) == 1 && r.Mounts[0].Type == "overlay" {
		options = r.Mounts[0].Options
	} else if !r.Docker {
		return nil, errors.New("a block root needs an image in the overlayfs or EROFS snapshotter, or in Docker's overlay2")
	}
	b = &block{Request: r, cache: image.CacheOf(r.Node)}
	if b.host, err = image.Find(r.Path, options, r.ID); err != nil {
		return nil, err
	}
	b.disk = b.host.Upper + diskSuffix
	if r.InPod {
		b.disk = filepath.Join(b.host.Upper, image.DiskName)
	}
	return b, nil
}

// Exists is also true for a path that cannot be examined, so that a failing disk causes an error and is not taken for empty.
func Exists(path string) bool {
	_, err := os.Lstat(path)
	return !errors.Is(err, fs.ErrNotExist)
}

func (b *block) Layout() Layout {
	return Layout{GuestPath: wire.RootsDir + "/" + b.ID, Disk: b.disk, Slots: true}
}

// inheritedLayer is the path of a layer that a clone got from its template, and that its image lacks. Layer 0 is the topmost.
func (b *block) inheritedLayer(i int) string { return fmt.Sprint(b.disk, ".layer-", i) }

func (b *block) Prepare(ctx context.Context, dir string, slots int) (err error) {
	if b.InPod {
		slots = min(slots, podLayers)
		err = os.RemoveAll(b.disk) // The image may have put a file there.
	}
	var inherited []string
	for ; Exists(b.inheritedLayer(len(inherited))); slots-- {
		inherited = append(inherited, b.inheritedLayer(len(inherited)))
	}
	if slots <= 0 {
		return errors.New("the VM has no room for the layers of this block root")
	}
	b.layersDir = filepath.Join(dir, "layers", b.ID)
	if err := errors.Join(err, os.MkdirAll(b.layersDir, 0o700)); err != nil {
		return err
	}
	if b.layers, err = b.cache.Disks(ctx, b.host, slots, b.layersDir); err != nil {
		return problem.ExplainFullDisk(b.Node.StateDir, fmt.Errorf("make the image's disk: %w", err))
	}
	if filepath.Base(b.layers[0]) == image.OwnName && len(b.layers) > 1 {
		b.ownLayers = 1
	}
	b.layers = slices.Insert(b.layers, b.ownLayers, inherited...)
	b.ownLayers += len(inherited)
	if Exists(b.disk) {
		return nil
	}
	if err := disk.Format(ctx, b.disk, b.DiskSize); err != nil {
		return problem.ExplainFullDisk(filepath.Dir(b.disk), err)
	}
	return nil
}

func (b *block) Attach(ctx context.Context, vm VM) ([]*wire.Disk, error) {
	if len(b.layers) == 0 {
		return nil, nil // A restored VM comes with its disks.
	}
	for i, path := range append([]string{b.disk}, b.layers...) {
		d, err := vm.Attach(ctx, path, i == 0)
		if err != nil {
			return nil, err
		}
		b.attached = append(b.attached, d)
	}
	for _, d := range b.attached[1 : 1+b.ownLayers] {
		b.ownSlots = append(b.ownSlots, int(d.GetSlot()))
	}
	return b.attached, nil
}

func (b *block) Save(ctx context.Context, _ wire.Purpose) (Saved, error) {
	digest, err := b.cache.Digest(ctx, b.host)
	return Saved{Image: digest, OwnSlots: b.ownSlots}, err
}

func (b *block) Restore(ctx context.Context, saved Saved) error {
	b.ownSlots = saved.OwnSlots
	digest, err := b.cache.Digest(ctx, b.host)
	if err == nil && digest != saved.Image {
		return Mismatch{errors.New("it was saved from another image")}
	}
	return err
}

// Keep links the disk, because the VM goes on using it under its first name.
func (b *block) Keep(ctx context.Context, disk string, layers []string) error {
	if b.InPod {
		return nil
	}
	for i, layer := range layers {
		kept := b.inheritedLayer(i)
		if err := errors.Join(os.RemoveAll(kept), sparse.CopyFile(ctx, kept, layer, 0o444)); err != nil {
			return err
		}
	}
	link := disk + "-link"
	if err := errors.Join(os.RemoveAll(link), os.Link(disk, link)); err != nil {
		return err
	}
	return os.Rename(link, b.disk)
}

func (b *block) Release(ctx context.Context, vm VM) error {
	attached := b.attached
	b.attached = nil
	for _, d := range attached {
		if err := vm.Detach(ctx, d); err != nil {
			return err
		}
	}
	return os.RemoveAll(b.layersDir)
}
