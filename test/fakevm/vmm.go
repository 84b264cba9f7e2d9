package fakevm

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"

	"github.com/agentvm/agentvm/internal/vm/driver"
	"github.com/agentvm/agentvm/internal/wire"
)

// The results of VMMState.
const (
	NoVMM      = "gone"
	RunningVMM = "running"
	StoppedVMM = "stopped"
)

type fakeDriver struct{ p *Platform }

func (fakeDriver) Info() driver.Info { return driver.Info{Name: "fake", DiskSlots: wire.Slots / 2} }

func (d fakeDriver) Boot(_ context.Context, c driver.Config) (driver.VM, error) {
	return d.start("boot", c, newGuest(d.p, nil))
}

// Restore continues the platform's own guest. A platform that has none yet gets a clone of the saved one.
func (d fakeDriver) Restore(_ context.Context, c driver.Config, snapshot string) (driver.VM, error) {
	state, err := os.ReadFile(filepath.Join(snapshot, driver.StateFile))
	if err != nil {
		return nil, err
	}
	d.p.mu.Lock()
	g := d.p.guest
	d.p.mu.Unlock()
	if g == nil {
		g = newGuest(d.p, state)
	}
	return d.start("restore", c, g)
}

func (d fakeDriver) start(step string, c driver.Config, g *guest) (driver.VM, error) {
	if err := d.p.step(step); err != nil {
		return nil, err
	}
	if d.p.VMMState() != NoVMM {
		d.p.fault("a second VMM was started")
	}
	c.Launch = func(cmd *exec.Cmd) error {
		cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL} // New namespaces would need root.
		return cmd.Start()
	}
	process, err := driver.Start(exec.Command("sleep", "600"), c)
	if err != nil {
		return nil, err
	}
	v := &vmm{p: d.p, guest: g, process: process, memory: c.Shape.Memory}
	go v.hangUpAtExit()
	d.p.mu.Lock()
	defer d.p.mu.Unlock()
	d.p.vmm, d.p.guest = v, g
	return v, nil
}

type vmm struct {
	p       *Platform
	guest   *guest
	process *driver.Process
	memory  int64

	mu    sync.Mutex
	conns []net.Conn // the guest's ends, guarded by mu
}

func (v *vmm) Process() *driver.Process { return v.process }

func (v *vmm) Attach(context.Context, int, driver.Disk) error { return v.p.step("attach disk") }

func (v *vmm) Dial(context.Context) (*net.UnixConn, error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.process.Exited() {
		return nil, syscall.ECONNREFUSED
	}
	fds, err := syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	near, far := connOf(fds[0]), connOf(fds[1])
	v.conns = append(v.conns, far)
	go v.guest.accept(v, far)
	return near, nil
}

func connOf(fd int) *net.UnixConn {
	file := os.NewFile(uintptr(fd), "vsock")
	conn, err := net.FileConn(file)
	if err := errors.Join(err, file.Close()); err != nil {
		panic(err)
	}
	return conn.(*net.UnixConn)
}

func (v *vmm) hangUpAtExit() {
	<-v.process.Done()
	v.mu.Lock()
	defer v.mu.Unlock()
	for _, conn := range v.conns {
		_ = conn.Close()
	}
}

func (v *vmm) Save(_ context.Context, dir string) error {
	if err := v.p.step("save"); err != nil {
		return err
	}
	if v.process.Exited() {
		return v.process.Err()
	}
	defer v.process.Kill()
	memory := filepath.Join(dir, driver.MemoryFile)
	return errors.Join(os.WriteFile(filepath.Join(dir, driver.StateFile), v.guest.save(), 0o600), os.WriteFile(memory, nil, 0o600), os.Truncate(memory, v.memory))
}

func (v *vmm) state() string {
	stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", v.process.PID()))
	switch {
	case v.process.Exited():
		return NoVMM
	case strings.Contains(string(stat), ") T "):
		return StoppedVMM
	}
	return RunningVMM
}

// VMMState says what the kernel knows of the newest VMM.
func (p *Platform) VMMState() string {
	p.mu.Lock()
	v := p.vmm
	p.mu.Unlock()
	if v == nil {
		return NoVMM
	}
	return v.state()
}

// KillVMM makes the VMM die, if one is running.
func (p *Platform) KillVMM() {
	p.mu.Lock()
	v := p.vmm
	p.mu.Unlock()
	if v != nil {
		v.process.Signal(syscall.SIGKILL)
		<-v.process.Done()
	}
}
