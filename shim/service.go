// Package shim is containerd's task API for the containers of one VM: a single one, or those of a Kubernetes pod.
package shim

import (
	"context"
	"fmt"
	"maps"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"

	task "github.com/containerd/containerd/api/runtime/task/v2"
	tasktypes "github.com/containerd/containerd/api/types/task"
	"github.com/containerd/errdefs"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/agentvm/agentvm/internal/sys/version"
	"github.com/agentvm/agentvm/shim/events"
)

type empty = emptypb.Empty

// Service serves one VM. Its errors are errdefs', which the server must convert.
type Service struct {
	namespace string
	events    *events.Publisher
	shutDown  func()

	// creating is held through Create, so that Shutdown cannot end the process in the middle of it.
	creating sync.Mutex
	closed   bool // guarded by creating

	mu         sync.Mutex
	containers map[string]*container
	pending    map[string]*pendingCreate
}

// New returns a service that calls shutDown when containerd has no more use for it.
func New(namespace string, publisher *events.Publisher, shutDown func()) *Service {
	return &Service{
		namespace: namespace, events: publisher, shutDown: shutDown,
		containers: map[string]*container{}, pending: map[string]*pendingCreate{},
	}
}

// container returns nil if there is none.
func (s *Service) container(id string) *container {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.containers[id]
}

func (s *Service) all() []*container {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Values(s.containers))
}

func (s *Service) isEmpty() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.containers) == 0
}

func (s *Service) containerWithPID(pid int) (id string, ok bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, c := range s.containers {
		if int(c.pid) == pid && c.status(c.first) != stopped {
			return c.id, true
		}
	}
	return "", false
}

// find returns a container and one of its processes: the first, if exec is empty.
func (s *Service) find(id, exec string) (*container, *process, error) {
	c := s.container(id)
	if c == nil {
		return nil, nil, fmt.Errorf("container %s: %w", id, errdefs.ErrNotFound)
	}
	p, err := c.process(exec)
	return c, p, err
}

// act runs a call that answers with nothing.
func (s *Service) act(id, exec string, do func(*container, *process) error) (*empty, error) {
	c, p, err := s.find(id, exec)
	if err != nil {
		return nil, err
	}
	return &empty{}, do(c, p)
}

// Create makes a container, and its VM unless it joins a pod. If it fails, nothing of them is left.
func (s *Service) Create(ctx context.Context, r *task.CreateTaskRequest) (*task.CreateTaskResponse, error) {
	ctx, finish, err := s.beginCreate(ctx, r.ID, r.Bundle)
	if err != nil {
		return nil, err
	}
	defer finish()
	s.creating.Lock()
	defer s.creating.Unlock()
	if s.closed || ctx.Err() != nil {
		return nil, errCreateAbandoned
	}
	c, err := s.create(ctx, r)
	if err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.containers[c.id] = c
	go s.deleteIfForgotten(c)
	return &task.CreateTaskResponse{Pid: c.pid}, nil
}

// Start runs the container's workload, or a process that Exec added.
func (s *Service) Start(ctx context.Context, r *task.StartRequest) (*task.StartResponse, error) {
	c, p, err := s.find(r.ID, r.ExecID)
	if err != nil {
		return nil, err
	}
	// A client that gives up cannot stop the guest from starting the process, so the call is seen through.
	if ctx = context.WithoutCancel(ctx); p == c.first {
		err = c.start(ctx)
	} else {
		err = c.startExec(ctx, p)
	}
	return &task.StartResponse{Pid: c.pid}, err
}

// Exec adds a process, which waits for Start.
func (s *Service) Exec(ctx context.Context, r *task.ExecProcessRequest) (*empty, error) {
	return s.act(r.ID, "", func(c *container, _ *process) error { return c.addExec(ctx, r) })
}

// Delete removes a process that is not running. For the first process, it removes the container, and a founder's VM.
func (s *Service) Delete(ctx context.Context, r *task.DeleteRequest) (*task.DeleteResponse, error) {
	if r.ExecID == "" {
		s.abortCreate(ctx, r.ID)
	}
	c, p, err := s.find(r.ID, r.ExecID)
	if err != nil {
		return nil, err
	}
	if ctx = context.WithoutCancel(ctx); p != c.first {
		err = c.deleteExec(p)
	} else {
		err = s.deleteContainer(ctx, c)
		time.AfterFunc(c.node.Deadline(shutdownPatience), func() { s.shutDownUnasked(c) })
	}
	state := c.state(p)
	return &task.DeleteResponse{Pid: c.pid, ExitStatus: state.ExitStatus, ExitedAt: state.ExitedAt}, err
}

func (s *Service) deleteContainer(ctx context.Context, c *container) error {
	if err := c.delete(ctx); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.containers[c.id] == c {
		delete(s.containers, c.id)
	}
	return nil
}

// State describes a process, without asking the guest.
func (s *Service) State(_ context.Context, r *task.StateRequest) (*task.StateResponse, error) {
	c, p, err := s.find(r.ID, r.ExecID)
	if err != nil {
		return nil, err
	}
	return c.state(p), nil
}

