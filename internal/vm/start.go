package vm

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/containerd/log"
	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/problem"
	"github.com/agentvm/agentvm/internal/sys/sparse"
	"github.com/agentvm/agentvm/internal/vm/bootcache"
	"github.com/agentvm/agentvm/internal/vm/driver"
	"github.com/agentvm/agentvm/internal/wire"
)

// Timeouts on hardware.
const (
	bootDeadline    = 20 * time.Second
	restoreDeadline = 10 * time.Second
	saveDeadline    = 60 * time.Second
)

// Options is everything that a VM is started from.
type Options struct {
	Node   settings.Node
	Driver driver.Driver
	// Config.Dir must be under the node's state directory. The caller removes it, whether Start succeeds or not.
	Config driver.Config
	// Step is told the name of each phase as it ends.
	Step func(name string)
	// Observer is needed by a machine that is ever suspended.
	Observer Observer
	// From, unless it is empty, is the snapshot of a workload to restore, and Purpose is what the snapshot was made for.
	From    string
	Purpose wire.Purpose
	// Seccomp is the first container's profile as JSON, or nil.
	Seccomp []byte
	// RootDisk is where to create the disk that Config.Shape.RootDisk asks for, unless From is set. Format makes an empty disk.
	RootDisk string
	Format   func(ctx context.Context, path string, size int64) error
	// SpentSlots are empty slots that cannot be used, because the guest in From has not let go of their former disks.
	SpentSlots []int
	// Progress, unless it is nil, returns a count that rises while files are written back. A call may then outlast its timeout.
	Progress func() uint64
}

// bootError is the failure of a cold boot, after which there is nothing left to try.
type bootError struct{ error }

func (e bootError) Unwrap() error { return e.error }

// Start returns a VM whose agent is ready. Without Options.From it restores a freshly booted VM from the boot cache,
// and first builds the entry if that is missing or damaged. If the cache cannot be used, it boots the VM itself.
func Start(ctx context.Context, o Options) (*Machine, error) {
	if err := problem.ExplainFullDisk(o.Node.StateDir, nil); err != nil {
		return nil, err
	}
	m, err := o.start(ctx)
	if err != nil {
		return nil, problem.ExplainFullDisk(o.Node.StateDir, err)
	}
	go m.followClock()
	return m, nil
}

func (o Options) start(ctx context.Context) (*Machine, error) {
	if o.From != "" {
		return o.launch(ctx, o.transferDeadline(), "restore", o.restorer(o.From), initHandshake(nil))
	}
	if o.Node.Templates {
		m, err := o.fromBootCache(ctx)
		if final, ok := errors.AsType[bootError](err); ok {
			return nil, final
		}
		if err == nil || ctx.Err() != nil {
			return m, err
		}
		log.G(ctx).WithError(err).Warn("no template can be used, so the VM boots cold")
		if err := os.RemoveAll(o.Config.Dir); err != nil {
			return nil, err
		}
	}
	return o.boot(ctx, o.withEmptyDisk(o.RootDisk, initHandshake(nil)))
}

// withEmptyDisk gives a booted VM its root disk, if its shape has one, before the first call.
func (o Options) withEmptyDisk(path string, first handshake) handshake {
	size := o.Config.Shape.RootDisk
	if size == 0 {
		return first
	}
	return func(m *Machine, ctx context.Context) error {
		if err := errors.Join(os.RemoveAll(path), o.Format(ctx, path, size)); err != nil {
			return err
		}
		if _, err := m.Agent.Ping(ctx, &emptypb.Empty{}); err != nil { // The guest's kernel must be there to see the disk's size.
			return err
		}
		if _, err := m.Attach(ctx, path, true); err != nil {
			return err
		}
		return first(m, ctx)
	}
}

func (o Options) fromBootCache(ctx context.Context) (*Machine, error) {
	key, err := bootcache.Key(o.Driver.Info(), o.Config.Shape)
	if err != nil {
		return nil, err
	}
	cache := bootcache.Cache{Dir: filepath.Join(o.Node.StateDir, "templates"), MaxBytes: int64(o.Node.TemplateCacheSize)}
	t, err := cache.Open(key)
	if err == nil {
		var m *Machine
		if m, err = o.restore(ctx, t); err == nil {
			m.Warm = true
			return m, nil
		}
	}
	if ctx.Err() != nil {
		return nil, err
	}
	if !errors.Is(err, fs.ErrNotExist) {
		log.G(ctx).WithError(err).Warnf("template %s is damaged, and is built again from a cold boot", key)
	}

	if err := os.MkdirAll(o.Config.Dir, 0o700); err != nil {
		return nil, err
	}
	scratch := filepath.Join(o.Config.Dir, "template")
	if t, err = cache.Build(ctx, key, t, scratch, func() error { return o.save(ctx, scratch) }); err != nil {
		return nil, fmt.Errorf("build template %s: %w", key, err)
	}
	o.Step("save template")
	return o.restore(ctx, t)
}

