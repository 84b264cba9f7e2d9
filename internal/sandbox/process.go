package sandbox

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"sync"

	"github.com/containerd/errdefs"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/agentvm/agentvm/internal/sandbox/inventory"
	"github.com/agentvm/agentvm/internal/sandbox/ocispec"
	"github.com/agentvm/agentvm/internal/sandbox/stdio"
	"github.com/agentvm/agentvm/internal/vm"
	"github.com/agentvm/agentvm/internal/wire"
)

// statusNotStarted is what a shell reports for a command that it could not run.
const statusNotStarted = 126

// Status is where a process is in its life, as its client sees it. A suspend does not change it.
type Status string

// The statuses.
const (
	Created Status = "created"
	Running Status = "running"
	Paused  Status = "paused"
	Stopped Status = "stopped"
)

// State describes a process. Exit is set once it is Stopped.
type State struct {
	Status Status
	Exit   Exit
	// Interrupted is true if the process ended with its VM, or if some of its output was not delivered.
	Interrupted bool
}

// OpenIO opens the client's end of a process's streams. The process closes the result.
type OpenIO func(context.Context) (*stdio.IO, error)

// Process is a container's init process, or an exec.
type Process struct {
	container *Container
	// execID is the client's ID for an exec. The guest gets a fresh ID in ref, because clients may reuse theirs before the guest
	// has cleaned up.
	execID string
	ref    *wire.ProcessRef
	io     *stdio.IO
	// outputWait ends soon after a SIGKILL, when the report of the exit may no longer wait for the client to read the output.
	outputWait context.Context
	dropOutput context.CancelFunc
	// dead is closed when the guest has reported the exit, and exited when the client has been told.
	dead, exited chan struct{}
	interrupted  bool // used only by follow

	// starting is held while an exec starts, and by whatever must not happen in the middle of that. It guards spec.
	starting sync.Mutex
	spec     *specs.Process // of an exec; nil if it never ran

	state State // guarded by the sandbox's mu
}

func (c *Container) newProcess(execID string, io *stdio.IO) *Process {
	p := &Process{
		container: c, execID: execID, ref: &wire.ProcessRef{Container: c.guestID}, io: io,
		dead: make(chan struct{}), exited: make(chan struct{}), state: State{Status: Created},
	}
	if execID != "" {
		p.ref.Exec = strconv.FormatUint(c.execCount.Add(1), 10)
	}
	p.outputWait, p.dropOutput = context.WithCancel(context.Background())
	return p
}

// Process finds an exec by its ID, or the init process by an empty ID.
func (c *Container) Process(execID string) (*Process, error) {
	if execID == "" {
		return c.init, nil
	}
	c.sandbox.mu.Lock()
	defer c.sandbox.mu.Unlock()
	if p := c.execs[execID]; p != nil {
		return p, nil
	}
	return nil, fmt.Errorf("process %s: %w", execID, errdefs.ErrNotFound)
}

func (c *Container) allExecs() []*Process {
	c.sandbox.mu.Lock()
	defer c.sandbox.mu.Unlock()
	return slices.Collect(maps.Values(c.execs))
}

// AddExec adds a process, which waits for Start.
func (c *Container) AddExec(ctx context.Context, execID string, spec *specs.Process, open OpenIO) (*Process, error) {
	c.transition.RLock()
	defer c.transition.RUnlock()
	if err := c.init.require("exec in", Created, Running); err != nil {
		return nil, err
	}
	io, err := open(ctx)
	if err != nil {
		return nil, err
	}
	p := c.newProcess(execID, io)
	p.spec = ocispec.Process(spec)
	p.spec.Terminal, p.spec.Env = io.Terminal, c.sandbox.network.Env(p.spec.Env)
	c.sandbox.mu.Lock()
	taken := execID == "" || c.execs[execID] != nil
	if !taken {
		c.execs[execID] = p
	}
	c.sandbox.mu.Unlock()
	if taken {
		io.Close()
		return nil, fmt.Errorf("process %s: %w", execID, errdefs.ErrAlreadyExists)
	}
	c.notify(Event{Kind: ExecAdded, Exec: execID})
	return p, nil
}

func (p *Process) isInit() bool { return p.execID == "" }

// IO returns what the process's OpenIO returned.
func (p *Process) IO() *stdio.IO { return p.io }

// CloseStdin lets the input end, once the client has closed its side too.
func (p *Process) CloseStdin() { p.io.CloseStdin() }

