package shim

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"

	task "github.com/containerd/containerd/api/runtime/task/v2"
	tasktypes "github.com/containerd/containerd/api/types/task"
	"github.com/containerd/errdefs"
	"github.com/opencontainers/runtime-spec/specs-go"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/agentvm/agentvm/internal/host/hooks"
	"github.com/agentvm/agentvm/internal/sandbox"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/wire"
	"github.com/agentvm/agentvm/shim/events"
	"github.com/agentvm/agentvm/shim/stdio"
)

const (
	created = tasktypes.Status_CREATED
	running = tasktypes.Status_RUNNING
	paused  = tasktypes.Status_PAUSED
	stopped = tasktypes.Status_STOPPED
)

// container is a task. The host keeps its state and its rules, and believes the guest only about exits.
type container struct {
	*pod
	id, namespace, bundle string
	// founder is true for the container that the VM was made for. Each of the others has a name in its pod.
	founder bool
	name    string
	// adopts is true for the container that takes the place of the one in its VM's origin, whose guestID it has.
	adopts  bool
	guestID string
	// inGuest is true once the guest may have the container.
	inGuest bool
	wishes  settings.Wishes
	block   *blockRoot // nil for a shared root
	binds   []string   // as in a snapshot's manifest

	events     *events.Publisher
	hooks      hooks.Runner
	anchor     *sandbox.Anchor
	pid        uint32   // the anchor's, reported for every process
	shares     []string // the root first
	boundFiles map[string]fileStamp
	first      *process
	started    atomic.Bool
	execCount  atomic.Uint64
	sample     atomic.Pointer[wire.StatsResponse] // the last

	// transition is held through each change of the container's status together with its event, which keeps events
	// in order. Execs start under the read lock.
	transition sync.RWMutex
	limits     sandbox.Limits
	resources  *specs.LinuxResources // in the guest, or nil once they have been updated
	deleted    bool

	mu        sync.Mutex
	execs     map[string]*process
	oomKills  uint64
	stopState stopState
}

// process is the container's first process, or an exec. What changes is under the container's mu.
type process struct {
	// exec is the client's ID for it, or empty. The guest's is never used twice, since it forgets an exec in its own time.
	exec string
	ref  *wire.ProcessRef
	io   *stdio.IO
	spec *specs.Process // of an exec

	// starting is held while an exec starts, and by whatever must not fall in the middle of that.
	starting sync.Mutex
	// patient ends when the report of an exit may no longer wait for the client to read the output.
	patient context.Context
	giveUp  context.CancelFunc
	// dead is closed when the guest has told of the exit, and exited when clients have been told.
	dead, exited chan struct{}

	status     tasktypes.Status
	exitStatus uint32
	exitedAt   *timestamppb.Timestamp
}

// isPause is true for the container that only holds a pod's place.
func (c *container) isPause() bool { return c.founder && c.kubernetes }

func (c *container) newProcess(exec string, io *stdio.IO) *process {
	p := &process{exec: exec, ref: &wire.ProcessRef{Container: c.guestID}, io: io, status: created, dead: make(chan struct{}), exited: make(chan struct{})}
	if exec != "" {
		p.ref.Exec = strconv.FormatUint(c.execCount.Add(1), 10)
	}
	p.patient, p.giveUp = context.WithCancel(context.Background())
	return p
}

func (c *container) openStdio(ctx context.Context, config stdio.Config, id string) (*stdio.IO, error) {
	return stdio.Open(ctx, config, stdio.Owner{ID: id, Namespace: c.namespace, Patience: c.node.Deadline(loggerGrace)})
}

func (c *container) process(exec string) (*process, error) {
	if exec == "" {
		return c.first, nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if p := c.execs[exec]; p != nil {
		return p, nil
	}
	return nil, fmt.Errorf("process %s: %w", exec, errdefs.ErrNotFound)
}

func (c *container) state(p *process) *task.StateResponse {
	c.mu.Lock()
	defer c.mu.Unlock()
	status := p.status
	if status == running && c.first.status == paused {
		status = paused
	}
	id := c.id
	if p != c.first {
		id = p.exec
	}
	return &task.StateResponse{
		ID: id, ExecID: p.exec, Bundle: c.bundle, Pid: c.pid, Status: status,
		Stdin: p.io.Stdin, Stdout: p.io.Stdout, Stderr: p.io.Stderr, Terminal: p.io.Terminal,
		ExitStatus: p.exitStatus, ExitedAt: p.exitedAt,
	}
}

func (c *container) status(p *process) tasktypes.Status {
	c.mu.Lock()
	defer c.mu.Unlock()
	return p.status
}

// settledStatus waits for an exec that is starting.
func (c *container) settledStatus(p *process) tasktypes.Status {
	if p != c.first {
		p.starting.Lock()
		defer p.starting.Unlock()
	}
	return c.status(p)
}

// require refuses an action on a process unless it has one of the statuses.
func (c *container) require(p *process, action string, allowed ...tasktypes.Status) error {
	status := c.status(p)
	if slices.Contains(allowed, status) {
		return nil
	}
	what := "container"
	if p != c.first {
		what = "process"
	}
	return fmt.Errorf("cannot %s a %s %s: %w", action, strings.ToLower(status.String()), what, errdefs.ErrFailedPrecondition)
}

func (c *container) setStatus(p *process, status tasktypes.Status) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if p.status = status; p == c.first && c.founder {
		c.noteStatus(status)
	}
}
