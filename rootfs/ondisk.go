package rootfs

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/problem"
	"github.com/agentvm/agentvm/internal/sys/sparse"
	"github.com/agentvm/agentvm/internal/sys/stored"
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

// onDisk is a root that the guest assembles itself: the image, and a writable disk over it. A native root gets the image from the
// file server, and a block root gets it as read-only disks.
type onDisk struct {
	Request
	cache  image.Cache
	host   image.Root
	native bool
	// optional is true if nothing asks for a disk, so that a shared root will do.
	optional bool
	// disk is the path of the writable disk, which lasts as long as the container's snapshot. hadDisk is true if it existed.
	disk      string
	hadDisk   bool
	layersDir string
	layers    []string // topmost first
	// ownLayers counts the layers, from the top, that are not the image's. ownSlots are their slots.
	ownLayers int
	ownSlots  []int
	attached  []*wire.Disk
}

// EmptyDirsDisk is the path of the disk for a pod's emptyDirs, given kubelet's directory for the pod.
func EmptyDirsDisk(podDir string) string {
	return filepath.Join(podDir, "plugins", "agentvm", "empty-dirs"+diskSuffix)
}

// hasDisk reports whether the container has files on a disk. A node that has never had a root on a disk is spared the search.
func hasDisk(r Request) bool {
	if _, err := os.Stat(image.CacheOf(r.Node).Dir); err != nil {
		return false
	}
	b, err := findOnDisk(r)
	return err == nil && b.hadDisk
}

func planOnDisk(r Request) (Root, error) {
	b, err := findOnDisk(r)
	if err != nil {
		return nil, err
	}
	// Only a block root has a disk that has never been written back, or layers from a template.
	staysBlock := r.KindDefault && b.hadDisk && sparse.Used(recordOf(b.disk)) == 0 || stored.Exists(b.inheritedLayer(0))
	b.native = r.Kind != settings.BlockRoot && !staysBlock
	b.optional = b.native && r.mayShare()
	if info, err := os.Stat(b.disk); err == nil && b.hadDisk {
		b.DiskSize = info.Size()
	} else if b.DiskSize == 0 {
		if b.DiskSize, err = UnlimitedSize(filepath.Dir(b.disk)); err != nil {
			return nil, err
		}
	}
	if _, err := disk.FindMkfs(); err != nil && !b.hadDisk && r.Checkpoint == nil && !r.Clone {
		return nil, err
	}
	return b, os.MkdirAll(b.cache.Dir, 0o700)
}

// findOnDisk finds the layers, and the place for the writable disk. That is beside the snapshot's writable layer, where no image
// can have put a file and no commit or checkpoint archives it. A pod's disk goes inside that layer instead, because kubelet
// counts only what is inside, and never starts a container a second time.
func findOnDisk(r Request) (b *onDisk, err error) {
	var options []string
	if len(r.Mounts) == 1 && r.Mounts[0].Type == "overlay" {
		options = r.Mounts[0].Options
	} else if !r.Docker {
		return nil, errors.New("a root on a disk needs an image in the overlayfs or EROFS snapshotter, or in Docker's overlay2")
	}
	b = &onDisk{Request: r, cache: image.CacheOf(r.Node)}
	if b.host, err = image.Find(r.Path, options, r.ID); err != nil {
		return nil, err
	}
	b.disk = b.host.Upper + diskSuffix
	if r.InPod {
		b.disk = filepath.Join(b.host.Upper, image.DiskName)
	}
	b.hadDisk = !r.InPod && stored.Exists(b.disk)
	return b, nil
}

func (b *onDisk) Layout() Layout {
	l := Layout{
		Title: "the block root", GuestPath: wire.RootsDir + "/" + b.ID, Disk: b.disk, DiskSize: b.DiskSize, HadDisk: b.hadDisk, Slots: true,
		Optional: b.optional, WritesBack: b.writesBack(), ExtraLayers: stored.Exists(b.inheritedLayer(0)),
	}
	if b.native {
		l.Title, l.Image = "the native root", b.ID+"-image"
	}
	if b.native || b.writesBack() {
		l.Upper = b.host.Upper
	}
	return l
}