// State does not ask the guest.
func (p *Process) State() State {
	c := p.container
	c.sandbox.mu.Lock()
	defer c.sandbox.mu.Unlock()
	if p.state.Status == Running && c.init.state.Status == Paused {
		return State{Status: Paused}
	}
	return p.state
}

// status is the process's own, so a pause of the container does not change an exec's.
func (p *Process) status() Status {
	s := p.container.sandbox
	s.mu.Lock()
	defer s.mu.Unlock()
	return p.state.Status
}

func (p *Process) setStatus(status Status) { p.setState(State{Status: status}) }

func (p *Process) setState(state State) {
	s := p.container.sandbox
	s.mu.Lock()
	defer s.mu.Unlock()
	p.state = state
	if p == s.primary.init {
		s.updateRecord(func(r *inventory.Record) { r.Status = string(state.Status) })
	}
	s.syncStoppingLocked()
}

// require refuses an action unless the process has one of the statuses.
func (p *Process) require(action string, allowed ...Status) error {
	status := p.status()
	if slices.Contains(allowed, status) {
		return nil
	}
	what := "process"
	if p.isInit() {
		what = "container"
	}
	return fmt.Errorf("cannot %s a %s %s: %w", action, status, what, errdefs.ErrFailedPrecondition)
}

// Start runs the process. It is not cancelled with ctx, because a client that gives up cannot stop the guest from starting it.
func (p *Process) Start(ctx context.Context) error {
	c, ctx := p.container, context.WithoutCancel(ctx)
	if p.isInit() {
		return c.start(ctx)
	}
	c.transition.RLock()
	defer c.transition.RUnlock()
	p.starting.Lock()
	defer p.starting.Unlock()
	if err := p.require("start", Created); err != nil {
		return err
	}
	if err := c.init.require("exec in", Created, Running); err != nil {
		return err
	}
	spec, err := json.Marshal(p.spec)
	if err != nil {
		return err
	}
	c.sandbox.network.CatchUp()
	c.sandbox.sendHostChanges(ctx)
	c.sandbox.updateRoom(ctx)
	if _, err := c.agent().Exec(ctx, &wire.ExecRequest{Process: p.ref, Spec: spec, Stdio: p.connectIO()}); err != nil {
		p.endUnstarted()
		return c.sandbox.explain(err)
	}
	p.setStatus(Running)
	c.notify(Event{Kind: ProcessStarted, Exec: p.execID})
	go p.follow()
	return nil
}

func (p *Process) connectIO() *wire.Stdio { return p.io.Connect(p.container.sandbox.machine.NewStream) }

// endUnstarted ends an exec that never ran, so that no client waits for it. The caller holds p.starting.
func (p *Process) endUnstarted() {
	p.io.Close()
	p.spec = nil
	p.setExited(statusNotStarted)
	close(p.exited)
}

// Dead is closed when a started process has ended, even if its output is still being delivered.
func (p *Process) Dead() <-chan struct{} { return p.dead }

// Wait returns once the process has exited and its output has been delivered.
func (p *Process) Wait(ctx context.Context) (State, error) {
	select {
	case <-p.exited:
		return p.State(), nil
	case <-ctx.Done():
		return State{}, ctx.Err()
	}
}

// Resize sets the size of the process's terminal, also before the process has started.
func (p *Process) Resize(ctx context.Context, columns, rows uint32) error {
	p.starting.Lock()
	status := p.status()
	early := status == Created && !p.isInit()
	if early {
		p.spec.ConsoleSize = &specs.Box{Width: uint(columns), Height: uint(rows)}
	}
	p.starting.Unlock()
	if early || status == Stopped || !p.io.Terminal {
		return nil
	}
	_, err := p.container.agent().Resize(ctx, &wire.ResizeRequest{Process: p.ref, Columns: columns, Rows: rows})
	return p.container.sandbox.explain(err)
}

// Delete removes a process that is not running. For the init process, it removes the container.
func (p *Process) Delete(ctx context.Context) error {
	c := p.container
	if p.isInit() {
		return c.Delete(ctx)
	}
	p.starting.Lock()
	defer p.starting.Unlock()
	if err := p.require("delete", Created, Stopped); err != nil {
		return err
	}
	if p.status() == Created {
		p.endUnstarted()
	}
	c.sandbox.mu.Lock()
	if c.execs[p.execID] == p {
		delete(c.execs, p.execID)
	}
	c.sandbox.mu.Unlock()
	if p.spec != nil {
		go c.agent().Delete(vm.Background(c.sandbox.life), p.ref) //nolint:errcheck // A guest that has gone has forgotten it too.
	}
	p.io.Close()
	p.dropOutput()
	return nil
}
