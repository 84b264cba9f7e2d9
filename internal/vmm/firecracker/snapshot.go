package firecracker

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"

	"github.com/agentvm/agentvm/internal/sparse"
	"github.com/agentvm/agentvm/internal/vmm"
)

// nextPrefix marks the files of a snapshot in the jail, while it is made.
const nextPrefix = "next-"

func (v *vm) load(ctx context.Context) error {
	hasDisks := v.config.Disks != vmm.Disks{}
	err := v.call(ctx, "PUT", "/snapshot/load", object{
		"snapshot_path":     vmm.StateFile,
		"mem_backend":       object{"backend_type": "File", "backend_path": vmm.MemoryFile},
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
	for i, name := range []string{vmm.StateFile, vmm.MemoryFile} {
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
		"snapshot_type": kind, "snapshot_path": nextPrefix + vmm.StateFile, "mem_file_path": nextPrefix + vmm.MemoryFile,
	})
	if err != nil {
		// Firecracker keeps its record of changed pages only if it fails before it syncs them.
		v.untracked = v.untracked || strings.Contains(err.Error(), "sync_all")
		_ = v.resume(ctx) // The caller finds out whether the guest answers.
	}
	return err
}
