package agentvm

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/agentvm/agentvm/internal/sandbox"
	"github.com/agentvm/agentvm/internal/sandbox/control"
	"github.com/agentvm/agentvm/internal/sandbox/inventory"
	"github.com/agentvm/agentvm/internal/sandbox/stdio"
	"github.com/agentvm/agentvm/internal/sys/stored"
	"github.com/agentvm/agentvm/pkg/agentvm/internal/store"
	"github.com/agentvm/agentvm/pkg/agentvm/support/guest"
	"github.com/agentvm/agentvm/pkg/agentvm/support/owner"
	"github.com/agentvm/agentvm/rootfs"
)

// callTimeout bounds, on hardware, each step that does not wait for the caller's command.
const callTimeout = time.Minute

// Sandbox is a running microVM. Its files last until Close.
type Sandbox struct {
	runtime    *Runtime
	id, bundle string
	// config includes the defaults from the image.
	config    Config
	image     store.Image
	lease     *store.Lease
	sources   sources
	container *sandbox.Container
	// deadline is the end of MaxLifetime, or zero. Forks inherit it.
	deadline time.Time
	forks    atomic.Int64

	closing atomic.Bool
	closed  func() error
}

// Start boots a sandbox, and first pulls its image if that is not stored. ctx applies only to the start: the sandbox then runs
// until it is closed.
func (r *Runtime) Start(ctx context.Context, config Config) (*Sandbox, error) {
	ctx, done, err := r.begin(ctx)
	if err != nil {
		return nil, err
	}
	defer done()
	if config, err = config.checked(); err != nil {
		return nil, err
	}
	image, lease, err := r.images.Use(ctx, config.Image)
	if err != nil {
		return nil, orCause(ctx, err)
	}
	config.Env, config.User, config.Dir = mergeEnv(image.Env, config.Env), cmp.Or(config.User, image.User), path.Join("/", cmp.Or(config.Dir, image.Dir))
	s := r.newSandbox(config, image, lease)
	if s.sources, err = openSources(config.Mounts); err == nil {
		err = s.boot(ctx)
	}
	return s.register(ctx, err)
}

func (r *Runtime) newSandbox(config Config, image store.Image, lease *store.Lease) *Sandbox {
	var random [32]byte
	_, _ = rand.Read(random[:]) // It never fails.
	s := &Sandbox{runtime: r, id: fmt.Sprintf("%x", random), config: config, image: image, lease: lease}
	s.bundle, s.closed = filepath.Join(r.dir, s.id), sync.OnceValue(s.close)
	return s
}

// register hands a new sandbox to the Runtime, or closes it if its start has failed.
func (s *Sandbox) register(ctx context.Context, startErr error) (*Sandbox, error) {
	if startErr != nil {
		startErr = orCause(ctx, startErr)
		return nil, errors.Join(startErr, s.Close())
	}
	s.runtime.mu.Lock()
	defer s.runtime.mu.Unlock()
	s.runtime.sandboxes[s] = true
	return s, nil
}

func (s *Sandbox) boot(ctx context.Context) error {
	if err := s.writeBundle(); err != nil {
		return err
	}
	if err := s.start(ctx, false); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, s.runtime.node.Deadline(callTimeout))
	defer cancel()
	if err := s.toolboxCommand(ctx, guest.Prepare, s.config.Dir).runToolbox(); err != nil {
		return fmt.Errorf("prepare the sandbox: %w", err)
	}
	return nil
}

// writeBundle creates the directories of the root's overlay, and the files that the sandbox mounts. The core adds the disk.
func (s *Sandbox) writeBundle() (err error) {
	for _, dir := range []string{"rootfs", "upper", "work"} {
		err = errors.Join(err, os.MkdirAll(filepath.Join(s.bundle, dir), 0o700))
	}
	return errors.Join(err, os.Chmod(filepath.Join(s.bundle, "upper"), 0o755), s.runtime.subnet.WriteFiles(s.bundle))
}

