//go:build e2e

package e2e

import (
	"context"
	"io"
	"strings"
	"sync"
	"syscall"
	"time"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/core/containers"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"
)

// task is a container that a test drives through containerd's API.
type task struct {
	containerd.Task
	r    *rig
	spec *specs.Spec
}

func bundle(id string) string { return "/run/containerd/io.containerd.runtime.v2.task/default/" + id }

func edit(change func(*specs.Spec)) oci.SpecOpts {
	return func(_ context.Context, _ oci.Client, _ *containers.Container, s *specs.Spec) error {
		change(s)
		return nil
	}
}

func script(text string) oci.SpecOpts { return oci.WithProcessArgs("sh", "-c", text) }

func bind(source, target string, options ...string) oci.SpecOpts {
	return oci.WithMounts([]specs.Mount{{Type: "bind", Source: source, Destination: target, Options: append(options, "rbind")}})
}

var withCgroupfs = oci.WithMounts([]specs.Mount{{Type: "cgroup", Source: "cgroup", Destination: "/sys/fs/cgroup", Options: []string{"ro"}}})

// container creates a container that runs sleep, unless an option sets another command.
func (r *rig) container(imageName string, options ...oci.SpecOpts) containerd.Container {
	r.Helper()
	image, err := client.GetImage(r.ctx, imageName)
	r.check(err)
	id := newID()
	options = append([]oci.SpecOpts{oci.WithImageConfig(image), oci.WithProcessArgs("sleep", "100000")}, options...)
	if r.root != "" {
		options = append([]oci.SpecOpts{annotate("rootfs", r.root)}, options...)
	}
	c, err := client.NewContainer(r.ctx, id, containerd.WithImage(image), containerd.WithNewSnapshot(id, image),
		containerd.WithRuntime(r.runtime, nil), containerd.WithNewSpec(options...))
	r.check(err)
	r.Cleanup(func() {
		ctx := context.Background()
		if t, err := c.Task(ctx, nil); err == nil {
			if _, err := t.Delete(ctx, containerd.WithProcessKill); err != nil {
				r.Errorf("delete task %s: %v", id, err)
			}
		}
		if err := c.Delete(ctx, containerd.WithSnapshotCleanup); err != nil {
			r.Errorf("delete container %s: %v", id, err)
		}
	})
	return c
}

func (r *rig) create(c containerd.Container, stdio cio.Creator) *task {
	r.Helper()
	t, err := c.NewTask(r.ctx, stdio)
	r.check(err)
	r.Cleanup(func() { t.IO().Cancel(); _ = t.IO().Close() })
	spec, err := c.Spec(r.ctx)
	r.check(err)
	return &task{t, r, spec}
}

// started creates and starts a task of a container.
func (r *rig) started(container containerd.Container, stdio cio.Creator) *task {
	r.Helper()
	c := r.create(container, stdio)
	r.check(c.Start(r.ctx))
	return c
}

func (r *rig) startWith(stdio cio.Creator, image string, options ...oci.SpecOpts) *task {
	r.Helper()
	return r.started(r.container(image, options...), stdio)
}

// start runs busybox without stdio.
func (r *rig) start(options ...oci.SpecOpts) *task {
	r.Helper()
	return r.startWith(cio.NullIO, busybox, options...)
}

func (r *rig) wait(p containerd.Process) int {
	r.Helper()
	exits, err := p.Wait(r.ctx)
	r.check(err)
	exit := <-exits
	r.check(exit.Error())
	return int(exit.ExitCode())
}

func (t *task) status() containerd.ProcessStatus {
	t.r.Helper()
	status, err := t.Status(t.r.ctx)
	t.r.check(err)
	return status.Status
}

func (t *task) kill(sig syscall.Signal) {
	t.r.Helper()
	t.r.check(t.Kill(t.r.ctx, sig))
}

// add creates an exec without starting it.
func (t *task) add(stdio cio.Creator, terminal bool, args ...string) containerd.Process {
	t.r.Helper()
	spec := *t.spec.Process
	spec.Args, spec.Terminal = args, terminal
	p, err := t.Exec(t.r.ctx, newID(), &spec, stdio)
	t.r.check(err)
	t.r.Cleanup(func() { p.IO().Cancel(); _ = p.IO().Close() })
	return p
}

func (t *task) try(args ...string) outcome {
	t.r.Helper()
	var stdout, stderr buffer
	p := t.add(into(&stdout, &stderr), false, args...)
	t.r.check(p.Start(t.r.ctx))
	status := t.r.wait(p)
	if t.r.runtime == runc {
		// Its shim reports an exit without waiting for the client to read, and Delete drops what is unread.
		read := make(chan struct{})
		go func() { p.IO().Wait(); close(read) }()
		select {
		case <-read:
		case <-time.After(limit(time.Second)): // A child may have kept the output open.
		}
	}
	_, err := p.Delete(t.r.ctx)
	t.r.check(err)
	return outcome{stdout.String(), stderr.String(), status}
}

// sh runs a script that must succeed, and returns its trimmed output.
func (t *task) sh(text string) string {
	t.r.Helper()
	return t.r.succeeded(text, t.try("sh", "-ec", text))
}

// refuses runs a script that must fail with a message.
func (t *task) refuses(text, message string) {
	t.r.Helper()
	if o := t.try("sh", "-ec", text); o.status == 0 || !strings.Contains(o.stderr, message) {
		t.r.Errorf("%s: got %+v, want a failure with %q", text, o, message)
	}
}

func into(stdout, stderr io.Writer) cio.Creator {
	return cio.NewCreator(cio.WithStreams(nil, stdout, stderr))
}

// buffer is safe to read while it is being written.
type buffer struct {
	mu   sync.Mutex
	text strings.Builder
}

func (b *buffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(p)
}

func (b *buffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.String()
}
