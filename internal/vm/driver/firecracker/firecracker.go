// Package firecracker drives Firecracker, always under its jailer.
//
// Requests use the generated client and models of firecracker-go-sdk. The SDK's top-level package is not imported: it polls for
// sockets, sets short timeouts, forwards signals to the VMM, and would link CNI into the shim.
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

	"github.com/firecracker-microvm/firecracker-go-sdk/client/models"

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

// Info implements driver.Driver.
func (d Driver) Info() driver.Info {
	return driver.Info{
		Name:      "firecracker",
		Inputs:    []string{d.Firecracker, d.Guest.Kernel, d.Guest.Initramfs},
		Overhead:  24 << 20,
		DiskSlots: wire.Slots / 2,
	}
}

// Boot implements driver.Driver.
func (d Driver) Boot(_ context.Context, c driver.Config) (driver.VM, error) {
	j, err := d.newJail(c, map[string]string{kernelFile: d.Guest.Kernel, initrdFile: d.Guest.Initramfs})
	if err != nil {
		return nil, err
	}
	config, err := json.Marshal(newBootConfig(c))
	if err != nil {
		return nil, err
	}
	if err := j.write(configFile, config); err != nil {
		return nil, err
	}
	return d.start(c, j, "--config-file", configFile)
}

// newBootConfig describes the whole VM for --config-file, so that a boot needs no API request.
func newBootConfig(c driver.Config) bootConfig {
	args := driver.KernelArgs + " console=ttyS0 reboot=k"
	if runtime.GOARCH == "amd64" {
		args += " pci=off"
	}
	drives := []*models.Drive{} // Firecracker refuses null.
	for _, slot := range c.Shape.SlotNumbers() {
		name := wire.SlotName(slot)
		drives = append(drives, &models.Drive{
			DriveID: &name, PathOnHost: &name, IsRootDevice: new(false), IsReadOnly: new(!wire.IsWritableSlot(slot)),
			CacheType: new(models.DriveCacheTypeWriteback), // Otherwise a guest's fsync would not reach the host's disk.
		})
	}
	return bootConfig{
		FullVMConfiguration: models.FullVMConfiguration{
			BootSource: &models.BootSource{KernelImagePath: new(kernelFile), InitrdPath: initrdFile, BootArgs: args},
			MachineConfig: &models.MachineConfiguration{
				VcpuCount: new(int64(c.Shape.VCPUs)), MemSizeMib: new(c.Shape.Memory >> 20), TrackDirtyPages: true,
			},
			Drives:            drives,
			NetworkInterfaces: []*models.NetworkInterface{{IfaceID: new("net"), HostDevName: &c.Tap}},
			Vsock:             &models.Vsock{GuestCid: new(int64(3)), UdsPath: new(vsockSocket)},
		},
		Balloon: balloon{Balloon: models.Balloon{AmountMib: new(int64(0)), DeflateOnOom: new(false)}, FreePageReporting: true},
	}
}

// Restore implements driver.Driver.
func (d Driver) Restore(ctx context.Context, c driver.Config, snapshot string) (driver.VM, error) {
	var err error
	if d.Firecracker, err = binaryForSnapshot(snapshot, c.Programs, d.Firecracker); err != nil {
		return nil, err
	}
	j, err := d.newJail(c, map[string]string{
		driver.StateFile:  filepath.Join(snapshot, driver.StateFile),
		driver.MemoryFile: filepath.Join(snapshot, driver.MemoryFile),
	})
	if err != nil {
		return nil, err
	}
	// Open the file now, because the VMM will own the jail and could replace it.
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
	// base is the memory file that the VM was restored from, or nil after a boot.
	base *os.File
	// dirtyLogLost is true once Firecracker may have forgotten which pages differ from base, so a diff snapshot is unsafe.
	dirtyLogLost bool
}

func (d Driver) start(c driver.Config, j jail, args ...string) (*vm, error) {
	uid := strconv.Itoa(c.UID)
	// The jailer inherits its cgroup and network namespace from Launch, and execs Firecracker under the same PID.
	cmd := exec.Command(d.Jailer, append([]string{
		"--id", jailID, "--exec-file", d.Firecracker, "--uid", uid, "--gid", uid, "--chroot-base-dir", c.Dir,
		"--", "--api-sock", apiSocket,
	}, args...)...)
	process, err := driver.Start(cmd, c)
	return &vm{jail: j, config: c, program: d.Firecracker, process: process}, err
}

func (v *vm) Process() *driver.Process { return v.process }
