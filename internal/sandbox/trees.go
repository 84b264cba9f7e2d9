package sandbox

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"

	"github.com/containerd/log"
	"golang.org/x/sync/errgroup"

	"github.com/agentvm/agentvm/internal/sandbox/ocispec"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/tail"
	"github.com/agentvm/agentvm/internal/vm"
	"github.com/agentvm/agentvm/internal/wire"
	"github.com/agentvm/agentvm/rootfs"
	"github.com/agentvm/agentvm/rootfs/image"
	"github.com/agentvm/agentvm/rootfs/share"
)

// trees are the directories on a container's root disk that are kept in step with the host's: the root, and anonymous volumes.
type trees struct {
	// record is nil if the container has no next start, or nothing is written back.
	record *rootfs.Record
	root   *wire.Tree
	// volumes are the shares that trees replace, and onDisk describes them and the pod's emptyDirs for the policy's checks.
	volumes []share.Share
	onDisk  []settings.VolumeMount
	// served holds the names of the layers and the image in the file server.
	served []string
}

func (t *trees) hostIsComplete() bool {
	return t.record == nil || t.record.Basis.Winner == share.HostWins || t.record.Basis.Winner == share.NewerWinsAfterStop
}

func (t *trees) close() {
	t.record.Close()
	t.record = nil
}

// volumeDir names an anonymous volume's directory on the disk. The name comes from the target, because a checkpoint can be restored
// into a container with other volumes.
func volumeDir(target string) string { return fmt.Sprintf("%.8x", sha256.Sum256([]byte(target))) }

func (t *trees) volumeTargets() (targets []string) {
	for _, s := range t.volumes {
		targets = append(targets, s.Target)
	}
	return targets
}

// markRunning is called just before the workload can change anything.
func (c *Container) markRunning() error {
	if !c.sandbox.agentHasTrees() {
		return c.trees.record.Clear()
	}
	var dirs []string
	for _, target := range c.trees.volumeTargets() {
		dirs = append(dirs, volumeDir(target))
	}
	return c.trees.record.MarkRunning(dirs)
}

func (c *Container) restoresCheckpoint() bool {
	return c.adopts && c.sandbox.origin.Purpose == wire.Purpose_CHECKPOINT
}

func (c *Container) diskSize() int64 {
	if c.adopts {
		return c.sandbox.origin.DiskSize()
	}
	return c.root.Layout().DiskSize
}

// basis says which copy of the root is right where the disk and the host differ.
func (c *Container) basis() (b share.Basis) {
	o, record, layout := c.sandbox.origin, c.trees.record, c.root.Layout()
	switch {
	case c.restoresCheckpoint() && record != nil && record.HasRun:
		// A native root keeps the container's present files, as a shared root does. A block root goes back in time.
		if !o.Native {
			b.Winner = share.GuestWins
		}
	case c.adopts && !o.ownMemory:
		b.Winner = share.NewerWins // With no time, each side keeps its files, and the host's win.
	case record != nil:
		b = record.Basis
	case layout.HadDisk:
		b.Winner = share.DiskWins
	}
	b.ExtraLayers = layout.ExtraLayers
	return b
}

// agentHasTrees is false for a guest that an older release has saved.
func (s *Sandbox) agentHasTrees() bool { return s.origin == nil || s.origin.WritesBack }

func (c *Container) addLayer(l share.Layer, covers []share.Cover) error {
	l.Record = c.trees.record.File()
	for _, cover := range covers {
		l.MountPoints = append(l.MountPoints, cover.Path)
	}
	c.trees.served = append(c.trees.served, l.Name)
	c.sandbox.hasLayers.Store(true)
	return c.sandbox.files.AddLayer(l)
}

