package sandbox_test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/containerd/log"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/agentvm/agentvm/internal/sandbox"
	"github.com/agentvm/agentvm/internal/sandbox/inventory"
	"github.com/agentvm/agentvm/internal/sandbox/stdio"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/test/fakevm"
)

// hangTimeout only tells a hang from a slow machine.
const hangTimeout = 60 * time.Second

func TestMain(m *testing.M) {
	log.L.Logger.SetOutput(io.Discard)
	_ = flag.Set("test.parallel", "16") // The slow tests wait for timers, and use no CPU.
	os.Exit(m.Run())
}

type annotations = map[string]string

var (
	block       = annotations{settings.RootfsAnnotation: settings.BlockRoot}
	native      = annotations{settings.RootfsAnnotation: settings.NativeRoot}
	errInjected = errors.New("the injected fault")
)

// rig is one sandbox on a fake VM.
type rig struct {
	*testing.T
	ctx  context.Context
	node settings.Node
	vm   *fakevm.Platform
}

func newRig(t *testing.T) *rig {
	node := settings.Default()
	node.StateDir, node.RunDir = t.TempDir(), t.TempDir()
	ctx, cancel := context.WithTimeout(context.Background(), hangTimeout)
	t.Cleanup(cancel)
	return &rig{t, ctx, node, &fakevm.Platform{}}
}

// another returns a rig for a second sandbox on the same node.
func (r *rig) another() *rig { return &rig{r.T, r.ctx, r.node, &fakevm.Platform{}} }