func (s *Sandbox) start(ctx context.Context, isFork bool) error {
	spec, err := s.ociSpec(ctx, isFork)
	if err != nil {
		return err
	}
	content, err := json.Marshal(spec)
	if err != nil {
		return err
	}
	if err := os.WriteFile(filepath.Join(s.bundle, "config.json"), content, 0o600); err != nil {
		return err
	}
	layers, err := linkLayers(filepath.Join(s.bundle, "layers"), s.runtime.images.LowerDirs(s.image))
	if err != nil {
		return err
	}
	root := rootfs.Mount{Type: "overlay", Source: "overlay", Options: []string{
		"index=off", "lowerdir=" + strings.Join(layers, ":"),
		"upperdir=" + filepath.Join(s.bundle, "upper"), "workdir=" + filepath.Join(s.bundle, "work"),
	}}
	s.container, err = sandbox.Create(ctx, sandbox.Config{
		Node: s.runtime.node, ID: s.id, Namespace: namespace, Bundle: s.bundle, Spec: spec, Mounts: []rootfs.Mount{root},
		Deadline: s.deadline, Unread: true,
		OpenIO: func(context.Context) (*stdio.IO, error) { return &stdio.IO{}, nil },
	})
	if err != nil {
		return err
	}
	if lifetime := cmp.Or(s.config.MaxLifetime, time.Duration(s.runtime.node.MaxLifetime)); lifetime > 0 && !isFork {
		s.deadline = time.Now().Add(lifetime)
	}
	return s.container.Init().Start(ctx)
}

// linkLayers gives each layer a numbered link in dir. A mount's options must fit in one page, and the mount leaves out the
// directory that all layers have in common.
func linkLayers(dir string, layers []string) (links []string, err error) {
	err = os.Mkdir(dir, 0o700)
	for i, layer := range layers {
		links = append(links, filepath.Join(dir, fmt.Sprint(i)))
		err = cmp.Or(err, os.Symlink(layer, links[i]))
	}
	return links, err
}

// ID identifies the sandbox to the agentvm command.
func (s *Sandbox) ID() string { return s.id }

// check fails if the sandbox has ended.
func (s *Sandbox) check() error {
	switch {
	case s.closing.Load():
		return ErrClosed
	case s.container.Init().State().Status == sandbox.Stopped:
		return ErrStopped
	}
	return nil
}

// checkAfterKill is check for a command that was killed or interrupted. When a sandbox ends, its commands are reported before its
// init process. No process can start by then, so the sandbox is alive if a new process runs.
func (s *Sandbox) checkAfterKill(ctx context.Context, interrupted bool) error {
	ctx, cancel := context.WithTimeout(ctx, s.runtime.node.Deadline(killTimeout))
	defer cancel()
	if s.toolboxCommand(ctx, guest.Probe, "/").Run() == nil {
		return nil
	}
	_, _ = s.container.Init().Wait(ctx) // It times out if the probe has failed for another reason, such as a lack of memory.
	if interrupted {
		return cmp.Or(s.check(), ErrStopped)
	}
	return s.check()
}

// explain replaces the error of a call by the end of the sandbox, which is then its likely cause.
func (s *Sandbox) explain(err error) error {
	if err == nil {
		return nil
	}
	if ended := s.check(); ended != nil {
		return ended
	}
	return err
}

