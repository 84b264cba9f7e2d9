// Package sandbox owns everything on the host that one VM needs: its cgroup, network namespace, directory, file
// server and VMM.
//
// Call Plan, store its Footprint, then Open and Start. Close undoes any part of that, and Footprint.Remove does the
// same for an owner that died.
package sandbox

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"sync"

	"github.com/containerd/containerd/v2/core/mount"

	"github.com/agentvm/agentvm/cni-plugin/rules"
	"github.com/agentvm/agentvm/internal/host/cgroup"
	"github.com/agentvm/agentvm/internal/host/network"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/vm"
	"github.com/agentvm/agentvm/internal/vm/driver"
	"github.com/agentvm/agentvm/internal/wire"
	"github.com/agentvm/agentvm/rootfs/share"
)

// Each host process of a sandbox has a user of its own: one of these plus the owner's PID, which is below 2^22.
// systemd leaves the range from 0x70000000 unassigned.
const (
	vmmUsers = 0x70000000 + iota<<22
	fileServerUsers
	anchorUsers
	gatewayUsers
)

// GatewayUser is the user for the egress gateway of this process's sandbox.
func GatewayUser() int { return gatewayUsers + os.Getpid() }

// Options describes a sandbox.
type Options struct {
	Node settings.Node
	// ID and Key name it. Key is unique on the host.
	ID, Key string
	// Cgroup is an OCI cgroupsPath, or empty for one of our own.
	Cgroup string
	// Netns is the path of a network namespace, or empty for a new one.
	Netns       string
	Limits      Limits
	OOMScoreAdj int
	// Step is told the name of each phase as it ends.
	Step func(name string)
	// OnDenial is told when the guest tries to change a protected path. It may be nil.
	OnDenial func(share.Denial)
	// Slots is true if the VM is to have disks.
	Slots bool
	// Shape, unless it is zero, is the size of a VM that will be restored.
	Shape driver.Shape
	// Seccomp is the first container's profile as JSON, or nil.
	Seccomp []byte
	// Observer is needed if the VM is ever suspended.
	Observer vm.Observer
}

// Sandbox is one VM and its place on the host.
type Sandbox struct {
	Footprint Footprint
	Shape     driver.Shape
	Driver    driver.Driver
	// Network and Files are set by Open, and Machine by Start.
	Network *network.Namespace
	Files   *share.Server
	Machine *vm.Machine

	options   Options
	group     *cgroup.Group
	maxMemory int64
	vmmTotals vmmTotals
	leaveJail func()

	mu          sync.Mutex
	killed      error
	vmmOOMScore int
}

// Plan checks that the node can run the sandbox, and takes nothing yet.
func Plan(o Options) (s *Sandbox, err error) {
	name := fmt.Sprintf("%.12s-%.6x", o.ID, sha256.Sum256([]byte(o.Key)))
	if o.Cgroup == "" {
		o.Cgroup = ownCgroup(name)
	}
	s = &Sandbox{options: o, vmmOOMScore: o.OOMScoreAdj, Footprint: footprintOf(o.Node, name)}
	s.Footprint.Cgroup, s.Footprint.Netns = o.Cgroup, o.Netns
	if s.Driver, err = vm.NewDriver(o.Node); err != nil {
		return nil, err
	}
	if s.group, err = cgroup.Open(o.Cgroup); err != nil {
		return nil, err
	}
	if s.Shape, err = s.fit(); err != nil {
		return nil, err
	}
	if s.group.InUse() {
		return nil, fmt.Errorf("cgroup %s already has processes, which removing this container would kill: give it a cgroup of its own", o.Cgroup)
	}
	return s, nil
}

// Open makes the directory, the cgroup and the network namespace, and starts the file server.
func (s *Sandbox) Open() (err error) {
	if s.leaveJail, err = claimJail(s.Footprint.Dir); err != nil {
		return vm.ExplainFullDisk(s.options.Node.StateDir, err)
	}
	if s.options.Netns == "" {
		s.Network, err = network.New()
	} else {
		s.Network, err = network.Open(s.options.Netns, rules.Uninstall)
	}
	if err != nil {
		return err
	}
	if err := s.group.Create(); err != nil {
		return err
	}
	if err := s.Network.CreateTap(vmmUsers + os.Getpid()); err != nil {
		return err
	}
	s.Files, err = share.Start(share.Options{
		Binary: settings.LibFile("agentvm-fs"), UID: fileServerUsers + os.Getpid(), GuestMemory: s.Shape.Memory, Launch: s.Launch,
		UserNamespace: mount.GetUsernsFD, OnDenial: s.options.OnDenial,
	})
	return err
}

// Launch starts a command in the sandbox's cgroup and network namespace.
func (s *Sandbox) Launch(cmd *exec.Cmd) error {
	if err := s.Network.Do(func() error { return s.group.Start(cmd) }); err != nil {
		return err
	}
	setOOMScore(cmd.Process.Pid, s.options.OOMScoreAdj) // Otherwise it would inherit containerd's protection.
	return nil
}