// addRootTree does nothing for a root whose host layer is already one of the guest's read-only layers, or is empty and never read.
func (c *Container) addRootTree(t *ocispec.Translation) error {
	layout := c.root.Layout()
	if layout.Upper == "" || !c.sandbox.agentHasTrees() {
		return nil
	}
	hasFiles, err := image.Root{Upper: layout.Upper}.UpperHasFiles()
	writeBack := layout.WritesBack && !t.Guest.Root.Readonly
	if err != nil || !hasFiles && !writeBack {
		return err
	}
	// An empty layer needs no comparison, unless the host may have emptied it.
	basis := c.basis()
	emptied := basis.Winner == share.HostWins && (layout.HadDisk || c.adopts)
	if basis.Winner == share.GuestWins { // If the restore fails, the next start undoes the rollback from the container's own disk.
		if err := c.trees.record.Clear(); err != nil {
			return err
		}
	}
	c.trees.root = &wire.Tree{Name: c.ID() + "-root", WriteBack: writeBack, Compare: hasFiles || emptied}
	return c.addLayer(share.Layer{
		Name: c.trees.root.Name, Source: t.Shares[0].Source, Upper: layout.Upper, ReadOnly: !writeBack, Compare: c.trees.root.Compare,
		Basis: basis, Masked: append(slices.Clone(t.Masked), image.DiskName),
		MaxBytes: 2 * c.diskSize(), // A new file arrives before the old one goes.
	}, t.RootMounts)
}

// placeAnonymous puts an anonymous volume on the root's disk if it can, and reports whether it did.
func (c *Container) placeAnonymous(t *ocispec.Translation, s share.Share) (onDisk bool, err error) {
	layout, mount := c.root.Layout(), settings.VolumeMount{Name: "at " + s.Target, Path: s.Target}
	possible := layout.Disk != "" && (layout.WritesBack || c.sandbox.isPod) && c.sandbox.agentHasTrees() && s.Owners == nil &&
		rootfs.IsAnonymousVolume(s) && rootfs.CanWriteBack(s.Source) &&
		t.Protectable("", []settings.VolumeMount{mount})(c.sandbox.protection.current()) == nil
	// A volume is never rolled back. If the disk's copy was not in step at the last start, the host's is right.
	var basis share.Basis
	switch o := c.sandbox.origin; {
	case c.restoresCheckpoint() && slices.Contains(o.Binds, s.Target) && !s.Root:
		if !slices.Contains(o.DiskVolumes, s.Target) {
			return false, nil
		} else if !possible {
			return false, o.refuse(fmt.Errorf("it has an anonymous volume on its disk at %s, where this container needs a share", s.Target))
		}
		if record := c.trees.record; record == nil || !record.HasRun {
			basis.Winner = share.NewerWins
		}
	case !possible:
		return false, nil
	case !c.adopts && slices.Contains(c.trees.record.Volumes(), volumeDir(s.Target)):
		basis = c.trees.record.Basis
	default:
		if err := rootfs.CheckImport(s.Source, layout.Disk, c.diskSize()); err != nil {
			log.L.WithError(err).Warnf("the volume at %s is shared from the host, which is slower to write to", s.Target)
			return false, nil
		}
	}
	c.trees.volumes, c.trees.onDisk = append(c.trees.volumes, s), append(c.trees.onDisk, mount)
	return true, c.addLayer(share.Layer{Name: s.Name, Source: s.Source, Compare: true, Basis: basis}, s.Covers)
}

// describeTrees completes what the guest is to mount, once the root's disk has a slot.
func (c *Container) describeTrees(t *ocispec.Translation, disks *wire.Disks) {
	if c.trees.root != nil {
		disks.Trees = append(disks.Trees, c.trees.root)
	}
	for _, s := range c.trees.volumes {
		path := filepath.Join(wire.DiskPath(int(disks.Root[0].GetSlot())), wire.TreesOnDisk, volumeDir(s.Target))
		t.Redirect(s, path, "")
		disks.Trees = append(disks.Trees, &wire.Tree{Name: s.Name, Path: path, WriteBack: true, Compare: true})
	}
	// Nobody reads a pod's files while it runs.
	disks.Barriers = !c.sandbox.isPod
	disks.Disposable = c.hasNewDisk() && c.trees.record != nil && len(c.trees.volumes) == 0
}

