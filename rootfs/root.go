// Package rootfs gives a container its root filesystem: native, block or shared. The packages below it hold the other
// ways in which files reach a VM.
package rootfs

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/containerd/containerd/v2/core/mount"

	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/wire"
)

const workSuffix = ".agentvm"

// Root is one container's root filesystem. A new container calls Prepare and Attach, unless its VM comes with an empty
// disk. A container that adopts a saved one calls Inherit and Restore instead. Either of the last two calls Keep as it starts.
type Root interface {
	Layout() Layout
	// Inherit gives the root the kind of a saved one.
	Inherit(Saved)
	// MountImage returns a detached mount for Layout.Image, in which the masked paths are empty. scratch is any directory.
	MountImage(scratch string, masked []string) (*os.File, error)
	// Top returns the mode and owner of the root directory, or nil if the guest mounts the host's root.
	Top() (*wire.File, error)
	// Prepare creates what the guest will mount, in at most that many read-only slots. dir is removed with the sandbox.
	Prepare(ctx context.Context, dir string, slots int) error
	// Attach gives the VM what Prepare has created, and returns the disks that the guest is to mount.
	Attach(context.Context, VM) ([]*wire.Disk, error)
	// Save describes the root for a snapshot, or says why it cannot be part of one.
	Save(context.Context, wire.Purpose) (Saved, error)
	// Restore checks that this root can take the place of a saved one.
	Restore(context.Context, Saved) error
	// Keep makes a restored copy of the writable disk, and copies of these layers, the container's own for later starts.
	Keep(ctx context.Context, disk string, layers []string) error
	// Release takes back what Attach gave a VM that goes on running. The guest must have unmounted it.
	Release(context.Context, VM) error
}

// Layout is what the rest of a sandbox must know of a root.
type Layout struct {
	// Title names a root on a disk in messages.
	Title string
	// GuestPath is where the guest assembles the root itself. It is empty if the guest mounts the host's root.
	GuestPath string
	// Disk is the path of the writable disk, if there is one. The file need not exist yet, and then gets DiskSize bytes.
	Disk     string
	DiskSize int64
	// HadDisk is true if the disk existed when the root was planned, and ExtraLayers if a template has left layers beside it.
	HadDisk, ExtraLayers bool
	// Image is the name of a native root's image in the file server.
	Image string
	// Upper is the host's writable layer, if the guest must copy it to its disk. WritesBack is true if clients read that layer.
	Upper      string
	WritesBack bool
	// Optional is true if the container can have a shared root in place of this one. Fallback says why it has got that.
	Optional bool
	Fallback error
	// Slots is true if the VM needs disk slots.
	Slots bool
}

// Saved is what a snapshot records of a root.
type Saved struct {
	// Image is the digest of the image, or empty for a shared root.
	Image  string
	Native bool
	// OwnSlots hold the layers that lie over that image, topmost first.
	OwnSlots []int
}

// VM is the part of a machine that takes disks.
type VM interface {
	Attach(ctx context.Context, path string, writable bool) (*wire.Disk, error)
	Detach(context.Context, *wire.Disk) error
}

// Request is what a root is planned from.
type Request struct {
	Node settings.Node
	// ID names the container, Path is its root on the host, and Mounts will be mounted there.
	ID, Path string
	Mounts   []Mount
	// Kind is one of the kinds in package settings. If it is only the node's default, a container keeps a disk that it has.
	Kind        string
	KindDefault bool
	// Checkpoint, unless it is nil, decides the kind.
	Checkpoint *Saved
	// DiskSize is zero for a disk that grows as far as the host allows.
	DiskSize int64
	// Obstacle, unless it is nil, says why the container cannot have a disk.
	Obstacle error
	// Clone is true for a container that names a template. Unread is true if no client reads the host's layer.
	Clone, Unread bool
	// Docker is true for a container whose root Docker has mounted. InPod is true under Kubernetes, and Pause for a pause container.
	Docker, InPod, Pause bool
}