// control runs an operation of the core, which cannot be interrupted. If ctx ends first, the operation completes in the background.
func (s *Sandbox) control(ctx context.Context, operation func(*sandbox.Sandbox) error) error {
	if err := cmp.Or(s.check(), context.Cause(ctx)); err != nil {
		return err
	}
	result := make(chan error, 1)
	go func() { result <- operation(s.container.Sandbox()) }()
	select {
	case err := <-result:
		return s.explain(err)
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// Suspend writes the sandbox's memory to the disk and ends its VMM, so that it uses no CPU and almost no memory. Resume, a command
// or a copy wakes it, with its processes as they were. If ctx ends first, the sandbox may still be suspended.
func (s *Sandbox) Suspend(ctx context.Context) error {
	return s.control(ctx, func(core *sandbox.Sandbox) error { return core.Suspend(time.Time{}) })
}

// Resume wakes a suspended sandbox. It does nothing to a sandbox that is awake.
func (s *Sandbox) Resume(ctx context.Context) error {
	return s.control(ctx, (*sandbox.Sandbox).Wake)
}

// SetPolicy replaces the sandbox's policy, as `agentvm policy set` does, and cuts the connections that are now denied.
// Config.Allow still applies.
func (s *Sandbox) SetPolicy(ctx context.Context, name string) error {
	return s.control(ctx, func(core *sandbox.Sandbox) error {
		_, err := core.SetPolicy(name)
		return err
	})
}

// Fork returns a new sandbox with a copy of this sandbox's files, memory and running processes. The two are then independent.
//
// The fork has the same mounts and the policy that is in force now, and its own network address. It ends at its parent's
// MaxLifetime. The output of the commands that it inherits is discarded. Fork fails while a process uses a file in a mount.
func (s *Sandbox) Fork(ctx context.Context) (*Sandbox, error) {
	ctx, done, err := s.runtime.begin(ctx)
	if err != nil {
		return nil, err
	}
	defer done()
	config, err := s.forkConfig()
	if err != nil {
		return nil, s.explain(err)
	}
	lease, err := s.runtime.images.Lease(s.image)
	if err != nil {
		return nil, s.explain(err)
	}
	child := s.runtime.newSandbox(config, s.image, lease)
	child.deadline = s.deadline
	return child.register(ctx, child.cloneFrom(ctx, s))
}

func (s *Sandbox) forkConfig() (Config, error) {
	config := s.config
	if err := s.check(); err != nil {
		return config, err
	}
	if !s.deadline.IsZero() && time.Now().After(s.deadline) {
		return config, ErrStopped
	}
	// The record has the policy that SetPolicy or an operator has chosen.
	records, err := inventory.Find(s.runtime.node, namespace, s.id)
	if config.Policy = records[s.id].Policy; config.Policy == "" {
		return config, errors.Join(errors.New("the sandbox's policy cannot be read"), err)
	}
	if config.Name != "" {
		config.Name = fmt.Sprint(config.Name, "-", s.forks.Add(1))
	}
	return config, nil
}

// cloneFrom writes the bundle before it saves the template, so that the clean-up after a crash finds the template.
func (s *Sandbox) cloneFrom(ctx context.Context, parent *Sandbox) (err error) {
	if s.sources, err = parent.sources.clone(); err != nil {
		return parent.explain(err)
	}
	if err := cmp.Or(context.Cause(ctx), s.writeBundle()); err != nil {
		return err
	}
	if err := parent.container.Sandbox().SaveTemplate(control.Template{Ref: stored.Ref{Name: s.id}}); err != nil {
		return parent.explain(err)
	}
	if err := s.start(ctx, true); err != nil {
		return err
	}
	return owner.RemoveForkTemplate(s.bundle)
}

// Close kills the sandbox and deletes its files. What it has written to its mounts stays. Close can be repeated.
func (s *Sandbox) Close() error { return s.closed() }

func (s *Sandbox) close() (err error) {
	s.closing.Store(true)
	if s.container != nil {
		// The core kills the VM if the guest ignores the signal, so these calls need no deadline.
		ctx, init := context.Background(), s.container.Init()
		if init.State().Status != sandbox.Created && init.Signal(ctx, syscall.SIGKILL, true) == nil {
			_, _ = init.Wait(ctx) // Delete reports a process that has not ended.
		}
		err = s.container.Delete(ctx)
	}
	err = errors.Join(err, owner.RemoveBundle(s.bundle))
	s.sources.close()
	s.lease.Release()
	_ = s.runtime.images.Collect() // The image may have been removed. The next Collect tries again.

	s.runtime.mu.Lock()
	defer s.runtime.mu.Unlock()
	delete(s.runtime.sandboxes, s)
	return err
}
