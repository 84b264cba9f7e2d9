package firecracker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/firecracker-microvm/firecracker-go-sdk/client/models"
	"github.com/firecracker-microvm/firecracker-go-sdk/client/operations"

	"github.com/agentvm/agentvm/internal/sys/sparse"
	"github.com/agentvm/agentvm/internal/vm/driver"
)

// nextPrefix starts the names that a snapshot's files have in the jail while Firecracker writes them.
const nextPrefix = "next-"

func (v *vm) load(ctx context.Context) error {
	hasDisks := v.config.Disks != driver.Disks{}
	err := v.loadSnapshot(ctx, loadParams{
		SnapshotPath:    driver.StateFile,
		MemBackend:      memoryBackend{Type: "File", Path: driver.MemoryFile},
		TrackDirtyPages: true,
		ResumeVM:        !hasDisks,
	})
	if err != nil || !hasDisks {
		return err
	}
	if err := v.config.Disks.AttachTo(ctx, v); err != nil {
		return err
	}
	return v.setState(ctx, models.VMStateResumed)
}

// setState pauses or resumes the VM. Resume exactly once after a snapshot is loaded or attempted: in Firecracker 1.16.1, any other
// resume stops vsock for good.
func (v *vm) setState(ctx context.Context, state string) error {
	_, err := v.api().PatchVM(&operations.PatchVMParams{Context: ctx, Body: &models.VM{State: &state}})
	return err
}

// Save copies the memory file that the VM was restored from, as a reflink if possible, and has Firecracker write the dirty pages
// over the copy. A separate diff file would rely on exact holes, which not every filesystem reports.
func (v *vm) Save(ctx context.Context, snapshot string) error {
	var files [2]*os.File
	for i, name := range []string{driver.StateFile, driver.MemoryFile} {
		f, err := v.createInJail(snapshot, name)
		defer os.Remove(v.jail.path(nextPrefix + name)) //nolint:errcheck // The jail is removed in the end.
		if err != nil {
			return err
		}
		defer f.Close() //nolint:errcheck // Firecracker has synced it.
		files[i] = f
	}
	memory := files[1]
	if v.base != nil && !v.dirtyLogLost {
		if err := sparse.Copy(memory, v.base); err != nil {
			return err
		}
		v.punchFreedPages(memory)
	}
	if err := v.archiveBinary(snapshot); err != nil {
		return err
	}
	if err := v.createSnapshot(ctx); err != nil {
		return err
	}
	v.process.Kill()
	// The files will be hard-linked into other jails, so they must be world-readable and belong to no VM's user. The snapshot
	// stays usable if these last steps fail.
	for _, f := range files {
		_, _ = f.Chown(0, 0), f.Chmod(0o444)
	}
	_ = sparse.Dig(memory) // Firecracker wrote the pages that the guest has freed as zeros.
	return nil
}

// punchFreedPages removes from a copy of the base the pages that the guest has since freed through the balloon. Firecracker does
// not mark those dirty, but maps anonymous memory over them. A failure only leaves the snapshot larger.
func (v *vm) punchFreedPages(memory *os.File) {
	maps, err := os.ReadFile(fmt.Sprintf("/proc/%d/maps", v.process.PID()))
	kept := mappedRanges(string(maps), "/"+driver.MemoryFile)
	if err != nil || len(kept) == 0 {
		return
	}
	var from int64
	for _, part := range append(kept, [2]int64{v.config.Shape.Memory}) {
		_ = sparse.Punch(memory, from, part[0])
		from = max(from, part[1])
	}
}

// mappedRanges returns the sorted start and end offsets of a file's mappings, given the text of /proc/PID/maps.
func mappedRanges(maps, suffix string) (parts [][2]int64) {
	for line := range strings.Lines(maps) {
		var start, end, offset int64
		var mode string
		if !strings.HasSuffix(strings.TrimSuffix(line[:len(line)-1], " (deleted)"), suffix) {
			continue
		}
		if _, err := fmt.Sscanf(line, "%x-%x %s %x", &start, &end, &mode, &offset); err != nil {
			return nil
		}
		parts = append(parts, [2]int64{offset, offset + end - start})
	}
	slices.SortFunc(parts, func(a, b [2]int64) int { return cmp.Compare(a[0], b[0]) })
	return parts
}

// createInJail creates one of a snapshot's files and links it into the jail, so the host never opens a path that the VMM
// controls.
func (v *vm) createInJail(snapshot, name string) (*os.File, error) {
	f, err := os.OpenFile(filepath.Join(snapshot, name), os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return nil, err
	}
	if err := errors.Join(f.Chown(v.config.UID, v.config.UID), os.Link(f.Name(), v.jail.path(nextPrefix+name))); err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return f, nil
}

func (v *vm) createSnapshot(ctx context.Context) error {
	if err := v.setState(ctx, models.VMStatePaused); err != nil {
		return err
	}
	kind := models.SnapshotCreateParamsSnapshotTypeDiff
	if v.dirtyLogLost {
		kind = models.SnapshotCreateParamsSnapshotTypeFull
	}
	_, err := v.api().CreateSnapshot(&operations.CreateSnapshotParams{Context: ctx, Body: &models.SnapshotCreateParams{
		SnapshotType: kind, SnapshotPath: new(nextPrefix + driver.StateFile), MemFilePath: new(nextPrefix + driver.MemoryFile),
	}})
	if err != nil {
		v.dirtyLogLost = v.dirtyLogLost || !keptDirtyLog(err)
		// This waits if Firecracker is still writing. The caller checks whether the guest answers.
		_ = v.setState(context.WithoutCancel(ctx), models.VMStateResumed)
	}
	return err
}

// keptDirtyLog reports whether a snapshot failed before Firecracker cleared its log of dirty pages, which it does just before the
// memory file's fsync. Firecracker's API has no error codes, so only its message tells. A message that is not listed here counts as
// the worst case. That is always safe, but the next save then needs room for all of the guest's memory.
func keptDirtyLog(err error) bool {
	refused, _ := errors.AsType[refusal](err)
	return slices.ContainsFunc([]string{"Cannot write memory file", "Cannot serialize the microVM state", "on the snapshot backing file"},
		func(step string) bool { return strings.Contains(string(refused), step) })
}