// save boots a VM that never learns anything about the container, has it rehearse, and snapshots it. The cache's key covers
// the VMM's build, so no copy of the VMM is kept.
func (o Options) save(ctx context.Context, snapshot string) error {
	o.Config.Programs = ""
	m, err := o.boot(ctx, o.withEmptyDisk(filepath.Join(snapshot, bootcache.DiskFile), (*Machine).rehearse))
	if err != nil {
		return err
	}
	defer m.Close()
	m.control.replace(nil)
	ctx, cancel := o.transferContext(ctx)
	defer cancel()
	return m.vm.Save(ctx, snapshot)
}

// handshake makes the first call to an agent.
type handshake func(*Machine, context.Context) error

// initHandshake calls Init, and dials the file server's connection in parallel to save a round trip. That connection names its
// channel only later, once Init has made the guest forget its previous host.
func initHandshake(filter *wire.Filter) handshake {
	return func(m *Machine, ctx context.Context) error {
		both, ctx := errgroup.WithContext(ctx)
		both.Go(func() error {
			conn, err := m.current().Dial(ctx)
			m.mu.Lock()
			defer m.mu.Unlock()
			m.dialedAhead = conn
			return err
		})
		both.Go(func() error { return m.initialize(ctx, m.options.Purpose, filter) })
		m.sampleClock(ctx)
		return both.Wait()
	}
}

func (o Options) boot(ctx context.Context, first handshake) (*Machine, error) {
	m, err := o.launch(ctx, bootDeadline, "launch VMM", o.Driver.Boot, first)
	if err != nil {
		return nil, bootError{fmt.Errorf("the guest did not boot: %w; `agentvm doctor` checks this node", err)}
	}
	return m, nil
}

func (o Options) restore(ctx context.Context, t bootcache.Template) (*Machine, error) {
	if o.Config.Shape.RootDisk > 0 {
		cached := filepath.Join(t.Dir, bootcache.DiskFile)
		if err := errors.Join(os.RemoveAll(o.RootDisk), sparse.CopyFile(ctx, o.RootDisk, cached, 0o600)); err != nil {
			return nil, err
		}
		o.Config.Disks[wire.RootSlot] = driver.Disk(o.RootDisk)
	}
	filter := loadFilter(t, o.Seccomp)
	m, err := o.launch(ctx, restoreDeadline, "restore", o.restorer(t.Dir), initHandshake(filter))
	if err == nil && o.Seccomp != nil && filter == nil {
		m.compileFilter(ctx, t)
	}
	return m, err
}

// vmmStarter starts a VMM.
type vmmStarter func(context.Context, driver.Config) (driver.VM, error)

func (o Options) restorer(snapshot string) vmmStarter {
	return func(ctx context.Context, c driver.Config) (driver.VM, error) {
		return o.Driver.Restore(ctx, c, snapshot)
	}
}

func (o Options) vmmDir() string { return filepath.Join(o.Config.Dir, "vmm") }

// launch makes a machine, and waits until its agent has answered the first call.
func (o Options) launch(ctx context.Context, limit time.Duration, phase string, start vmmStarter, first handshake) (*Machine, error) {
	limit = o.Node.Deadline(limit)
	ctx, cancel := context.WithTimeoutCause(ctx, limit, fmt.Errorf("no answer from the agent within %s", limit))
	defer cancel()

	m := newMachine(o)
	if err := m.startVMM(ctx, start); err != nil {
		m.Close()
		return nil, err
	}
	o.Step(phase)
	err := m.connect(ctx)
	if err == nil {
		err = first(m, ctx)
	}
	if err != nil {
		defer m.Close()
		if errors.Is(err, ErrLost) {
			return nil, m.Why()
		}
		return nil, m.vm.Process().Abandon(err)
	}
	o.Step("first reply")
	return m, nil
}

// startVMM starts a VMM in a fresh directory.
func (m *Machine) startVMM(ctx context.Context, start vmmStarter) error {
	c := m.options.Config
	c.Dir, c.Disks = m.options.vmmDir(), m.Disks()
	if err := errors.Join(os.RemoveAll(c.Dir), os.MkdirAll(c.Dir, 0o700)); err != nil {
		return err
	}
	vm, err := start(ctx, c)
	if err != nil {
		return err
	}
	m.update(func() { m.vm = vm })
	if m.life.Err() != nil { // Close has killed the previous VMM, and missed this one.
		vm.Process().Kill()
		return ErrLost
	}
	return nil
}
