// Package hooks runs a container's OCI hooks on the host.
package hooks

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/sys/tail"
)

// Runner runs the hooks of one container.
type Runner struct {
	// Grace is how long a create hook may keep running after its context has ended. A hook that is killed halfway may leave state
	// that the poststop hooks cannot undo.
	Grace time.Duration

	hooks specs.Hooks
	state specs.State
	spec  *specs.Spec
	// bundle identifies the bundle directory. It is zero if the directory was already gone in New.
	bundle dirID
}

// New returns the runner for a bundle.
func New(id, bundle string, spec *specs.Spec) Runner {
	r := Runner{state: specs.State{Version: specs.Version, ID: id, Bundle: bundle, Annotations: spec.Annotations}}
	if spec.Hooks != nil {
		r.hooks = *spec.Hooks
	}
	r.spec = &specs.Spec{Version: spec.Version, Root: spec.Root, Hostname: spec.Hostname, Annotations: spec.Annotations, Hooks: spec.Hooks}
	r.bundle, _ = identify(bundle)
	return r
}

// Spec is the part of the container's spec that New needs. It leaves out the environment, which may contain secrets.
func (r Runner) Spec() *specs.Spec { return r.spec }

// BundleIsGone reports whether containerd has removed the bundle. A newer task's bundle may have the same path.
func (r Runner) BundleIsGone() bool {
	now, err := identify(r.state.Bundle)
	return err == unix.ENOENT || err == nil && now != r.bundle
}

// dirID includes the birth time, because a filesystem may reuse an inode number for a new directory.
type dirID struct {
	inode uint64
	born  unix.StatxTimestamp
}

func identify(dir string) (dirID, error) {
	var stat unix.Statx_t
	err := unix.Statx(unix.AT_FDCWD, dir, 0, unix.STATX_INO|unix.STATX_BTIME, &stat)
	return dirID{stat.Ino, stat.Btime}, err
}

// Create runs the hooks of the create operation. inNetns runs a function in the container's network namespace.
func (r Runner) Create(ctx context.Context, pid int, inNetns func(func() error) error) error {
	if err := context.Cause(ctx); err != nil {
		return err
	}
	caller := ctx
	ctx, cancel := context.WithCancelCause(context.WithoutCancel(caller))
	defer cancel(nil)
	defer context.AfterFunc(caller, func() { time.AfterFunc(r.Grace, func() { cancel(context.Cause(caller)) }) })()

	r.state.Status, r.state.Pid = specs.StateCreating, pid
	//nolint:staticcheck // Docker 27 and older set up the network in a prestart hook.
	if err := r.run(ctx, "prestart", r.hooks.Prestart, (*exec.Cmd).Start); err != nil {
		return err
	}
	if err := r.run(ctx, "createRuntime", r.hooks.CreateRuntime, (*exec.Cmd).Start); err != nil {
		return err
	}
	// createContainer hooks run on the host here, but expect a private mount namespace.
	return r.run(ctx, "createContainer", r.hooks.CreateContainer, func(cmd *exec.Cmd) error {
		cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS | syscall.CLONE_NEWUTS}
		return inNetns(cmd.Start)
	})
}

// Poststart runs the hooks that follow the start of the workload.
func (r Runner) Poststart(ctx context.Context, pid int) error {
	r.state.Status, r.state.Pid = specs.StateRunning, pid
	return r.run(ctx, "poststart", r.hooks.Poststart, (*exec.Cmd).Start)
}

// Poststop runs the hooks that follow the container's removal. Hooks read config.json, so they get a temporary bundle if the real
// bundle is gone.
func (r Runner) Poststop(ctx context.Context) error {
	r.state.Status = specs.StateStopped
	if !r.BundleIsGone() {
		// containerd may remove the bundle of an abandoned container under a running hook.
		if err := r.run(ctx, "poststop", r.hooks.Poststop, (*exec.Cmd).Start); err == nil || !r.BundleIsGone() {
			return err
		}
	}
	if len(r.hooks.Poststop) == 0 {
		return nil
	}
	config, err := json.Marshal(r.spec)
	if err != nil {
		return err
	}
	if r.state.Bundle, err = os.MkdirTemp("", "agentvm-bundle-"); err != nil {
		return err
	}
	if err = os.WriteFile(filepath.Join(r.state.Bundle, "config.json"), config, 0o600); err == nil {
		err = r.run(ctx, "poststop", r.hooks.Poststop, (*exec.Cmd).Start)
	}
	return errors.Join(err, os.RemoveAll(r.state.Bundle))
}

func (r Runner) run(ctx context.Context, kind string, hooks []specs.Hook, start func(*exec.Cmd) error) error {
	for i, hook := range hooks {
		if err := r.runOne(ctx, hook, start); err != nil {
			return fmt.Errorf("%s hook #%d (%s): %w", kind, i, hook.Path, err)
		}
	}
	return nil
}

func (r Runner) runOne(ctx context.Context, hook specs.Hook, start func(*exec.Cmd) error) error {
	if hook.Timeout != nil {
		limit := time.Duration(*hook.Timeout) * time.Second
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeoutCause(ctx, limit, fmt.Errorf("it ran past its timeout of %s", limit))
		defer cancel()
	}
	state, err := json.Marshal(r.state)
	if err != nil {
		return err
	}
	// Output goes to a file, because a hook's background child would hold a pipe open. nerdctl's hook leaves such a child.
	fd, err := unix.MemfdCreate("hook-output", unix.MFD_CLOEXEC)
	if err != nil {
		return err
	}
	output := os.NewFile(uintptr(fd), "hook-output")
	defer output.Close() //nolint:errcheck // It is in memory.

	cmd := exec.CommandContext(ctx, hook.Path)
	if len(hook.Args) > 0 {
		cmd.Args = hook.Args
	}
	cmd.Env, cmd.Dir, cmd.Stdin, cmd.Stdout, cmd.Stderr = hook.Env, r.state.Bundle, bytes.NewReader(state), output, output
	if err := start(cmd); err != nil {
		return err
	}
	if err = cmd.Wait(); err == nil {
		return nil
	}
	if ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	printed := tail.New()
	_, _ = io.Copy(printed, io.NewSectionReader(output, 0, 1<<30)) // If this fails, the exit status is enough.
	if printed.String() == "" {
		return err
	}
	return fmt.Errorf("%w: %s", err, printed)
}
