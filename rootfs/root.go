// Package rootfs gives a container its root filesystem: shared from the host, or on disks. The packages below it hold the other
// ways in which files reach a VM.
package rootfs

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"

	"github.com/containerd/containerd/v2/core/mount"

	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/wire"
)

// Root is one container's root filesystem. A new container calls Prepare and Attach. A container that adopts a saved one calls
// Restore instead, and Keep once it has started.
type Root interface {
	Layout() Layout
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
	// GuestPath is where the guest assembles the root itself. It is empty if the guest mounts the host's root.
	GuestPath string
	// Disk is the path of the writable disk, if there is one. The file need not exist yet.
	Disk string
	// Slots is true if the VM needs disk slots.
	Slots bool
}

// Saved is what a snapshot records of a root.
type Saved struct {
	// Image is the digest of the image on the root's disks, or empty if it has no disks.
	Image string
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
	// Kind is settings.SharedRoot or settings.BlockRoot. If it is only the node's default, a container keeps a disk that it has.
	Kind        string
	KindDefault bool
	// Checkpoint, unless it is nil, decides the kind.
	Checkpoint *Saved
	DiskSize   int64
	// Docker is true for a container whose root Docker has mounted. InPod is true under Kubernetes, and Pause for a pause container.
	Docker, InPod, Pause bool
}

// Plan chooses a container's root, and takes nothing yet.
func Plan(r Request) (Root, error) {
	block := r.Kind == settings.BlockRoot || r.KindDefault && !r.InPod && hasDisk(r)
	if r.Checkpoint != nil {
		block = r.Checkpoint.Image != ""
	}
	if !block || r.Pause {
		return shared{slotsForPod: block}, nil
	}
	return planBlock(r)
}

// shared is a root that the guest reaches through the file server, like any bind mount.
type shared struct{ slotsForPod bool }

func (s shared) Layout() Layout                                 { return Layout{Slots: s.slotsForPod} }
func (shared) Prepare(context.Context, string, int) error       { return nil }
func (shared) Attach(context.Context, VM) ([]*wire.Disk, error) { return nil, nil }
func (shared) Keep(context.Context, string, []string) error     { return nil }
func (shared) Release(context.Context, VM) error                { return nil }

func (shared) Save(_ context.Context, purpose wire.Purpose) (Saved, error) {
	if purpose == wire.Purpose_TEMPLATE {
		return Saved{}, fmt.Errorf("a template needs a block root: run the container with the annotation %s=block", settings.RootfsAnnotation)
	}
	return Saved{}, nil
}

func (shared) Restore(_ context.Context, saved Saved) error {
	if saved.Image != "" {
		return Mismatch{errors.New("it needs a block root")}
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
