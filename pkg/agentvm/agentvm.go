// Package agentvm runs sandboxes from a Go program. Each sandbox is a microVM with its own kernel, started from an OCI image,
// whose network access is limited by a policy that the host enforces.
//
// The program must run as root, on a machine where the same release of agentvm is installed. It needs neither containerd nor any
// other daemon. Its sandboxes appear in `agentvm ls`, `agentvm audit` and `agentvm usage`, and end when the program does, even if
// it is killed.
//
// [Open] returns a [Runtime], and [Runtime.Start] returns a [Sandbox]. The methods of both are safe for concurrent use.
package agentvm

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"

	"github.com/agentvm/agentvm/cni-plugin/subnet"
	"github.com/agentvm/agentvm/internal/api/toolbox"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/version"
	"github.com/agentvm/agentvm/pkg/agentvm/internal/store"
	"github.com/agentvm/agentvm/pkg/agentvm/internal/tartree"
	"github.com/agentvm/agentvm/pkg/agentvm/support/owner"
)

// The errors that callers can test for with [errors.Is].
var (
	// ErrNotRoot means that the program does not run as root.
	ErrNotRoot = errors.New("agentvm needs root: run the program with sudo")
	// ErrNotInstalled means that the release of agentvm that the program was built with is not installed.
	ErrNotInstalled = errors.New("agentvm is not installed")
	// ErrNoImage means that an image is neither stored nor in its registry.
	ErrNoImage = store.ErrNotFound
	// ErrClosed means that the Sandbox or the Runtime has been closed.
	ErrClosed = errors.New("the sandbox or its runtime is closed")
	// ErrStopped means that a sandbox has ended without Close, for example at its MaxLifetime. It must still be closed.
	ErrStopped = errors.New("the sandbox has stopped")
	// ErrTooLarge means that a sandbox sent more than Options.MaxOutput or Options.MaxCopy allows, or that an image is
	// larger than Options.MaxImage allows.
	ErrTooLarge = tartree.ErrTooLarge
)

// Options configure a Runtime. The zero value suits most programs.
type Options struct {
	// Settings is the path of the node's settings file. The default is /etc/agentvm/config.toml, which need not exist.
	Settings string
	// Subnet is the IPv4 network that sandboxes get their addresses from. The default is 10.87.0.0/16.
	Subnet string
	// Resolvers are the addresses of the sandboxes' DNS servers. The default is the host's servers.
	Resolvers []string
	// MaxOutput is the most bytes that Cmd.Output and Cmd.CombinedOutput keep. The default is 64 MiB.
	MaxOutput int64
	// MaxCopy is the most bytes that one Sandbox.CopyOut writes. Each file, directory and link counts 4 KiB more than its
	// content. The default is 1 GiB.
	MaxCopy int64
	// MaxImage is the most bytes that one pull or load downloads, and also the most that it unpacks. Each file, directory and
	// link counts 4 KiB more than its content. The default is 64 GiB.
	MaxImage int64
}

// Runtime starts sandboxes and keeps their images. A program needs only one.
type Runtime struct {
	options Options
	node    settings.Node
	subnet  subnet.Subnet
	images  store.Store

	// dir holds the sandboxes' bundles, and is locked until unlock is called.
	dir     string
	unlock  func()
	watcher *exec.Cmd

	// life ends when Close is called.
	life   context.Context
	end    context.CancelCauseFunc
	calls  sync.WaitGroup
	closed func() error

	mu        sync.Mutex
	sandboxes map[*Sandbox]bool // guarded by mu
}