func (r *rig) check(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

func (r *rig) equal(what string, got, want any) {
	r.Helper()
	if fmt.Sprint(got) != fmt.Sprint(want) {
		r.Fatalf("%s: got %v, want %v", what, got, want)
	}
}

func (r *rig) refused(err error, reason string) {
	r.Helper()
	if err == nil || !strings.Contains(err.Error(), reason) {
		r.Fatalf("got %v, want an error with %q", err, reason)
	}
}

func (r *rig) eventually(what string, happened func() bool) {
	r.Helper()
	for ; !happened(); time.Sleep(time.Millisecond) {
		if r.ctx.Err() != nil {
			r.Fatalf("it never happened that %s", what)
		}
	}
}

func (r *rig) awaitVMM(state string) {
	r.Helper()
	r.eventually("the VMM was "+state, func() bool { return r.vm.VMMState() == state })
}

// failAt makes a step fail until the next call.
func (r *rig) failAt(step string) {
	r.vm.OnStep(func(s string) error {
		if s == step {
			return errInjected
		}
		return nil
	})
}

// blockAt holds each call of a step until proceed is called. reached receives as the first one arrives.
func (r *rig) blockAt(step string) (reached <-chan struct{}, proceed func()) {
	arrived, released := make(chan struct{}), make(chan struct{})
	announce := sync.OnceFunc(func() { close(arrived) })
	r.vm.OnStep(func(s string) error {
		if s == step {
			announce()
			<-released
		}
		return nil
	})
	proceed = sync.OnceFunc(func() { close(released) })
	r.Cleanup(proceed)
	return arrived, proceed
}

// checkNothingLeft follows the delete of the primary container, or its failed create.
func (r *rig) checkNothingLeft(bundle string) {
	r.Helper()
	r.equal("what is still held", r.vm.Held(), "[]")
	r.equal("the misuses of the VM", r.vm.Faults(), "[]")
	for _, pattern := range []string{r.node.StateDir + "/jails/*", r.node.RunDir + "/sandboxes/*", bundle + "/agentvm.json"} {
		left, _ := filepath.Glob(pattern)
		r.equal("the files that are left", left, "[]")
	}
}

// output is a client's end of a process's stdout and stderr.
type output struct {
	reader *os.File
	text   func() string
}

func (o *output) open(context.Context) (*stdio.IO, error) {
	reader, stdout, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	stderr, err := os.OpenFile(fmt.Sprint("/proc/self/fd/", stdout.Fd()), os.O_WRONLY, 0)
	o.reader, o.text = reader, sync.OnceValue(func() string {
		text, _ := io.ReadAll(reader)
		return string(text)
	})
	return stdio.FromFiles(nil, stdout, stderr, false), err
}

type container struct {
	*sandbox.Container
	r      *rig
	config sandbox.Config
	output output

	mu     sync.Mutex
	events []sandbox.Event
}

// plan returns a container that has not been created.
func (r *rig) plan(id string, a annotations, args ...string) *container {
	spec := fakevm.Spec(a, args...)
	c := &container{r: r}
	c.config = sandbox.Config{
		Node: r.node, Namespace: "test", Platform: r.vm, ID: id, Bundle: fakevm.Bundle(r, spec), Spec: spec, OpenIO: c.output.open,
		Notify: func(e sandbox.Event) {
			c.mu.Lock()
			defer c.mu.Unlock()
			c.events = append(c.events, e)
		},
	}
	return c
}

func (c *container) tryCreate(ctx context.Context) (err error) {
	if c.Container, err = sandbox.Create(ctx, c.config); err == nil {
		c.r.Cleanup(c.remove)
	}
	return err
}

func (c *container) create() *container {
	c.r.Helper()
	c.r.check(c.tryCreate(c.r.ctx))
	return c
}

func (c *container) start() *container {
	c.r.Helper()
	c.r.check(c.Init().Start(c.r.ctx))
	return c
}

func (r *rig) run(a annotations, args ...string) *container {
	r.Helper()
	return r.plan("box", a, args...).create().start()
}

func (r *rig) runPod(a annotations) *container {
	r.Helper()
	all := annotations{"io.kubernetes.cri.sandbox-id": "pod"}
	maps.Copy(all, a)
	return r.plan("pod", all, fakevm.Sleep).create().start()
}

func (c *container) tryJoin(id string, a annotations, args ...string) (member *container, err error) {
	all := annotations{"io.kubernetes.cri.sandbox-id": "pod", "io.kubernetes.cri.container-type": "container", "io.kubernetes.cri.container-name": id}
	maps.Copy(all, a)
	member = c.r.plan(id, all, args...)
	if member.Container, err = c.Sandbox().Join(c.r.ctx, member.config); err == nil {
		c.r.Cleanup(member.remove)
	}
	return member, err
}

func (c *container) join(id string, args ...string) *container {
	c.r.Helper()
	member, err := c.tryJoin(id, nil, args...)
	c.r.check(err)
	return member.start()
}

// remove ends and deletes the container, in whatever state it is.
func (c *container) remove() {
	c.r.Helper()
	_ = c.signal(syscall.SIGKILL)
	c.r.wait(c.Init())
	c.r.check(c.Delete(c.r.ctx))
}

func (c *container) signal(sig syscall.Signal) error { return c.Init().Signal(c.r.ctx, sig, false) }

func (c *container) tryExec(id string, args ...string) (*sandbox.Process, *output, error) {
	out := &output{}
	p, err := c.AddExec(c.r.ctx, id, &specs.Process{Args: args}, out.open)
	if err == nil {
		err = p.Start(c.r.ctx)
	}
	return p, out, err
}

func (c *container) exec(id string, args ...string) *sandbox.Process {
	c.r.Helper()
	p, _, err := c.tryExec(id, args...)
	c.r.check(err)
	return p
}

func (r *rig) wait(p *sandbox.Process) uint32 {
	r.Helper()
	state, err := p.Wait(r.ctx)
	r.check(err)
	return state.Exit.Status
}

// history spells the container's events, each with its exec's ID if it has one.
func (c *container) history() string {
	c.mu.Lock()
	defer c.mu.Unlock()
	var words []string
	for _, e := range c.events {
		words = append(words, strings.TrimSuffix(string(e.Kind)+":"+e.Exec, ":"))
	}
	return strings.Join(words, " ")
}

// record is what `agentvm ls` would show.
func (c *container) record() inventory.Record {
	c.r.Helper()
	found, err := inventory.Find(c.r.node, "test", c.ID())
	c.r.check(err)
	return found[c.ID()]
}

func (c *container) suspend() {
	c.r.Helper()
	c.r.check(c.Sandbox().Suspend(time.Time{}))
}