// Wait answers when a process has exited and its output has been delivered.
func (s *Service) Wait(ctx context.Context, r *task.WaitRequest) (*task.WaitResponse, error) {
	c, p, err := s.find(r.ID, r.ExecID)
	if err != nil {
		return nil, err
	}
	select {
	case <-p.exited:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	state := c.state(p)
	return &task.WaitResponse{ExitStatus: state.ExitStatus, ExitedAt: state.ExitedAt}, nil
}

// Kill signals a process, or all in the container.
func (s *Service) Kill(ctx context.Context, r *task.KillRequest) (*empty, error) {
	return s.act(r.ID, r.ExecID, func(c *container, p *process) error {
		return c.signal(ctx, p, syscall.Signal(r.Signal), r.All && p == c.first)
	})
}

// Pids lists the one host process that stands for the container. Clients look these numbers up on the host, where
// the guest's would be strangers'.
func (s *Service) Pids(_ context.Context, r *task.PidsRequest) (*task.PidsResponse, error) {
	c, p, err := s.find(r.ID, "")
	if err != nil {
		return nil, err
	}
	if c.state(p).Status == tasktypes.Status_STOPPED {
		return &task.PidsResponse{}, nil
	}
	return &task.PidsResponse{Processes: []*tasktypes.ProcessInfo{{Pid: c.pid}}}, nil
}

// Pause stops every process of the container.
func (s *Service) Pause(ctx context.Context, r *task.PauseRequest) (*empty, error) {
	return s.act(r.ID, "", func(c *container, _ *process) error { return c.pause(context.WithoutCancel(ctx)) })
}

// Resume undoes Pause.
func (s *Service) Resume(ctx context.Context, r *task.ResumeRequest) (*empty, error) {
	return s.act(r.ID, "", func(c *container, _ *process) error { return c.resume(context.WithoutCancel(ctx)) })
}

// ResizePty sets the size of a process's terminal, also before it has started.
func (s *Service) ResizePty(ctx context.Context, r *task.ResizePtyRequest) (*empty, error) {
	return s.act(r.ID, r.ExecID, func(c *container, p *process) error { return c.resize(ctx, p, r.Width, r.Height) })
}

// CloseIO ends a process's input.
func (s *Service) CloseIO(_ context.Context, r *task.CloseIORequest) (*empty, error) {
	return s.act(r.ID, r.ExecID, func(_ *container, p *process) error {
		if r.Stdin {
			p.io.CloseStdin()
		}
		return nil
	})
}

// Update changes the container's limits, within the size of its VM.
func (s *Service) Update(ctx context.Context, r *task.UpdateTaskRequest) (*empty, error) {
	return s.act(r.ID, "", func(c *container, _ *process) error { return c.update(ctx, r.Resources.GetValue()) })
}

// Stats returns the guest's account of the container's cgroup.
func (s *Service) Stats(ctx context.Context, r *task.StatsRequest) (*task.StatsResponse, error) {
	c, _, err := s.find(r.ID, "")
	if err != nil {
		return nil, err
	}
	metrics, err := c.stats(ctx)
	if err != nil {
		return nil, err
	}
	return &task.StatsResponse{Stats: events.Any(metrics)}, nil
}

// Checkpoint saves the container's VM into a directory, which Create can go on from.
func (s *Service) Checkpoint(ctx context.Context, r *task.CheckpointTaskRequest) (*empty, error) {
	return s.act(r.ID, "", func(c *container, _ *process) error { return c.checkpoint(context.WithoutCancel(ctx), r) })
}

// Connect tells containerd who it has reached.
func (s *Service) Connect(_ context.Context, r *task.ConnectRequest) (*task.ConnectResponse, error) {
	response := &task.ConnectResponse{ShimPid: uint32(os.Getpid()), Version: version.Version}
	if c := s.container(r.ID); c != nil {
		response.TaskPid = c.pid
	}
	return response, nil
}

// Shutdown ends the shim, unless it still has a container.
func (s *Service) Shutdown(ctx context.Context, r *task.ShutdownRequest) (*empty, error) {
	s.abortCreate(ctx, r.ID) // The Delete before this may have overtaken the Create.
	s.shutDownIfEmpty(ctx)
	return &empty{}, nil
}

// ShutDownIfEmpty is Shutdown for a shim that containerd has forgotten.
func (s *Service) ShutDownIfEmpty() {
	ctx, cancel := context.WithTimeout(context.Background(), time.Second) // Nobody waits for the events.
	defer cancel()
	s.shutDownIfEmpty(ctx)
}

func (s *Service) shutDownIfEmpty(ctx context.Context) {
	// containerd asks after each container of a pod, and does not wait as long as another's Create may take.
	if !s.isEmpty() {
		return
	}
	s.creating.Lock()
	defer s.creating.Unlock()
	if s.isEmpty() {
		s.closed = true
		s.events.Flush(ctx)
		s.shutDown()
	}
}
