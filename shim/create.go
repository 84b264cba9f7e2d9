package shim

import (
	"cmp"
	"context"
	"fmt"
	"runtime/debug"
	"strings"

	eventtypes "github.com/containerd/containerd/api/events"
	task "github.com/containerd/containerd/api/runtime/task/v2"
	runtimeoptions "github.com/containerd/containerd/api/types/runtimeoptions/v1"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/agentvm/agentvm/internal/sandbox"
	"github.com/agentvm/agentvm/internal/sandbox/ocispec"
	"github.com/agentvm/agentvm/internal/sandbox/stdio"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/rootfs"
)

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
	s.containers[r.ID] = c
	go s.deleteIfForgotten(c)
	return &task.CreateTaskResponse{Pid: uint32(c.PID())}, nil
}

func (s *Service) create(ctx context.Context, r *task.CreateTaskRequest) (_ *sandbox.Container, err error) {
	config := sandbox.Config{
		Namespace: s.namespace, Platform: s.platform, ID: r.ID, Bundle: r.Bundle, Checkpoint: r.Checkpoint, Terminal: r.Terminal,
		Notify:       func(e sandbox.Event) { s.events.Publish(taskEvent(r, e)) },
		AfterSuspend: debug.FreeOSMemory, // The shim is then most of what the sandbox costs.
	}
	for _, m := range r.Rootfs {
		config.Mounts = append(config.Mounts, rootfs.Mount{Type: m.Type, Source: m.Source, Target: m.Target, Options: m.Options})
	}
	if config.Spec, err = ocispec.Load(r.Bundle); err != nil {
		return nil, err
	}
	create := sandbox.Create
	if pod := ocispec.PodOf(config.Spec.Annotations); !pod.Joins {
		config.Node, err = loadSettings(r.Options)
	} else if pause := s.container(pod.ID); pause != nil {
		create, config.Node = pause.Sandbox().Join, pause.Sandbox().Node()
	} else {
		err = fmt.Errorf("the container is to join the pod %s, which has no VM", pod.ID)
	}
	if err != nil {
		return nil, err
	}
	config.OpenIO = s.openIO(config.Node, r.ID, stdio.Names{Stdin: r.Stdin, Stdout: r.Stdout, Stderr: r.Stderr}, r.Terminal)
	return create(ctx, config)
}

// loadSettings reads the file that the runtime's options name, or else the node's. Clients may send runc's options instead,
// which are ignored.
func loadSettings(options *anypb.Any) (settings.Node, error) {
	var ours runtimeoptions.Options
	if strings.HasSuffix(options.GetTypeUrl(), "runtimeoptions.v1.Options") {
		if err := proto.Unmarshal(options.GetValue(), &ours); err != nil {
			return settings.Node{}, fmt.Errorf("read the runtime's options: %w", err)
		}
	}
	if ours.ConfigPath == "" && len(ours.ConfigBody) > 0 {
		return settings.Parse("the runtime's options", ours.ConfigBody)
	}
	return settings.Load(ours.ConfigPath)
}

// taskEvent translates an event of the container that r created.
func taskEvent(r *task.CreateTaskRequest, e sandbox.Event) (topic string, event proto.Message) {
	id, pid, exitedAt := r.ID, uint32(e.PID), timestamp(e.Exit.At)
	switch e.Kind {
	case sandbox.ContainerCreated:
		io := &eventtypes.TaskIO{Stdin: r.Stdin, Stdout: r.Stdout, Stderr: r.Stderr, Terminal: r.Terminal}
		return "/tasks/create", &eventtypes.TaskCreate{ContainerID: id, Bundle: r.Bundle, Rootfs: r.Rootfs, Pid: pid, IO: io}
	case sandbox.ExecAdded:
		return "/tasks/exec-added", &eventtypes.TaskExecAdded{ContainerID: id, ExecID: e.Exec}
	case sandbox.ProcessStarted:
		if e.Exec != "" {
			return "/tasks/exec-started", &eventtypes.TaskExecStarted{ContainerID: id, ExecID: e.Exec, Pid: pid}
		}
		return "/tasks/start", &eventtypes.TaskStart{ContainerID: id, Pid: pid}
	case sandbox.ContainerPaused:
		return "/tasks/paused", &eventtypes.TaskPaused{ContainerID: id}
	case sandbox.ContainerResumed:
		return "/tasks/resumed", &eventtypes.TaskResumed{ContainerID: id}
	case sandbox.ContainerCheckpointed:
		return "/tasks/checkpointed", &eventtypes.TaskCheckpointed{ContainerID: id, Checkpoint: e.Checkpoint}
	case sandbox.OutOfMemory:
		return "/tasks/oom", &eventtypes.TaskOOM{ContainerID: id}
	case sandbox.ProcessExited:
		return "/tasks/exit", &eventtypes.TaskExit{ContainerID: id, ID: cmp.Or(e.Exec, id), Pid: pid, ExitStatus: e.Exit.Status, ExitedAt: exitedAt}
	case sandbox.ContainerDeleted:
		return "/tasks/delete", &eventtypes.TaskDelete{ContainerID: id, Pid: pid, ExitStatus: e.Exit.Status, ExitedAt: exitedAt}
	}
	panic("the task API has no event for " + e.Kind)
}