// writesBack is false where nobody can read the host's layer.
func (b *onDisk) writesBack() bool { return !b.InPod && !b.Unread }

func (b *onDisk) Inherit(saved Saved) {
	b.native, b.optional, b.ownSlots = saved.Native, false, saved.OwnSlots
}

func (b *onDisk) MountImage(scratch string, masked []string) (*os.File, error) {
	return b.host.Mount(scratch, masked)
}

func (b *onDisk) Top() (*wire.File, error) {
	var st unix.Stat_t
	if err := unix.Stat(b.host.Upper, &st); err != nil {
		return nil, fmt.Errorf("read the container's layer: %w", err)
	}
	return &wire.File{Mode: st.Mode, Uid: st.Uid, Gid: st.Gid}, nil
}

// inheritedLayer is the path of a layer that a clone got from its template, and that its image lacks. Layer 0 is the topmost.
func (b *onDisk) inheritedLayer(i int) string { return fmt.Sprint(b.disk, ".layer-", i) }

func (b *onDisk) Prepare(ctx context.Context, dir string, slots int) error {
	if b.InPod {
		slots = min(slots, podLayers)
		if err := os.RemoveAll(b.disk); err != nil { // The image may have put a file there.
			return err
		}
	}
	if !b.native {
		if err := b.prepareLayers(ctx, dir, slots); err != nil {
			return err
		}
	}
	if stored.Exists(b.disk) {
		return nil
	}
	format := disk.Format
	if b.InPod {
		format = disk.FormatSmall // kubelet counts the journal as the container's storage.
	}
	if err := format(ctx, b.disk, b.DiskSize); err != nil {
		return problem.ExplainFullDisk(filepath.Dir(b.disk), err)
	}
	return nil
}

func (b *onDisk) prepareLayers(ctx context.Context, dir string, slots int) (err error) {
	var inherited []string
	for ; stored.Exists(b.inheritedLayer(len(inherited))); slots-- {
		inherited = append(inherited, b.inheritedLayer(len(inherited)))
	}
	if slots <= 0 {
		return errors.New("the VM has no room for the layers of this block root")
	}
	b.layersDir = filepath.Join(dir, "layers", b.ID)
	if err := os.MkdirAll(b.layersDir, 0o700); err != nil {
		return err
	}
	below := b.host
	if b.writesBack() {
		below = below.WithoutUpper()
	}
	if b.layers, err = b.cache.Disks(ctx, below, slots, b.layersDir); err != nil {
		return problem.ExplainFullDisk(b.Node.StateDir, fmt.Errorf("make the image's disk: %w", err))
	}
	if filepath.Base(b.layers[0]) == image.OwnName && len(b.layers) > 1 {
		b.ownLayers = 1
	}
	b.layers = slices.Insert(b.layers, b.ownLayers, inherited...)
	b.ownLayers += len(inherited)
	return nil
}

func (b *onDisk) Attach(ctx context.Context, vm VM) ([]*wire.Disk, error) {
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

func (b *onDisk) Save(ctx context.Context, _ wire.Purpose) (Saved, error) {
	digest, err := b.cache.Digest(ctx, b.host)
	return Saved{Image: digest, Native: b.native, OwnSlots: b.ownSlots}, err
}

func (b *onDisk) Restore(ctx context.Context, saved Saved) error {
	digest, err := b.cache.Digest(ctx, b.host)
	if err == nil && digest != saved.Image {
		return Mismatch{errors.New("it was saved from another image")}
	}
	return err
}

// Keep links the disk, because the VM goes on using it under its first name.
func (b *onDisk) Keep(ctx context.Context, disk string, layers []string) error {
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

func (b *onDisk) Release(ctx context.Context, vm VM) error {
	attached := b.attached
	b.attached = nil
	for _, d := range attached {
		if err := vm.Detach(ctx, d); err != nil {
			return err
		}
	}
	return os.RemoveAll(b.layersDir)
}
