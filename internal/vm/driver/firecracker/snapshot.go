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

	"github.com/agentvm/agentvm/internal/sys/sparse"
	"github.com/agentvm/agentvm/internal/vm/driver"
)

// nextPrefix marks the files of a snapshot in the jail, while it is made.
const nextPrefix = "next-"

func (v *vm) load(ctx context.Context) error {
	hasDisks := v.config.Disks != driver.Disks{}
	err := v.call(ctx, "PUT", "/snapshot/load", object{
		"snapshot_path":     driver.StateFile,
		"mem_backend":       object{"backend_type": "File", "backend_path": driver.MemoryFile},
		"track_dirty_pages": true,
		"resume_vm":         !hasDisks,
	})
	if err != nil || !hasDisks {
		return err
	}
	if err := v.config.Disks.AttachTo(ctx, v); err != nil {
		return err
	}
	return v.resume(ctx)
}

// resume may come only once after a snapshot is loaded or attempted. In 1.16.1 any other stops vsock for good.
func (v *vm) resume(ctx context.Context) error {
	return v.call(ctx, "PATCH", "/vm", object{"state": "Resumed"})
}

// Save has Firecracker write the pages that have changed over a copy of the memory that the VM came from. That copy shares
// its blocks where the filesystem can. A separate file of changes would depend on exact holes, which not all report.
func (v *vm) Save(ctx context.Context, snapshot string) error {
	var files [2]*os.File
	for i, name := range []string{driver.StateFile, driver.MemoryFile} {
		f, err := v.lend(snapshot, name)
		defer os.Remove(v.jail.path(nextPrefix + name)) //nolint:errcheck // The jail is removed in the end.
		if err != nil {
			return err
		}
		defer f.Close() //nolint:errcheck // Firecracker has synced it.
		files[i] = f
	}
	memory := files[1]
	if v.base != nil && !v.untracked {
		if err := sparse.Copy(memory, v.base); err != nil {
			return err
		}
		v.dropReturned(memory)
	}
	if err := v.keepProgram(snapshot); err != nil {
		return err
	}
	if err := v.create(ctx); err != nil {
		return err
	}
	v.process.Kill()
	// Other jails get hard links, so the files must be readable there and belong to no VM's user. None of this can fail
	// in a way that makes the snapshot useless.
	for _, f := range files {
		_, _ = f.Chown(0, 0), f.Chmod(0o444)
	}
	_ = sparse.Dig(memory) // Pages that the guest has given back were written as zeros.
	return nil
}

// dropReturned takes out of a copy of the base what the guest has given back since. Firecracker does not count that as a change,
// but maps other memory in the file's place. Any failure only leaves the snapshot larger.
func (v *vm) dropReturned(memory *os.File) {
	maps, err := os.ReadFile(fmt.Sprintf("/proc/%d/maps", v.process.PID()))
	kept := mappedParts(string(maps), "/"+driver.MemoryFile)
	if err != nil || len(kept) == 0 {
		return
	}
	var from int64
	for _, part := range append(kept, [2]int64{v.config.Shape.Memory}) {
		_, from = sparse.Punch(memory, from, part[0]), max(from, part[1])
	}
}

// mappedParts returns the start and end of each part of a file that is in a process's maps, in order.
func mappedParts(maps, suffix string) (parts [][2]int64) {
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

// lend makes one of a snapshot's files, and links it into the jail. The host never opens what the VMM has named.
func (v *vm) lend(snapshot, name string) (*os.File, error) {
	f, err := os.OpenFile(filepath.Join(snapshot, name), os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return nil, err
	}
	if err := errors.Join(f.Chown(v.config.UID, v.config.UID), os.Link(f.Name(), v.jail.path(nextPrefix+name))); err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return f, nil
}

func (v *vm) create(ctx context.Context) error {
	if err := v.call(ctx, "PATCH", "/vm", object{"state": "Paused"}); err != nil {
		return err
	}
	kind := "Diff"
	if v.untracked {
		kind = "Full"
	}
	err := v.call(ctx, "PUT", "/snapshot/create", object{
		"snapshot_type": kind, "snapshot_path": nextPrefix + driver.StateFile, "mem_file_path": nextPrefix + driver.MemoryFile,
	})
	if err != nil {
		// Firecracker keeps its record of changed pages only if it fails before it syncs them.
		v.untracked = v.untracked || ctx.Err() != nil || strings.Contains(err.Error(), "sync_all")
		// It may still be writing. The caller finds out whether the guest answers.
		_ = v.resume(context.WithoutCancel(ctx))
	}
	return err
}