// whileConnecting makes a call that needs the file server's other channels, and connects them in parallel.
func (c *Container) whileConnecting(ctx context.Context, disks *wire.Disks, call func(context.Context) error) error {
	all, ctx := errgroup.WithContext(ctx)
	if c.root.Layout().Image != "" {
		all.Go(func() error { return c.sandbox.connectFiles(vm.Background(ctx), wire.ImagesChannel, share.Images) })
	}
	if len(disks.GetTrees()) > 0 {
		all.Go(func() error { return c.sandbox.connectFiles(vm.Background(ctx), wire.TreesChannel, share.Layers) })
	}
	all.Go(func() error { return call(ctx) })
	if err := all.Wait(); err != nil {
		return err
	}
	if root := c.trees.root; root != nil && !root.GetWriteBack() { // The guest has taken the files, and needs the layer no more.
		return c.sandbox.files.Remove(root.GetName())
	}
	return nil
}

func (s *Sandbox) connectFiles(ctx context.Context, channel uint32, ofServer share.Channel) error {
	if err := s.machine.ConnectFiles(ctx, channel, func(conn *net.UnixConn) error { return s.files.Attach(ofServer, conn) }); err != nil {
		if reason := s.killedFor(); reason != nil {
			return reason
		}
		return fmt.Errorf("connect the file server: %w", err)
	}
	return nil
}

func (s *Sandbox) layerStatus() (status share.LayerStatus) {
	if s.hasLayers.Load() {
		status, _ = s.files.LayerStatus() // A server that has died ends the sandbox.
	}
	return status
}

// sendHostChanges returns once the guest has what clients have copied into its trees. The file server keeps what the guest cannot
// take, and the workload must still be able to run and make room for it.
func (s *Sandbox) sendHostChanges(ctx context.Context) {
	if !s.layerStatus().Pending {
		return
	}
	if _, err := s.machine.Trees.Sync(ctx, &wire.SyncRequest{}); err != nil && s.life.Err() == nil {
		log.G(ctx).WithError(err).Warn("the guest and the host do not have the same files yet")
	}
}

// writeBack returns once the host has the guest's files. Only the file server's word fails it, so a guest cannot refuse a pause by
// answering with an error.
func (s *Sandbox) writeBack(ctx context.Context) error {
	if !s.hasLayers.Load() {
		return nil
	}
	_, err := s.machine.Trees.Sync(ctx, &wire.SyncRequest{All: true})
	if err == nil {
		return nil
	}
	if failure := s.layerStatus().Failure; failure != "" {
		return errors.New("write the container's files back: the host cannot " + tail.Printable(failure))
	}
	log.G(ctx).WithError(err).Warn("the guest did not complete its write-back")
	return nil
}

// writeBackAhead does most of the write-back before a snapshot, which has less time for it, and which reports a failure.
func (s *Sandbox) writeBackAhead(ctx context.Context) {
	if s.hasLayers.Load() && !s.machine.State().Asleep() {
		_, _ = s.machine.Trees.Sync(ctx, &wire.SyncRequest{})
	}
}

// finishTrees records that the host has all the files, once the VM has stopped.
func (c *Container) finishTrees(exit *wire.Exit) {
	if !exit.GetWrittenBack() {
		return
	}
	c.sandbox.membership.Lock()
	defer c.sandbox.membership.Unlock()
	err := c.sandbox.emptyDirs.record.MarkComplete()
	if c.WasStarted() && c.sandbox.agentHasTrees() { // Until then, the disk that the record describes may not be the one in use.
		err = errors.Join(err, c.trees.record.MarkComplete())
	}
	if exit.GetDiskAbandoned() && c.hasNewDisk() && c.trees.record != nil {
		err = errors.Join(err, os.RemoveAll(c.root.Layout().Disk))
	}
	if err != nil {
		log.L.WithError(err).Warn("the container's next start will compare its files as it does after a crash")
	}
}