func setOOMScore(pid, adjust int) {
	// Going lower takes a privilege that root may lack.
	_ = os.WriteFile(fmt.Sprintf("/proc/%d/oom_score_adj", pid), []byte(strconv.Itoa(adjust)), 0)
}

// RaiseOOMScore makes the VMM at least as likely a victim as a container in it. A pod's starts with the protection of
// its pause container.
func (s *Sandbox) RaiseOOMScore(adjust int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.vmmOOMScore = max(s.vmmOOMScore, adjust)
	setOOMScore(s.Machine.PID(), s.vmmOOMScore)
}

func (s *Sandbox) launchVMM(cmd *exec.Cmd) error {
	err := s.Launch(cmd)
	s.mu.Lock()
	defer s.mu.Unlock()
	if err == nil && s.vmmOOMScore != s.options.OOMScoreAdj {
		setOOMScore(cmd.Process.Pid, s.vmmOOMScore)
	}
	return err
}

// Start brings up the VM and connects it to the file server. The limits come last, so that they neither slow the
// building of a template nor count it.
func (s *Sandbox) Start(ctx context.Context) error {
	return s.Restore(ctx, "", wire.Purpose_SUSPEND, driver.Disks{})
}

// Restore is Start from a workload's snapshot. After a checkpoint's, the caller connects the file server.
func (s *Sandbox) Restore(ctx context.Context, snapshot string, purpose wire.Purpose, disks driver.Disks) error {
	m, err := vm.Start(ctx, vm.Options{
		Node: s.options.Node, Driver: s.Driver, Step: s.options.Step, Observer: countingObserver{s.options.Observer, s},
		From: snapshot, Purpose: purpose, Seccomp: s.options.Seccomp,
		Config: driver.Config{
			Shape: s.Shape, Dir: filepath.Join(s.Footprint.Dir, "vm"), UID: vmmUsers + os.Getpid(),
			Tap: network.TapName, OpenTap: s.Network.OpenTap, Launch: s.launchVMM,
			Disks: disks, Rate: s.diskRate(), Programs: filepath.Join(s.options.Node.StateDir, "vmms"),
		},
	})
	if err != nil {
		return err
	}
	s.mu.Lock()
	s.Machine, err = m, s.killed
	s.mu.Unlock()
	if err != nil {
		return err
	}
	go func() {
		<-s.Files.Done()
		s.Kill(s.Files.Err())
	}()
	if purpose != wire.Purpose_CHECKPOINT {
		if err := s.ConnectFiles(ctx); err != nil {
			return err
		}
	}
	return s.SetLimits(s.options.Limits)
}

// ConnectFiles lets the guest reach the file server.
func (s *Sandbox) ConnectFiles(ctx context.Context) error {
	if err := s.Machine.ConnectFiles(ctx, func(conn *net.UnixConn) error { return s.Files.Attach(conn) }); err != nil {
		return cmp.Or(s.reason(), fmt.Errorf("connect the file server: %w", err))
	}
	return nil
}

// Kill ends the VM, or fails the Start that is under way. Why then gives the first reason.
func (s *Sandbox) Kill(reason error) {
	s.mu.Lock()
	if s.killed == nil {
		s.killed = reason
	}
	m := s.Machine
	s.mu.Unlock()
	if m != nil {
		m.Close()
	}
}

// ErrHostOOM means that the host's kernel ended a process of the sandbox for want of memory.
var ErrHostOOM = errors.New("the host's out-of-memory killer ended the sandbox")

// Why explains a machine that has been lost, and makes sure that it is gone.
func (s *Sandbox) Why() error {
	if s.group.OOMKills() > 0 {
		s.Machine.Close()
		return ErrHostOOM
	}
	s.Kill(s.Machine.Why())
	return s.reason()
}

// reason is the first that Kill was given, or nil.
func (s *Sandbox) reason() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.killed
}

// Close removes all that exists of the sandbox, and goes on past a failure.
func (s *Sandbox) Close() error { return s.CloseWith(func() {}) }

// CloseWith is Close, and calls poststop once the processes are gone. The jail is still locked then, so the container
// cannot start again until its hooks have run.
func (s *Sandbox) CloseWith(poststop func()) (err error) {
	s.Kill(errors.New("the container was deleted"))
	if s.Machine != nil {
		s.Machine.Settle()
	}
	if s.Files != nil {
		s.Files.Close()
	}
	if s.Network != nil {
		err = s.Network.Close()
	}
	if s.leaveJail != nil {
		defer s.leaveJail()
	}
	err = errors.Join(err, s.group.Remove())
	poststop()
	return errors.Join(err, s.Footprint.removeFiles())
}
