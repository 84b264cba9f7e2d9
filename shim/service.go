// Package shim adapts containerd's task API to package sandbox. One shim serves one VM: a single container, or those of a pod.
package shim

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"sync"
	"syscall"
	"time"

	task "github.com/containerd/containerd/api/runtime/task/v2"
	runcoptions "github.com/containerd/containerd/api/types/runc/options"
	tasktypes "github.com/containerd/containerd/api/types/task"
	"github.com/containerd/errdefs"
	"github.com/opencontainers/runtime-spec/specs-go"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/agentvm/agentvm/internal/sandbox"
	"github.com/agentvm/agentvm/internal/sandbox/stdio"
	"github.com/agentvm/agentvm/internal/sys/version"
	"github.com/agentvm/agentvm/shim/events"
)

type empty = emptypb.Empty

// Service implements the task API. Its errors are errdefs', which the server must convert.
type Service struct {
	namespace string
	events    *events.Publisher
	shutDown  func()
	platform  sandbox.Platform // nil but in tests

	// creating is held through Create, so that Shutdown cannot end the process in the middle of it. It is taken before mu.
	creating sync.Mutex
	closed   bool // guarded by creating

	mu         sync.Mutex // guards the rest
	containers map[string]*sandbox.Container
	pending    map[string]*pendingCreate
}

// New returns a service that calls shutDown when containerd has no more use for it.
func New(namespace string, publisher *events.Publisher, shutDown func()) *Service {
	return &Service{
		namespace: namespace, events: publisher, shutDown: shutDown,
		containers: map[string]*sandbox.Container{}, pending: map[string]*pendingCreate{},
	}
}

// container returns nil if there is none.
func (s *Service) container(id string) *sandbox.Container {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.containers[id]
}

// find returns a container and one of its processes: the init process, if execID is empty.
func (s *Service) find(id, execID string) (*sandbox.Container, *sandbox.Process, error) {
	c := s.container(id)
	if c == nil {
		return nil, nil, fmt.Errorf("container %s: %w", id, errdefs.ErrNotFound)
	}
	p, err := c.Process(execID)
	return c, p, err
}

// onContainer runs a call that has no result.
func (s *Service) onContainer(id string, do func(*sandbox.Container) error) (*empty, error) {
	c, _, err := s.find(id, "")
	if err != nil {
		return nil, err
	}
	return &empty{}, do(c)
}

func (s *Service) onProcess(id, execID string, do func(*sandbox.Process) error) (*empty, error) {
	_, p, err := s.find(id, execID)
	if err != nil {
		return nil, err
	}
	return &empty{}, do(p)
}

// timestamp is nil for the zero time of a process that has not exited.
func timestamp(t time.Time) *timestamppb.Timestamp {
	if t.IsZero() {
		return nil
	}
	return timestamppb.New(t)
}

// Start runs the container's workload, or a process that Exec added.
func (s *Service) Start(ctx context.Context, r *task.StartRequest) (*task.StartResponse, error) {
	c, p, err := s.find(r.ID, r.ExecID)
	if err != nil {
		return nil, err
	}
	return &task.StartResponse{Pid: uint32(c.PID())}, p.Start(ctx)
}

// Exec adds a process, which waits for Start.
func (s *Service) Exec(ctx context.Context, r *task.ExecProcessRequest) (*empty, error) {
	return s.onContainer(r.ID, func(c *sandbox.Container) error {
		var spec specs.Process
		if err := json.Unmarshal(r.Spec.GetValue(), &spec); err != nil || r.ExecID == "" {
			return fmt.Errorf("an exec needs an ID and an OCI process: %w", errdefs.ErrInvalidArgument)
		}
		names := stdio.Names{Stdin: r.Stdin, Stdout: r.Stdout, Stderr: r.Stderr}
		_, err := c.AddExec(ctx, r.ExecID, &spec, s.openIO(c.Sandbox().Node(), r.ExecID, names, r.Terminal))
		return err
	})
}

// Delete removes a process that is not running. For the init process, it removes the container, and a primary container's VM.
func (s *Service) Delete(ctx context.Context, r *task.DeleteRequest) (*task.DeleteResponse, error) {
	if r.ExecID == "" {
		s.abortCreate(ctx, r.ID)
	}
	c, p, err := s.find(r.ID, r.ExecID)
	if err != nil {
		return nil, err
	}
	if r.ExecID != "" {
		err = p.Delete(ctx)
	} else {
		err = s.deleteContainer(ctx, c)
		time.AfterFunc(c.Sandbox().Node().Deadline(shutdownTimeout), func() { s.shutDownUnasked(c) })
	}
	exit := p.State().Exit
	return &task.DeleteResponse{Pid: uint32(c.PID()), ExitStatus: exit.Status, ExitedAt: timestamp(exit.At)}, err
}

func (s *Service) deleteContainer(ctx context.Context, c *sandbox.Container) error {
	if err := c.Delete(ctx); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.containers[c.ID()] == c {
		delete(s.containers, c.ID())
	}
	return nil
}

var taskStatuses = map[sandbox.Status]tasktypes.Status{
	sandbox.Created: tasktypes.Status_CREATED, sandbox.Running: tasktypes.Status_RUNNING,
	sandbox.Paused: tasktypes.Status_PAUSED, sandbox.Stopped: tasktypes.Status_STOPPED,
}

