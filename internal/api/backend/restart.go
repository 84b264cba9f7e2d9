package backend

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/containerd/containerd/api/services/tasks/v1"
	tasktypes "github.com/containerd/containerd/api/types/task"
	"github.com/containerd/containerd/v2/core/containers"
	"github.com/containerd/typeurl/v2"

	"github.com/agentvm/agentvm/internal/api/toolbox"
)

// A sandbox outlasts its task. The first request that needs a VM and finds none makes a new task, with new files below the
// run directory and a new network. The shim resumes the saved memory if there is any, and otherwise boots on the disk.

// withVM calls do on a sandbox that has a VM, which may be suspended. If do fails with ErrStopped, it must have had no
// effect: the VM had just died, and do is called once more on a new one.
func (s *service) withVM(ctx context.Context, ref Ref, do func(*box, containers.Container) error) error {
	b, c, err := s.findLive(ctx, ref)
	if err != nil {
		return err
	}
	if _, alive := s.vmOf(b.ID); alive && b.starting == "" && s.persistent(b.ID).Exists() {
		noteRestart(ctx, b)
		if err := do(b, c); !errors.Is(err, ErrStopped) {
			return err
		}
	}
	if b, c, err = s.ensureVM(ctx, ref); err != nil {
		return err
	}
	noteRestart(ctx, b)
	return do(b, c)
}

// ensureVM starts a task if there is none, or finishes a start that a killed process has begun.
func (s *service) ensureVM(caller context.Context, ref Ref) (b *box, c containers.Container, err error) {
	unlock, err := s.lock(caller, ref.ID)
	if err != nil {
		return nil, c, err
	}
	defer unlock()
	ctx, cancel := s.regardless(caller, startDeadline)
	defer cancel()
	if b, c, err = s.findLive(ctx, ref); err != nil {
		return nil, c, err
	}
	defer s.keepActive(ctx, b)()
	first, specErr := processOf(c)
	runs, taskErr := s.taskRuns(ctx, b.ID)
	if err := errors.Join(specErr, taskErr, s.upgrade(b)); err != nil {
		return nil, c, err
	}
	p := plan{box: b, env: first.Env, restart: true}
	if !runs {
		if err := s.restart(ctx, p); err != nil {
			return nil, c, fmt.Errorf("start %s again: %w", b.ID, err)
		}
	}
	if b.starting != "" {
		if err := s.greet(ctx, p, b.starting); err != nil {
			return nil, c, err
		}
		if err := s.setLabels(ctx, b.ID, map[string]string{startingLabel: ""}); err != nil {
			return nil, c, err
		}
	}
	return b, c, context.Cause(caller)
}

// taskRuns asks containerd, whose word counts for more than the runtime's record.
func (s *service) taskRuns(ctx context.Context, id string) (bool, error) {
	task, err := s.client.TaskService().Get(ctx, &tasks.GetRequest{ContainerID: id})
	status := task.GetProcess().GetStatus()
	return status == tasktypes.Status_RUNNING || status == tasktypes.Status_PAUSED || status == tasktypes.Status_PAUSING, unlessAbsent(err)
}

// restart gives up saved memory only if that has failed twice, and a boot on the disk then works. A fault of the node, such
// as a missing policy or a full disk, fails the boot too, and the sandbox stays suspended.
func (s *service) restart(ctx context.Context, p plan) (err error) {
	const resumeTries = 2
	if p.Network.Secrets, err = s.remainingSecrets(p.box); err != nil {
		return err
	}
	dir := s.persistent(p.ID)
	// The shim of a start that was cut short puts the memory back as it ends.
	if err := s.endTask(ctx, p.ID); err != nil {
		return err
	}
	s.removeAbandonedJail(p.ID)
	for try := 0; try < resumeTries && dir.HasMemory(); try++ {
		if err = s.newTask(ctx, p, toolbox.OpForked); err == nil {
			s.Log.Info("a sandbox that had lost its shim has resumed with its memory", "sandbox", p.ID, "token", p.Owner)
			return nil
		}
		s.Log.Warn("a sandbox's saved memory did not resume", "sandbox", p.ID, "error", err)
	}
	memory, err := dir.WithdrawMemory()
	if err != nil {
		return err
	}
	if err := s.newTask(ctx, p, toolbox.OpReady); err != nil {
		return errors.Join(err, memory.Undo())
	}
	s.Log.Warn("a sandbox has booted again on its disk, and its processes are gone", "sandbox", p.ID, "token", p.Owner)
	return memory.Commit()
}

// newTask leaves no task if it fails. greeting is what the steward is then to be told: OpReady after a boot.
func (s *service) newTask(ctx context.Context, p plan, greeting toolbox.Op) (err error) {
	defer func() {
		if err != nil {
			err = errors.Join(err, s.endTask(ctx, p.ID))
		}
	}()
	if !p.Network.Disabled {
		// After a reboot, the last run still has its address.
		if err := s.wiring(p.ID).Down(ctx); err != nil {
			return err
		}
	}
	// The spec is made anew, since it names this release's programs and has what is left of the lifetime.
	spec, err := s.ociSpec(ctx, p)
	if err != nil {
		return err
	}
	p.starting = greeting
	c := containers.Container{ID: p.ID, Labels: map[string]string{startingLabel: string(greeting)}}
	if c.Spec, err = typeurl.MarshalAny(spec); err != nil {
		return err
	}
	if _, err := s.client.ContainerService().Update(ctx, c, "spec", "labels."+startingLabel); err != nil {
		return err
	}
	if err := s.createTask(ctx, p); err != nil {
		return err
	}
	if greeting == toolbox.OpReady {
		p.Restarted, p.restartUntold = time.Now(), true
		if err := s.setLabels(ctx, p.ID, map[string]string{restartedLabel: timeLabel(p.Restarted), untoldLabel: "true"}); err != nil {
			return err
		}
	}
	return s.startTask(ctx, p.ID)
}
