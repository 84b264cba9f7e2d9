package sandbox

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/containerd/log"

	"github.com/agentvm/agentvm/internal/sys/problem"
	"github.com/agentvm/agentvm/internal/sys/stored"
	"github.com/agentvm/agentvm/internal/wire"
	"github.com/agentvm/agentvm/rootfs"
	"github.com/agentvm/agentvm/rootfs/disk"
	"github.com/agentvm/agentvm/rootfs/share"
)

const sharedEmptyDir = "the pod's emptyDir is shared from the host, which is slower to write to"

// emptyDirs is the one disk that holds a pod's emptyDirs. Sandbox.membership guards it.
type emptyDirs struct {
	// podDir is kubelet's directory for the pod. The disk lies in it, so it outlasts the VM as the emptyDirs do.
	podDir string
	disk   *wire.Disk
	record *rootfs.Record
	trees  []*wire.Tree
}

// markRunning is called once the guest has each emptyDir that has been placed so far.
func (e *emptyDirs) markRunning() error {
	names := slices.Clone(e.record.Volumes())
	for _, tree := range e.trees {
		names = append(names, filepath.Base(tree.GetPath()))
	}
	slices.Sort(names)
	return e.record.MarkRunning(slices.Compact(names))
}

// spareSlots counts the writable slots that the pod's block volumes do not need.
func (s *Sandbox) spareSlots() int {
	return len(s.machine.FreeSlots(true)) - (len(s.claims) - len(s.blockVolumes))
}

func errNoSlot(s *Sandbox) error {
	return fmt.Errorf("the VM has no room for another disk: it can have %d writable disks", s.plan.Driver.DiskSlots)
}

// placeEmptyDir puts an emptyDir on the pod's disk, and returns its path in the guest. It returns "" if the emptyDir must be shared.
// reserved counts the slots that the joining container still needs.
func (s *Sandbox) placeEmptyDir(ctx context.Context, podDir, source string, reserved int) (string, error) {
	e := &s.emptyDirs
	// Another container may mount the emptyDir at the path that a rule names.
	if s.protection.current().NamesPaths() || !s.agentHasTrees() || e.disk != nil && e.podDir != podDir || !rootfs.CanWriteBack(source) {
		return "", nil
	}
	if e.disk == nil {
		if s.spareSlots() <= reserved {
			return "", nil
		}
		if err := s.attachEmptyDirs(ctx, podDir); errors.Is(err, rootfs.ErrDiskInUse) {
			log.G(ctx).WithError(err).Warn(sharedEmptyDir)
			return "", nil
		} else if err != nil {
			return "", problem.ExplainFullDisk(podDir, err)
		}
	}
	name, basis := filepath.Base(source), e.record.Basis
	if !slices.Contains(e.record.Volumes(), name) {
		if err := rootfs.CheckImport(source, rootfs.EmptyDirsDisk(podDir), e.disk.GetSize()); err != nil {
			log.G(ctx).WithError(err).Warn(sharedEmptyDir)
			return "", nil
		}
		basis = share.Basis{}
	}
	tree := &wire.Tree{
		Name: "emptyDir-" + name, Path: filepath.Join(wire.DiskPath(int(e.disk.GetSlot())), wire.TreesOnDisk, name),
		WriteBack: true, Compare: true, Lasting: true,
	}
	s.hasLayers.Store(true)
	layer := share.Layer{Name: tree.Name, Source: source, Compare: true, Basis: basis, Record: e.record.File()}
	if err := s.files.AddLayer(layer); err != nil {
		return "", err
	}
	e.trees = append(e.trees, tree)
	return tree.Path, nil
}

func (s *Sandbox) attachEmptyDirs(ctx context.Context, podDir string) (err error) {
	e, path := &s.emptyDirs, rootfs.EmptyDirsDisk(podDir)
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	if e.record == nil {
		if e.record, err = rootfs.OpenRecord(path); err != nil {
			return err
		}
	}
	if !stored.Exists(path) {
		size, err := rootfs.UnlimitedSize(podDir)
		if err != nil {
			return err
		}
		if err := disk.Format(ctx, path, size); err != nil {
			return err
		}
	}
	e.podDir = podDir
	e.disk, err = s.machine.Attach(ctx, path, true)
	return err
}
