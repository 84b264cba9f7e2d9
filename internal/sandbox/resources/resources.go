// Package resources takes and releases everything on the host that one VM needs: its cgroup, network namespace, directory,
// uids, file server and VMM.
//
// Call New, store the plan's Footprint, then call Open and StartVM. Close undoes any part of that, and Footprint.Remove does
// the same for an owner that died.
package resources

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"sync"
	"syscall"
	"time"

	"github.com/agentvm/agentvm/cni-plugin/enforcer"
	"github.com/agentvm/agentvm/cni-plugin/rules"
	"github.com/agentvm/agentvm/internal/host/cgroup"
	"github.com/agentvm/agentvm/internal/host/network"
	"github.com/agentvm/agentvm/internal/host/users"
	"github.com/agentvm/agentvm/internal/sandbox/inventory"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/problem"
	"github.com/agentvm/agentvm/internal/vm"
	"github.com/agentvm/agentvm/internal/vm/driver"
	"github.com/agentvm/agentvm/rootfs"
	"github.com/agentvm/agentvm/rootfs/share"
)

// Options describes what a sandbox needs.
type Options struct {
	Node settings.Node
	// ID and Key name the sandbox. Key is unique on the host.
	ID, Key string
	// Cgroup is an OCI cgroupsPath. If it is empty, the sandbox gets a cgroup named after it.
	Cgroup string
	// Netns is the path of a network namespace, or empty for a new one.
	Netns       string
	Limits      Limits
	OOMScoreAdj int
	// OnDenial is called when the guest tries to reach a protected or hidden path. It may be nil.
	OnDenial func(share.Denial)
	// Slots and RootDisk are as in driver.Shape.
	Slots    bool
	RootDisk int64
	// Shape, unless it is zero, is the size of a VM that will be restored.
	Shape driver.Shape
}

// Plan is what New has decided. Open adds Users.
type Plan struct {
	Footprint inventory.Footprint
	Users     users.Set
	Shape     driver.Shape
	Driver    driver.Info
	// FlushTime is the most that the disks' rate limit can add to the time in which a guest syncs as it shuts down.
	FlushTime time.Duration
	// PodMemory is what a pod's containers may use together, so that the guest runs short before the pod's cgroup on the host
	// does. It is 0 if that cgroup has no limit.
	PodMemory int64
}

// FileServer is the process that serves the sandbox's shares. share.Server documents the methods.
type FileServer interface {
	Add(share.Share) error
	Remove(name string) error
	Enforce(share.Rules) error
	Settle() error
	Protecting() bool
	Attach(share.Channel, syscall.Conn) error
	Save(to *os.File) error
	Load(from *os.File) error
	SaveImages(to *os.File) error
	LoadImages(from *os.File) error
	AddLayer(share.Layer) error
	LayerStatus() (share.LayerStatus, error)
	// Err is valid once Done is closed.
	Done() <-chan struct{}
	Err() error
	Kill()
}

// Set is one sandbox's resources.
type Set struct {
	options      Options
	plan         Plan
	driver       driver.Driver
	group        *cgroup.Group
	releaseUsers func()
	maxMemory    int64
	vmmTotals    vmmTotals

	// Open sets these, and StartVM sets machine.
	unlockJail func()
	network    *network.Namespace
	files      *share.Server
	machine    *vm.Machine

	mu          sync.Mutex
	vmmOOMScore int // guarded by mu
}

// New checks that the node can run the sandbox, and takes nothing yet.
func New(o Options) (s *Set, err error) {
	s = &Set{options: o, vmmOOMScore: o.OOMScoreAdj}
	f := inventory.NewFootprint(o.Node, o.ID, o.Key)
	f.Cgroup, f.Netns = cmp.Or(o.Cgroup, f.Cgroup), o.Netns
	s.plan.Footprint = f
	if s.driver, err = vm.NewDriver(o.Node); err != nil {
		return nil, err
	}
	if s.group, err = cgroup.Open(f.Cgroup); err != nil {
		return nil, err
	}
	if s.plan.Shape, err = s.fit(); err != nil {
		return nil, err
	}
	if s.group.InUse() {
		return nil, fmt.Errorf("cgroup %s already has processes, which removing this container would kill: give it a cgroup of its own", f.Cgroup)
	}
	if o.Limits.Pod {
		_, outer := s.group.ParentLimits()
		s.plan.PodMemory = podMemory(o.Limits.Memory, outer, s.plan.Shape)
	}
	s.plan.Driver, s.plan.FlushTime = s.driver.Info(), s.flushTime()
	return s, nil
}

// Plan returns what New has decided.
func (s *Set) Plan() Plan { return s.plan }

