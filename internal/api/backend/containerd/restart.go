package containerd

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/containerd/containerd/api/services/tasks/v1"
	tasktypes "github.com/containerd/containerd/api/types/task"
	"github.com/containerd/containerd/v2/core/containers"

	"github.com/agentvm/agentvm/internal/api/backend"
	"github.com/agentvm/agentvm/internal/api/toolbox"
)

// A sandbox outlives its task. The first request that needs a VM and finds none creates a new task, with new files in the run
// directory and a new network. The shim restores the saved memory if there is any, and otherwise boots from the disk.

// withVM calls do on a sandbox that has a VM, which may be suspended. If do fails with ErrStopped, it must have had no
// effect: the VM had just died, and do is called again on a new VM.
func withVM[T any](ctx context.Context, s *service, ref backend.Ref, do func(*box) (T, error)) (none T, _ error) {
	b, err := s.findLive(ctx, ref)
	if err != nil {
		return none, err
	}
	if _, alive := s.vmOf(b.ID); alive && b.starting == "" && s.persistent(b.ID).Exists() {
		b.noteRestart(ctx)
		if result, err := do(b); !errors.Is(err, backend.ErrStopped) {
			return result, err
		}
	}
	if b, err = s.ensureVM(ctx, ref); err != nil {
		return none, err
	}
	b.noteRestart(ctx)
	return do(b)
}

func (b *box) noteRestart(ctx context.Context) {
	if b.restartUnreported {
		backend.NoteRestart(ctx, b.Restarted)
	}
}

// ensureVM starts a task if there is none, or finishes a start that a killed process has begun.
func (s *service) ensureVM(caller context.Context, ref backend.Ref) (b *box, err error) {
	unlock, err := s.lock(caller, ref.ID)
	if err != nil {
		return nil, err
	}
	defer unlock()
	ctx, cancel := s.uninterruptible(caller, startDeadline)
	defer cancel()
	if b, err = s.findLive(ctx, ref); err != nil {
		return nil, err
	}
	defer s.keepActive(ctx, b)()
	runs, err := s.taskRuns(ctx, b.ID)
	if err := errors.Join(err, s.upgrade(b)); err != nil {
		return nil, err
	}
	if !runs {
		if err := s.restart(ctx, plan{box: b, restart: true}); err != nil {
			return nil, fmt.Errorf("start %s again: %w", b.ID, err)
		}
	}
	if b.starting != "" {
		if err := s.initToolbox(ctx, b, b.starting); err != nil {
			return nil, err
		}
		if err := s.setLabels(ctx, b.ID, map[string]string{startingLabel: ""}); err != nil {
			return nil, err
		}
	}
	return b, context.Cause(caller)
}

// taskRuns asks containerd, which is more current than the runtime's record.
func (s *service) taskRuns(ctx context.Context, id string) (bool, error) {
	task, err := s.client.TaskService().Get(ctx, &tasks.GetRequest{ContainerID: id})
	status := task.GetProcess().GetStatus()
	return status == tasktypes.Status_RUNNING || status == tasktypes.Status_PAUSED || status == tasktypes.Status_PAUSING, ignoreNotFound(err)
}

// restart discards the saved memory only if restoring it has failed twice and a boot from the disk then works. A fault of the
// node, such as a missing policy or a full disk, fails the boot too, and so the sandbox stays suspended.
func (s *service) restart(ctx context.Context, p plan) (err error) {
	const resumeTries = 2
	if p.Network.Secrets, err = s.remainingSecrets(p.box); err != nil {
		return err
	}
	dir := s.persistent(p.ID)
	// End any task first: the shim of an interrupted start puts the saved memory back as it exits.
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

// newTask creates and starts a task, and leaves none if it fails. initOp is the argument for initToolbox.
func (s *service) newTask(ctx context.Context, p plan, initOp toolbox.Op) (err error) {
	defer func() {
		if err != nil {
			err = errors.Join(err, s.endTask(ctx, p.ID))
		}
	}()
	if !p.Network.Disabled {
		// After the node has rebooted, the previous task's address is still allocated.
		if err := s.wiring(p.ID).Down(ctx); err != nil {
			return err
		}
	}
	p.starting = initOp
	c := containers.Container{ID: p.ID, Labels: map[string]string{startingLabel: string(initOp)}}
	// Generate the spec again, because it names this release's programs and contains the remaining lifetime.
	if c.Spec, err = s.ociSpec(ctx, p); err != nil {
		return err
	}
	if _, err := s.client.ContainerService().Update(ctx, c, "spec", "labels."+startingLabel); err != nil {
		return err
	}
	if err := s.createTask(ctx, p); err != nil {
		return err
	}
	if initOp == toolbox.OpReady {
		p.Restarted, p.restartUnreported = time.Now(), true
		if err := s.setLabels(ctx, p.ID, map[string]string{restartedLabel: timeLabel(p.Restarted), unreportedLabel: "true"}); err != nil {
			return err
		}
	}
	return s.startTask(ctx, p.ID)
}