// Open checks the installation, and starts the small process that ends this program's sandboxes if the program dies.
func Open(options Options) (_ *Runtime, err error) {
	if os.Geteuid() != 0 {
		return nil, ErrNotRoot
	}
	if options.MaxOutput < 0 || options.MaxCopy < 0 || options.MaxImage < 0 {
		return nil, errors.New("MaxOutput, MaxCopy and MaxImage cannot be negative")
	}
	options.MaxOutput, options.MaxCopy = cmp.Or(options.MaxOutput, 64<<20), cmp.Or(options.MaxCopy, 1<<30)
	r := &Runtime{options: options, sandboxes: map[*Sandbox]bool{}}
	if r.subnet, err = subnet.Parse(options.Subnet, options.Resolvers); err != nil {
		return nil, err
	}
	if r.node, err = settings.Load(options.Settings); err != nil {
		return nil, err
	}
	for _, path := range []string{agentvmCommand(), settings.LibFile(toolbox.Program), r.node.Kernel, r.node.Initramfs} {
		if _, err := os.Stat(path); err != nil {
			return nil, fmt.Errorf("%w: run `agentvm install`, and put agentvm on PATH (%w)", ErrNotInstalled, err)
		}
	}
	r.images = store.Store{Dir: owner.ImagesDir(r.node.StateDir), Limit: options.MaxImage}
	if r.dir, r.unlock, err = owner.Claim(r.node.StateDir); err != nil {
		return nil, err
	}
	if err := r.startWatcher(); err != nil {
		defer r.unlock()
		return nil, errors.Join(err, owner.Remove(r.dir))
	}
	_ = r.images.Collect() // A program that has died may have been the last user of a layer. The next Collect tries again.
	r.life, r.end = context.WithCancelCause(context.Background())
	r.closed = sync.OnceValue(r.close)
	return r, nil
}

func agentvmCommand() string { return filepath.Clean(settings.LibFile("../../bin/agentvm")) }

// startWatcher gives the watcher a session of its own, so that a signal to the program's process group spares it. While the
// watcher runs, an upgrade also keeps the files of this release.
func (r *Runtime) startWatcher() error {
	r.watcher = exec.Command(agentvmCommand(), owner.WatchCommand, r.dir, version.Version)
	r.watcher.Dir, r.watcher.SysProcAttr = "/", &syscall.SysProcAttr{Setsid: true}
	var stderr strings.Builder
	r.watcher.Stderr = &stderr
	stdout, err := r.watcher.StdoutPipe()
	if err != nil {
		return err
	}
	if err := r.watcher.Start(); err != nil {
		return err
	}
	if line, _ := bufio.NewReader(io.LimitReader(stdout, 1024)).ReadString('\n'); line == owner.Ready {
		return nil
	}
	_, _ = r.watcher.Process.Kill(), r.watcher.Wait() // Its message gives the reason.
	return fmt.Errorf("%w in the right version: %s", ErrNotInstalled, strings.TrimSpace(stderr.String()))
}

// begin registers a call that Close cancels and waits for. The caller must call done.
func (r *Runtime) begin(ctx context.Context) (_ context.Context, done func(), err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.life.Err() != nil {
		return nil, nil, ErrClosed
	}
	r.calls.Add(1)
	ctx, cancel := context.WithCancelCause(ctx)
	stop := context.AfterFunc(r.life, func() { cancel(ErrClosed) })
	return ctx, func() {
		stop()
		cancel(nil)
		r.calls.Done()
	}, nil
}

// orCause replaces the error of a cancelled call by the reason for the cancellation.
func orCause(ctx context.Context, err error) error {
	if err != nil && ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}

// Close cancels the calls in progress, and closes every sandbox of the Runtime. Images stay on the disk. It can be repeated.
func (r *Runtime) Close() error { return r.closed() }

func (r *Runtime) close() error {
	r.mu.Lock()
	r.end(ErrClosed)
	r.mu.Unlock()
	closeErr := r.closeSandboxes() // A fork that is in progress ends with its parent.
	r.calls.Wait()
	err := errors.Join(closeErr, r.closeSandboxes(), owner.Remove(r.dir))
	r.unlock()
	_ = r.watcher.Wait() // It can only fail as Remove has.
	return err
}

func (r *Runtime) closeSandboxes() error {
	r.mu.Lock()
	open := slices.Collect(maps.Keys(r.sandboxes))
	r.mu.Unlock()
	failures := make([]error, len(open))
	var closing sync.WaitGroup
	for i, s := range open {
		closing.Go(func() { failures[i] = s.Close() })
	}
	closing.Wait()
	return errors.Join(failures...)
}