// mayShare is true if only the node's default asks for a disk.
func (r Request) mayShare() bool {
	return r.KindDefault && r.Kind != settings.BlockRoot && r.DiskSize == 0 && !r.Clone && r.Checkpoint == nil
}

// Plan chooses a container's root, and takes nothing yet.
func Plan(r Request) (root Root, err error) {
	wantsDisk := r.Kind != settings.SharedRoot || r.KindDefault && !r.InPod && hasDisk(r)
	if r.Checkpoint != nil {
		wantsDisk = r.Checkpoint.Image != ""
	}
	if !wantsDisk || r.Pause {
		return shared{slotsForPod: wantsDisk && r.Obstacle == nil}, nil
	}
	if err = r.Obstacle; err == nil {
		root, err = planOnDisk(r)
	}
	if err != nil && r.mayShare() && (r.InPod || !hasDisk(r)) {
		return shared{fallback: err}, nil
	}
	return root, err
}

// shared is a root that the guest reaches through the file server, like any bind mount.
type shared struct {
	slotsForPod bool
	fallback    error
}

// Shared returns a shared root.
func Shared() Root { return shared{} }

func (s shared) Layout() Layout                                 { return Layout{Slots: s.slotsForPod, Fallback: s.fallback} }
func (shared) Inherit(Saved)                                    {}
func (shared) MountImage(string, []string) (*os.File, error)    { return nil, errors.ErrUnsupported }
func (shared) Top() (*wire.File, error)                         { return nil, nil }
func (shared) Prepare(context.Context, string, int) error       { return nil }
func (shared) Attach(context.Context, VM) ([]*wire.Disk, error) { return nil, nil }
func (shared) Keep(context.Context, string, []string) error     { return nil }
func (shared) Release(context.Context, VM) error                { return nil }

func (shared) Save(_ context.Context, purpose wire.Purpose) (Saved, error) {
	if purpose == wire.Purpose_TEMPLATE {
		return Saved{}, fmt.Errorf("a template needs a native or a block root, and the container's is shared: see %s", settings.RootfsAnnotation)
	}
	return Saved{}, nil
}

func (shared) Restore(_ context.Context, saved Saved) error {
	if saved.Image != "" {
		return Mismatch{errors.New("it needs a native or a block root")}
	}
	return nil
}

// Mismatch is Restore's error for a root that is not like the saved one.
type Mismatch struct{ error }

// Mount is one of the mounts that make up a root on the host.
type Mount struct {
	Type, Source, Target string
	Options              []string
}

// WithOwnWorkDir returns mounts whose overlay has a work directory that no other mount uses. A client that mounts a running
// container's snapshot again, as nerdctl's export does, destroys the snapshot's own, and the write-back would fail from then on.
func WithOwnWorkDir(mounts []Mount) ([]Mount, error) {
	if len(mounts) != 1 {
		return mounts, nil
	}
	m := mounts[0]
	m.Options = slices.Clone(m.Options)
	for i, option := range m.Options {
		if dir, ok := strings.CutPrefix(option, "workdir="); ok {
			m.Options[i] += workSuffix
			if err := os.MkdirAll(dir+workSuffix, 0o700); err != nil {
				return nil, err
			}
		}
	}
	return []Mount{m}, nil
}

// MountIn mounts a root in its bundle, which is where containerd expects it. Docker mounts its roots itself, and passes none.
func MountIn(bundle string, mounts []Mount) error {
	for _, m := range mounts {
		if err := (*mount.Mount)(&m).Mount(filepath.Join(bundle, "rootfs")); err != nil {
			return fmt.Errorf("mount the container's root: %w", err)
		}
	}
	return nil
}

// UnmountIn undoes MountIn, with the flags of umount2. It can be repeated.
func UnmountIn(bundle string, flags int) error {
	return mount.UnmountRecursive(filepath.Join(bundle, "rootfs"), flags)
}

// UserNamespace creates the namespace for an ID-mapped share.
var UserNamespace = mount.GetUsernsFD