// State describes a process, without asking the guest.
func (s *Service) State(_ context.Context, r *task.StateRequest) (*task.StateResponse, error) {
	c, p, err := s.find(r.ID, r.ExecID)
	if err != nil {
		return nil, err
	}
	state, io := p.State(), p.IO()
	return &task.StateResponse{
		ID: cmp.Or(r.ExecID, r.ID), ExecID: r.ExecID, Bundle: c.Bundle(), Pid: uint32(c.PID()), Status: taskStatuses[state.Status],
		Stdin: io.Names.Stdin, Stdout: io.Names.Stdout, Stderr: io.Names.Stderr, Terminal: io.Terminal,
		ExitStatus: state.Exit.Status, ExitedAt: timestamp(state.Exit.At),
	}, nil
}

// Wait answers when a process has exited and its output has been delivered.
func (s *Service) Wait(ctx context.Context, r *task.WaitRequest) (*task.WaitResponse, error) {
	_, p, err := s.find(r.ID, r.ExecID)
	if err != nil {
		return nil, err
	}
	state, err := p.Wait(ctx)
	return &task.WaitResponse{ExitStatus: state.Exit.Status, ExitedAt: timestamp(state.Exit.At)}, err
}

// Kill signals a process, or all processes in the container.
func (s *Service) Kill(ctx context.Context, r *task.KillRequest) (*empty, error) {
	return s.onProcess(r.ID, r.ExecID, func(p *sandbox.Process) error { return p.Signal(ctx, syscall.Signal(r.Signal), r.All) })
}

// Pids lists the one host process that stands for the container. Clients look these numbers up on the host, where the
// guest's PIDs would name unrelated processes.
func (s *Service) Pids(_ context.Context, r *task.PidsRequest) (*task.PidsResponse, error) {
	c, p, err := s.find(r.ID, "")
	if err != nil || p.State().Status == sandbox.Stopped {
		return &task.PidsResponse{}, err
	}
	return &task.PidsResponse{Processes: []*tasktypes.ProcessInfo{{Pid: uint32(c.PID())}}}, nil
}

// Pause stops every process of the container.
func (s *Service) Pause(ctx context.Context, r *task.PauseRequest) (*empty, error) {
	return s.onContainer(r.ID, func(c *sandbox.Container) error { return c.Pause(ctx) })
}

// Resume undoes Pause.
func (s *Service) Resume(ctx context.Context, r *task.ResumeRequest) (*empty, error) {
	return s.onContainer(r.ID, func(c *sandbox.Container) error { return c.Resume(ctx) })
}

// ResizePty sets the size of a process's terminal.
func (s *Service) ResizePty(ctx context.Context, r *task.ResizePtyRequest) (*empty, error) {
	return s.onProcess(r.ID, r.ExecID, func(p *sandbox.Process) error { return p.Resize(ctx, r.Width, r.Height) })
}

// CloseIO ends a process's input.
func (s *Service) CloseIO(_ context.Context, r *task.CloseIORequest) (*empty, error) {
	return s.onProcess(r.ID, r.ExecID, func(p *sandbox.Process) error {
		if r.Stdin {
			p.CloseStdin()
		}
		return nil
	})
}

// Update changes the container's limits.
func (s *Service) Update(ctx context.Context, r *task.UpdateTaskRequest) (*empty, error) {
	return s.onContainer(r.ID, func(c *sandbox.Container) error {
		var resources specs.LinuxResources
		if err := json.Unmarshal(r.Resources.GetValue(), &resources); err != nil {
			return fmt.Errorf("read the new limits: %w: %w", err, errdefs.ErrInvalidArgument)
		}
		return c.Update(ctx, &resources)
	})
}

// Stats returns the guest's account of the container's cgroup.
func (s *Service) Stats(ctx context.Context, r *task.StatsRequest) (*task.StatsResponse, error) {
	c, _, err := s.find(r.ID, "")
	if err != nil {
		return nil, err
	}
	stats, err := c.Stats(ctx)
	if err != nil {
		return nil, err
	}
	metrics := parseStats(stats.Files, uint64(stats.MemoryRoom))
	// containerd reads this count after an exit, in case the event has not reached it by then.
	metrics.MemoryEvents.OomKill = max(metrics.MemoryEvents.OomKill, stats.OOMKills)
	return &task.StatsResponse{Stats: events.Any(metrics)}, nil
}

// Checkpoint saves the container's VM into a directory, which Create can restore. Clients send runc's options or none.
func (s *Service) Checkpoint(ctx context.Context, r *task.CheckpointTaskRequest) (*empty, error) {
	return s.onContainer(r.ID, func(c *sandbox.Container) error {
		var options runcoptions.CheckpointOptions
		if strings.HasSuffix(r.Options.GetTypeUrl(), "CheckpointOptions") && proto.Unmarshal(r.Options.GetValue(), &options) != nil {
			return fmt.Errorf("read the checkpoint's options: %w", errdefs.ErrInvalidArgument)
		}
		return c.Checkpoint(ctx, r.Path, options.Exit)
	})
}

// Connect tells containerd which shim it has reached.
func (s *Service) Connect(_ context.Context, r *task.ConnectRequest) (*task.ConnectResponse, error) {
	response := &task.ConnectResponse{ShimPid: uint32(os.Getpid()), Version: version.Version}
	if c := s.container(r.ID); c != nil {
		response.TaskPid = uint32(c.PID())
	}
	return response, nil
}
