// Package firecracker drives Firecracker, always under its jailer.
package firecracker

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"

	"github.com/agentvm/agentvm/internal/vmm"
)

// Names inside the jail. They are the same for every VM, so a snapshot needs no overrides.
const (
	apiSocket   = "api.sock"
	vsockSocket = "vsock.sock"
	configFile  = "config.json"
	kernelFile  = "kernel"
	initrdFile  = "initramfs"
)

// Driver implements vmm.Driver.
type Driver struct {
	Firecracker string
	Jailer      string
	Guest       vmm.Guest
}

type object = map[string]any

// Info implements vmm.Driver.
func (d Driver) Info() vmm.Info {
	return vmm.Info{
		Name:     "firecracker",
		Inputs:   []string{d.Firecracker, d.Guest.Kernel, d.Guest.Initramfs},
		Overhead: 24 << 20,
	}
}

// Boot implements vmm.Driver.
func (d Driver) Boot(_ context.Context, c vmm.Config) (vmm.VM, error) {
	j, err := d.newJail(c, map[string]string{kernelFile: d.Guest.Kernel, initrdFile: d.Guest.Initramfs})
	if err != nil {
		return nil, err
	}
	args := vmm.KernelArgs + " console=ttyS0 reboot=k"
	if runtime.GOARCH == "amd64" {
		args += " pci=off"
	}
	config, err := json.Marshal(object{
		"boot-source":        object{"kernel_image_path": kernelFile, "initrd_path": initrdFile, "boot_args": args},
		"machine-config":     object{"vcpu_count": c.Shape.VCPUs, "mem_size_mib": c.Shape.Memory >> 20, "track_dirty_pages": c.WillSave},
		"drives":             []object{},
		"network-interfaces": []object{{"iface_id": "net", "host_dev_name": c.Tap}},
		"vsock":              object{"guest_cid": 3, "uds_path": vsockSocket},
		"balloon":            object{"amount_mib": 0, "deflate_on_oom": false, "free_page_reporting": true},
	})
	if err != nil {
		return nil, err
	}
	if err := j.write(configFile, config); err != nil {
		return nil, err
	}
	return d.start(c, j, "--config-file", configFile)
}

// Restore implements vmm.Driver.
func (d Driver) Restore(ctx context.Context, c vmm.Config, snapshot string) (vmm.VM, error) {
	j, err := d.newJail(c, map[string]string{
		vmm.StateFile:  filepath.Join(snapshot, vmm.StateFile),
		vmm.MemoryFile: filepath.Join(snapshot, vmm.MemoryFile),
	})
	if err != nil {
		return nil, err
	}
	v, err := d.start(c, j)
	if err != nil {
		return nil, err
	}
	// This is the VM's only resume. In 1.16.1 any other stops vsock for good.
	if err := v.call(ctx, "PUT", "/snapshot/load", object{
		"snapshot_path": vmm.StateFile,
		"mem_backend":   object{"backend_type": "File", "backend_path": vmm.MemoryFile},
		"resume_vm":     true,
	}); err != nil {
		return nil, v.process.Abandon(err)
	}
	return v, nil
}

type vm struct {
	jail    jail
	process *vmm.Process
}

func (d Driver) start(c vmm.Config, j jail, args ...string) (*vm, error) {
	uid := strconv.Itoa(c.UID)
	// The jailer inherits its cgroup and network namespace from Launch, and becomes Firecracker in place.
	cmd := exec.Command(d.Jailer, append([]string{
		"--id", jailID, "--exec-file", d.Firecracker, "--uid", uid, "--gid", uid, "--chroot-base-dir", c.Dir,
		"--", "--api-sock", apiSocket,
	}, args...)...)
	process, err := vmm.Start(cmd, c)
	return &vm{jail: j, process: process}, err
}

func (v *vm) Process() *vmm.Process { return v.process }

func (v *vm) Save(ctx context.Context, snapshot string) error {
	if err := v.call(ctx, "PATCH", "/vm", object{"state": "Paused"}); err != nil {
		return err
	}
	// The first diff since boot holds just the pages that were touched, and loads like a full snapshot.
	if err := v.call(ctx, "PUT", "/snapshot/create", object{
		"snapshot_type": "Diff", "snapshot_path": vmm.StateFile, "mem_file_path": vmm.MemoryFile,
	}); err != nil {
		return err
	}
	for _, name := range []string{vmm.StateFile, vmm.MemoryFile} {
		path := filepath.Join(snapshot, name)
		// Other jails get hard links, so the files must be readable there and belong to no VM's user.
		if err := errors.Join(os.Rename(v.jail.path(name), path), os.Chown(path, 0, 0), os.Chmod(path, 0o444)); err != nil {
			return fmt.Errorf("take the snapshot out of the jail: %w", err)
		}
	}
	return nil
}
