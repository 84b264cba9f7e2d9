// Package qemu drives QEMU, for machines without Firecracker or without a working KVM.
//
// QEMU runs as the VM's own user under its seccomp sandbox, and gets every file as a descriptor. The agent is
// reached over a virtio-serial port, which needs nothing from the host's kernel.
package qemu

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"syscall"

	"github.com/agentvm/agentvm/internal/vm/driver"
	"github.com/agentvm/agentvm/internal/wire"
	"github.com/agentvm/agentvm/internal/wire/mux"
)

// translationCache caps the emulator's generated code, in MiB. QEMU's default is 1 GiB.
const translationCache = 96

// Driver implements driver.Driver.
type Driver struct {
	Binary  string
	Guest   driver.Guest
	Emulate bool
}

// Info implements driver.Driver.
func (d Driver) Info() driver.Info {
	info := driver.Info{
		Name:      "qemu",
		Emulated:  d.Emulate,
		Inputs:    []string{d.Binary, d.Guest.Kernel, d.Guest.Initramfs},
		Overhead:  64 << 20,
		DiskSlots: wire.Slots / 2,
	}
	if d.Emulate {
		info.Overhead += 2 * translationCache << 20 // The code, and the tables that describe it.
	}
	return info
}

// Boot implements driver.Driver.
func (d Driver) Boot(_ context.Context, c driver.Config) (driver.VM, error) {
	args := driver.KernelArgs + " " + wire.SerialLinkEnv + "=1 " + consoleArgs
	if d.Emulate {
		args += emulatedClockArgs()
	}
	return d.start(c, "", "-append", args)
}

// Restore implements driver.Driver.
func (d Driver) Restore(ctx context.Context, c driver.Config, snapshot string) (driver.VM, error) {
	v, err := d.start(c, filepath.Join(snapshot, driver.MemoryFile), "-incoming", "defer")
	if err != nil {
		return nil, err
	}
	if err := v.load(ctx, filepath.Join(snapshot, driver.StateFile)); err != nil {
		return nil, v.process.Abandon(err)
	}
	return v, nil
}

type vm struct {
	process *driver.Process
	monitor *monitor
	link    *mux.Session
	memory  *os.File
	config  driver.Config
	// attached holds the number of each slot's disk, or 0. Numbers name QEMU's block nodes and descriptor sets, and are never
	// reused.
	attached [wire.Slots]int
	lastDisk int
}

func (d Driver) start(c driver.Config, savedMemory string, extra ...string) (_ *vm, err error) {
	cmd := exec.Command(d.Binary)
	var hostEnds []*net.UnixConn
	closeHostEnds := func() {
		for _, conn := range hostEnds {
			_ = conn.Close()
		}
	}
	defer func() {
		for _, f := range cmd.ExtraFiles {
			_ = f.Close()
		}
		if err != nil {
			closeHostEnds()
		}
	}()

	// Descriptors 3 and 4 are the monitor and the agent's port, 5 the memory, 6 and 7 the guest's files, 8 the tap.
	for range 2 {
		hostEnd, peerEnd, err := socketPair()
		if err != nil {
			return nil, err
		}
		hostEnds, cmd.ExtraFiles = append(hostEnds, hostEnd), append(cmd.ExtraFiles, peerEnd)
	}
	memory, err := newMemory(c.Shape.Memory, savedMemory)
	if err != nil {
		return nil, err
	}
	cmd.ExtraFiles = append(cmd.ExtraFiles, memory)
	for _, path := range []string{d.Guest.Kernel, d.Guest.Initramfs} {
		f, err := openForAnyUser(path)
		if err != nil {
			return nil, err
		}
		cmd.ExtraFiles = append(cmd.ExtraFiles, f)
	}
	tap, err := c.OpenTap()
	if err != nil {
		return nil, err
	}
	cmd.ExtraFiles = append(cmd.ExtraFiles, tap)
	cmd.Args = slices.Concat(cmd.Args, d.machineArgs(c), slotArgs(c.Shape), extra)
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: uint32(c.UID), Gid: uint32(c.UID)}}
	var kvm syscall.Stat_t
	if !d.Emulate && syscall.Stat(driver.KVMDevice, &kvm) == nil && kvm.Gid != 0 {
		cmd.SysProcAttr.Credential.Groups = []uint32{kvm.Gid}
	}

	v := &vm{monitor: newMonitor(hostEnds[0]), link: mux.NewHost(hostEnds[1]), config: c}
	if v.memory, err = os.Open(descriptorPath(memory)); err != nil {
		return nil, err
	}
	if v.process, err = driver.Start(cmd, c); err != nil {
		return nil, errors.Join(err, v.memory.Close())
	}
	go func() {
		<-v.process.Done()
		closeHostEnds()
		_ = v.memory.Close()
	}()
	return v, nil
}

func (d Driver) machineArgs(c driver.Config) []string {
	// QEMU 7.2 emulates AVX2 wrongly: with it, NumPy's argsort silently gives a wrong order.
	// With ERMS, the guest clears and copies pages by the byte, which takes the emulator several times as long.
	machine, emulatedCPU := "microvm,x-option-roms=off", "max,avx2=off,erms=off"
	if runtime.GOARCH == "arm64" {
		machine, emulatedCPU = "virt,gic-version=max", "max"
	}
	accel, cpu := "kvm", "host"
	if d.Emulate {
		accel, cpu = fmt.Sprintf("tcg,tb-size=%d", translationCache), emulatedCPU
	}
	size := strconv.FormatInt(c.Shape.Memory>>20, 10) + "M"
	return []string{
		"-machine", machine + ",memory-backend=ram", "-accel", accel, "-cpu", cpu,
		"-smp", strconv.Itoa(c.Shape.VCPUs), "-m", size,
		"-object", "memory-backend-file,id=ram,share=on,mem-path=/proc/self/fd/5,size=" + size,
		"-kernel", "/proc/self/fd/6", "-initrd", "/proc/self/fd/7",
		"-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-serial", "stdio",
		"-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny",
		"-chardev", "socket,id=monitor,fd=3", "-mon", "chardev=monitor,mode=control",
		"-global", "virtio-mmio.force-legacy=false",
		"-chardev", "socket,id=agent,fd=4",
		"-device", "virtio-serial-device,max_ports=2", "-device", "virtserialport,chardev=agent,name=agent",
		"-netdev", "tap,id=net,fd=8", "-device", "virtio-net-device,netdev=net",
		"-device", "virtio-balloon-device,free-page-reporting=on",
	}
}

func (v *vm) Process() *driver.Process { return v.process }

func (v *vm) Dial(context.Context) (*net.UnixConn, error) {
	conn, peerEnd, err := socketPair()
	if err != nil {
		return nil, err
	}
	peer, err := fileConn(peerEnd)
	if err == nil {
		err = v.link.Open(peer)
	}
	if err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return conn, nil
}

func socketPair() (*net.UnixConn, *os.File, error) {
	fds, err := syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, nil, fmt.Errorf("make a socket pair: %w", err)
	}
	peerEnd := os.NewFile(uintptr(fds[1]), "socket")
	hostEnd, err := fileConn(os.NewFile(uintptr(fds[0]), "socket"))
	if err != nil {
		return nil, nil, errors.Join(err, peerEnd.Close())
	}
	return hostEnd, peerEnd, nil
}

// fileConn turns f into a connection, and closes f.
func fileConn(f *os.File) (*net.UnixConn, error) {
	defer f.Close() //nolint:errcheck // The connection holds a duplicate.
	conn, err := net.FileConn(f)
	if err != nil {
		return nil, err
	}
	return conn.(*net.UnixConn), nil
}
