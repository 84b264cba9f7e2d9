// Package firecracker drives Firecracker, always under its jailer.
package firecracker

import (
	"context"
	"encoding/json"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"

	"github.com/agentvm/agentvm/internal/vm/driver"
	"github.com/agentvm/agentvm/internal/wire"
)

// Names inside the jail. They are the same for every VM, so a snapshot needs no overrides.
const (
	apiSocket   = "api.sock"
	vsockSocket = "vsock.sock"
	configFile  = "config.json"
	kernelFile  = "kernel"
	initrdFile  = "initramfs"
)

// Driver implements driver.Driver.
type Driver struct {
	Firecracker string
	Jailer      string
	Guest       driver.Guest
}

type object = map[string]any

// Info implements driver.Driver.
func (d Driver) Info() driver.Info {
	return driver.Info{
		Name:     "firecracker",
		Inputs:   []string{d.Firecracker, d.Guest.Kernel, d.Guest.Initramfs},
		Overhead: 24 << 20,
	}
}

// Boot implements driver.Driver.
func (d Driver) Boot(_ context.Context, c driver.Config) (driver.VM, error) {
	drives := []object{}
	for slot := range c.Shape.SlotCount() {
		// Without Writeback, a guest's fsync would not reach the host's disk.
		drives = append(drives, object{
			"drive_id": driveName(slot), "path_on_host": driveName(slot), "is_root_device": false,
			"is_read_only": !wire.IsWritableSlot(slot), "cache_type": "Writeback",
		})
	}
	j, err := d.newJail(c, map[string]string{kernelFile: d.Guest.Kernel, initrdFile: d.Guest.Initramfs})
	if err != nil {
		return nil, err
	}
	args := driver.KernelArgs + " console=ttyS0 reboot=k"
	if runtime.GOARCH == "amd64" {
		args += " pci=off"
	}
	config, err := json.Marshal(object{
		"boot-source":        object{"kernel_image_path": kernelFile, "initrd_path": initrdFile, "boot_args": args},
		"machine-config":     object{"vcpu_count": c.Shape.VCPUs, "mem_size_mib": c.Shape.Memory >> 20, "track_dirty_pages": true},
		"drives":             drives,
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

// Restore implements driver.Driver.
func (d Driver) Restore(ctx context.Context, c driver.Config, snapshot string) (driver.VM, error) {
	var err error
	if d.Firecracker, err = programOf(snapshot, c.Programs, d.Firecracker); err != nil {
		return nil, err
	}
	j, err := d.newJail(c, map[string]string{
		driver.StateFile:  filepath.Join(snapshot, driver.StateFile),
		driver.MemoryFile: filepath.Join(snapshot, driver.MemoryFile),
	})
	if err != nil {
		return nil, err
	}
	// It is opened before the VMM owns the jail.
	base, err := os.Open(j.path(driver.MemoryFile))
	if err != nil {
		return nil, err
	}
	v, err := d.start(c, j)
	if err != nil {
		return nil, errors.Join(err, base.Close())
	}
	v.base = base
	go func() {
		<-v.process.Done()
		_ = base.Close()
	}()
	if err := v.load(ctx); err != nil {
		return nil, v.process.Abandon(err)
	}
	return v, nil
}

type vm struct {
	jail    jail
	config  driver.Config
	program string
	process *driver.Process
	// base is the memory that the VM was restored from, or nil.
	base *os.File
	// untracked is true once Firecracker has forgotten which pages differ from that.
	untracked bool
}

func (d Driver) start(c driver.Config, j jail, args ...string) (*vm, error) {
	uid := strconv.Itoa(c.UID)
	// The jailer inherits its cgroup and network namespace from Launch, and becomes Firecracker in place.
	cmd := exec.Command(d.Jailer, append([]string{
		"--id", jailID, "--exec-file", d.Firecracker, "--uid", uid, "--gid", uid, "--chroot-base-dir", c.Dir,
		"--", "--api-sock", apiSocket,
	}, args...)...)
	process, err := driver.Start(cmd, c)
	return &vm{jail: j, config: c, program: d.Firecracker, process: process}, err
}

func (v *vm) Process() *driver.Process { return v.process }
