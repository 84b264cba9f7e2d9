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

	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/vm/bootcache"
	"github.com/agentvm/agentvm/internal/vm/driver"
	"github.com/agentvm/agentvm/internal/wire"
)

// Time limits on hardware.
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
	// From, unless it is empty, is a snapshot of a workload to go on with, and Purpose is what that was made for.
	From    string
	Purpose wire.Purpose
	// Seccomp is the first container's profile as JSON, or nil.
	Seccomp []byte
}

// bootError is the failure of a cold boot, after which there is nothing left to try.
type bootError struct{ error }

func (e bootError) Unwrap() error { return e.error }

// Start returns a VM whose agent is ready. Without Options.From it restores a template, which it first builds if that is
// missing or does not work. If no template can be had, it boots the VM itself.
func Start(ctx context.Context, o Options) (*Machine, error) {
	if err := ExplainFullDisk(o.Node.StateDir, nil); err != nil {
		return nil, err
	}
	m, err := o.start(ctx)
	if err != nil {
		return nil, ExplainFullDisk(o.Node.StateDir, err)
	}
	go m.followClock()
	return m, nil
}

func (o Options) start(ctx context.Context) (*Machine, error) {
	if o.From != "" {
		return o.launch(ctx, o.transferDeadline(), "restore", o.restorer(o.From), greeting(nil))
	}
	if o.Node.Templates {
		m, err := o.fromTemplate(ctx)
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
	return o.boot(ctx, greeting(nil))
}

func (o Options) fromTemplate(ctx context.Context) (*Machine, error) {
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

// save boots a VM that never learns anything about the container, has it rehearse, and snapshots it. The template's key covers the VMM,
// so that need not be kept.
func (o Options) save(ctx context.Context, snapshot string) error {
	o.Config.Programs = ""
	m, err := o.boot(ctx, (*Machine).rehearse)
	if err != nil {
		return err
	}
	defer m.Close()
	m.control.replace(nil)
	ctx, cancel := o.transferContext(ctx)
	defer cancel()
	return m.vm.Save(ctx, snapshot)
}

// greeter makes the first call to an agent.
type greeter func(*Machine, context.Context) error

// greeting also makes the file server's connection, which saves a round trip. That names its channel only later, when the
// guest has left any former host.
func greeting(filter *wire.Filter) greeter {
	return func(m *Machine, ctx context.Context) error {
		both, ctx := errgroup.WithContext(ctx)
		both.Go(func() error {
			conn, err := m.current().Dial(ctx)
			m.mu.Lock()
			defer m.mu.Unlock()
			m.spare = conn
			return err
		})
		both.Go(func() error { return m.initialize(ctx, m.options.Purpose, filter) })
		m.sampleClock(ctx)
		return both.Wait()
	}
}

func (o Options) boot(ctx context.Context, greet greeter) (*Machine, error) {
	m, err := o.launch(ctx, bootDeadline, "launch VMM", o.Driver.Boot, greet)
	if err != nil {
		return nil, bootError{fmt.Errorf("the guest did not boot: %w; `agentvm doctor` checks this node", err)}
	}
	return m, nil
}

func (o Options) restore(ctx context.Context, t bootcache.Template) (*Machine, error) {
	filter := loadFilter(t, o.Seccomp)
	m, err := o.launch(ctx, restoreDeadline, "restore", o.restorer(t.Dir), greeting(filter))
	if err == nil && o.Seccomp != nil && filter == nil {
		m.compileFilter(ctx, t)
	}
	return m, err
}

// starter starts a VMM.
type starter func(context.Context, driver.Config) (driver.VM, error)

func (o Options) restorer(snapshot string) starter {
	return func(ctx context.Context, c driver.Config) (driver.VM, error) {
		return o.Driver.Restore(ctx, c, snapshot)
	}
}

func (o Options) vmmDir() string { return filepath.Join(o.Config.Dir, "vmm") }

// launch makes a machine, and waits until its agent has answered greet.
func (o Options) launch(ctx context.Context, limit time.Duration, phase string, start starter, greet greeter) (*Machine, error) {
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
		err = greet(m, ctx)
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

// startVMM gives it a fresh directory.
func (m *Machine) startVMM(ctx context.Context, start starter) error {
	c := m.options.Config
	c.Dir, c.Disks = m.options.vmmDir(), m.Disks()
	if err := errors.Join(os.RemoveAll(c.Dir), os.MkdirAll(c.Dir, 0o700)); err != nil {
		return err
	}
	vm, err := start(ctx, c)
	if err != nil {
		return err
	}
	m.schedule(func() { m.vm, m.stopped = vm, false })
	if m.life.Err() != nil { // Close has seen the one before.
		vm.Process().Kill()
		return ErrLost
	}
	return nil
}