// Open reserves the uids, creates the directory, the cgroup and the network namespace, and starts the file server.
func (s *Set) Open() (_ FileServer, err error) {
	s.plan.Users, s.releaseUsers = users.Reserve()
	if s.unlockJail, err = s.plan.Footprint.LockJail(); err != nil {
		return nil, problem.ExplainFullDisk(s.options.Node.StateDir, err)
	}
	if s.options.Netns == "" {
		s.network, err = network.New()
	} else {
		s.network, err = network.Open(s.options.Netns, rules.Uninstall)
	}
	if err != nil {
		return nil, err
	}
	if err := s.group.Create(); err != nil {
		return nil, err
	}
	if err := s.network.CreateTap(s.plan.Users.UID(users.VMM)); err != nil {
		return nil, err
	}
	if s.files, err = share.Start(share.Options{
		Binary: settings.LibFile("agentvm-fs"), UID: s.plan.Users.UID(users.FileServer), GuestMemory: s.plan.Shape.Memory, Launch: s.launch,
		UserNamespace: rootfs.UserNamespace, OnDenial: s.options.OnDenial,
	}); err != nil {
		return nil, err
	}
	return s.files, nil
}

// InNetwork calls do on a thread in the sandbox's network namespace.
func (s *Set) InNetwork(do func() error) error { return s.network.Do(do) }

// EnforcerHost returns the parts of an enforcer's configuration that are resources.
func (s *Set) EnforcerHost() enforcer.Host {
	return enforcer.Host{
		Network: s.network, Dir: filepath.Join(s.plan.Footprint.Dir, "egress"),
		Gateway: settings.LibFile("agentvm-gateway"), UID: s.plan.Users.UID(users.Gateway), Launch: s.launch,
	}
}

// launch starts a command in the sandbox's cgroup and network namespace.
func (s *Set) launch(cmd *exec.Cmd) error {
	if err := s.network.Do(func() error { return s.group.Start(cmd) }); err != nil {
		return err
	}
	setOOMScore(cmd.Process.Pid, s.options.OOMScoreAdj) // Otherwise it would inherit containerd's protection.
	return nil
}

func setOOMScore(pid, adjust int) {
	// Lowering a score takes a privilege that root may lack.
	_ = os.WriteFile(fmt.Sprintf("/proc/%d/oom_score_adj", pid), []byte(strconv.Itoa(adjust)), 0)
}

// RaiseOOMScore makes the VMM at least as likely a victim of the host's out-of-memory killer as a container in it would be.
// A pod's VMM starts with the score of its pause container, which is protected.
func (s *Set) RaiseOOMScore(adjust int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.vmmOOMScore = max(s.vmmOOMScore, adjust)
	setOOMScore(s.machine.PID(), s.vmmOOMScore)
}

// OOMKilled reports whether the host's out-of-memory killer has ended a process of the sandbox.
func (s *Set) OOMKilled() bool { return s.group.OOMKills() > 0 }

func (s *Set) launchVMM(cmd *exec.Cmd) error {
	err := s.launch(cmd)
	s.mu.Lock()
	defer s.mu.Unlock()
	if err == nil && s.vmmOOMScore != s.options.OOMScoreAdj {
		setOOMScore(cmd.Process.Pid, s.vmmOOMScore)
	}
	return err
}

// StartVM completes o with the VM's place on the host, and starts the VM. Call SetLimits only afterwards, so that the limits
// do not slow down the filling of the boot cache.
func (s *Set) StartVM(ctx context.Context, o vm.Options) (_ *vm.Machine, err error) {
	o.Node, o.Driver, o.Observer = s.options.Node, s.driver, countingObserver{o.Observer, s}
	o.Config = driver.Config{
		Shape: s.plan.Shape, Dir: filepath.Join(s.plan.Footprint.Dir, "vm"), UID: s.plan.Users.UID(users.VMM),
		Tap: network.TapName, OpenTap: s.network.OpenTap, Launch: s.launchVMM,
		Disks: o.Config.Disks, Rate: s.diskRate(), Programs: filepath.Join(o.Node.StateDir, "vmms"),
	}
	s.machine, err = vm.Start(ctx, o)
	return s.machine, err
}

// Close releases whatever has been taken, and continues past a failure. It calls poststop once the processes are gone. The jail
// is still locked then, so the container cannot start again before its hooks have run.
func (s *Set) Close(poststop func()) (err error) {
	if s.machine != nil {
		s.machine.CloseAndWait()
	}
	if s.files != nil {
		s.files.Close()
	}
	if s.network != nil {
		err = s.network.Close()
	}
	for _, release := range []func(){s.releaseUsers, s.unlockJail} {
		if release != nil {
			defer release()
		}
	}
	err = errors.Join(err, s.group.Remove())
	poststop()
	return errors.Join(err, s.plan.Footprint.RemoveFiles())
}
