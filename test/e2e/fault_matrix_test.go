//go:build e2e

package e2e

import (
	"context"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	eventtypes "github.com/containerd/containerd/api/events"
	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/typeurl/v2"

	"github.com/agentvm/agentvm/test/e2e/world"
)

const stateDir = "/var/lib/agentvm"

// faults lists the failures to inject, each with its expected outcome.
var faults = []struct {
	name string
	run  func(*scene, step)
}{
	{"VMM", func(s *scene, at step) { s.loseHelper(at, findVMM(), "the VMM was ended by signal 9", at.vmmIsSpare) }},
	{"file-server", func(s *scene, at step) { s.loseHelper(at, findProcess("/agentvm-fs"), "the file server ended", false) }},
	{"gateway", func(s *scene, at step) {
		s.loseHelper(at, findProcess("/agentvm-gateway"), "the egress gateway ended", false)
	}},
	{"shim", (*scene).loseShim},
	{"containerd", (*scene).loseContainerd},
	{"client", (*scene).loseClient},
	{"full-disk", (*scene).fillDisk},
}

func TestFaultAtAStep(t *testing.T) {
	chosen := []string{
		"VMM/starting", "VMM/suspending", "file-server/suspended", "gateway/creating",
		"shim/waking", "shim/exited", "containerd/starting", "full-disk/freezing",
		"client/creating", "client/starting",
	}
	injectFaults(t, func(name string) bool { return slices.Contains(chosen, name) })
}

func TestLongEveryFaultAtEveryStep(t *testing.T) {
	takesMinutes(t)
	injectFaults(t, func(string) bool { return true })
}

func injectFaults(t *testing.T, wanted func(name string) bool) {
	for _, fault := range faults {
		for _, at := range steps {
			name := fault.name + "/" + at.name
			if !wanted(name) || strings.Contains(at.lacks, fault.name) {
				continue
			}
			t.Run(name, func(t *testing.T) {
				r := onAgentvm(t)
				if fault.name == "full-disk" {
					r.moveState(r.ext4Image("4G"))
				}
				s := r.newScene(at.options...)
				s.testCtx = r.ctx
				r.ctx, s.cancelCalls = context.WithCancel(r.ctx)
				at.reach(s)
				fault.run(s, at)
				if arrivals := s.world.Arrivals(); strings.Contains(arrivals, world.Bad) {
					r.Errorf("the workload got out:\n%s", arrivals)
				}
			})
		}
	}
}

// moveState mounts an ext4Image as the state directory, and copies the boot templates of the default size into it.
func (r *rig) moveState(image string) {
	r.Helper()
	dir := r.mountImage(image)
	defer r.must("umount", dir)
	r.must("sh", "-ec", `mkdir -m 700 $0/templates; cp -a `+stateDir+`/templates/*-2048mib-* $0/templates; mount --bind $0 `+stateDir, dir)
	r.Cleanup(func() {
		defer func() { r.check(syscall.Unmount(stateDir, syscall.MNT_DETACH)) }()
		r.within(5*time.Second, "the jails are gone", func() bool { return countEntries(stateDir+"/jails") == 0 })
	})
}

func (r *rig) sigkill(pid int) {
	r.Helper()
	if pid == 0 {
		r.Fatal("the process does not exist")
	}
	r.check(syscall.Kill(pid, syscall.SIGKILL))
}

// unblock releases the blocked step, and returns the error of the pending call, if any.
func (s *scene) unblock() error {
	if s.release(); s.pending == nil {
		return nil
	}
	select {
	case err := <-s.pending:
		return err
	case <-time.After(limit(40 * time.Second)):
		s.Fatal("the call hangs")
		return nil
	}
}

// unblockOrFailWith is unblock for a call that may fail, provided that its error names the cause.
func (s *scene) unblockOrFailWith(cause string) {
	s.Helper()
	if err := s.unblock(); err != nil {
		s.contains("the call's error", err.Error(), cause)
	}
}

// runsToItsEnd checks that the container is intact, or that it can run again if it has no task.
func (s *scene) runsToItsEnd() {
	s.Helper()
	if fresh := s.task == nil; !s.adopt() {
		s.toCreated()
	} else if fresh {
		s.connect()
	}
	switch s.task.status() {
	case containerd.Created:
		s.check(s.startCall())
	case containerd.Paused:
		s.check(s.task.Resume(s.ctx))
	}
	if s.task.status() != containerd.Stopped {
		s.awaitOnline()
		s.equal("the workload's memory", s.task.sh("cat /dev/shm/note"), "kept")
		s.task.kill(syscall.SIGTERM)
	}
	s.equal("the status", s.wait(s.task), prisonerStatus)
}

// loseHelper kills one of the shim's children. That ends the container, unless spare says that the child is dispensable.
func (s *scene) loseHelper(at step, pid int, cause string, spare bool) {
	if pid != 0 || !spare {
		s.sigkill(pid)
	}
	err := s.unblock()
	if err != nil {
		s.contains("the call's error", err.Error(), cause)
	}
	if s.task == nil && err != nil {
		s.equal("whether a failed create has left a task", s.adopt(), false)
		return
	}
	if spare {
		time.Sleep(limit(300 * time.Millisecond))
	}
	if at.exited || spare && s.sandbox(s.container.ID()).Status != "stopped" {
		s.runsToItsEnd()
		return
	}
	s.adopt()
	s.within(10*time.Second, "the task stops", func() bool { return s.task.status() == containerd.Stopped })
	s.equal("the status", s.wait(s.task), 137)
	s.contains("the container's stderr", read(s.output), cause)
}

// loseShim kills the shim. It watches containerd's events, because a Wait fails when the shim dies.
func (s *scene) loseShim(at step) {
	id, logStart := s.container.ID(), len(read(envDir+"/containerd.log"))
	var status atomic.Int32
	events, _ := client.Subscribe(s.ctx, `topic=="/tasks/delete",event.container_id=="`+id+`"`)
	go func() {
		select {
		case e := <-events:
			if event, err := typeurl.UnmarshalAny(e.Event); err == nil {
				status.Store(int32(event.(*eventtypes.TaskDelete).ExitStatus))
			}
		case <-s.ctx.Done():
		}
	}()
	time.Sleep(limit(20 * time.Millisecond)) // Nothing confirms a subscription.
	killShim(s.rig, id)
	if err := s.unblock(); err == nil && s.pending != nil && !at.vmmIsSpare {
		s.Error("the call succeeded")
	}
	s.within(10*time.Second, "the task is gone and poststop has run", func() bool {
		_, err := s.container.Task(s.ctx, nil)
		return err != nil && exists(s.gates+"/delete.reached") && findProcess("/containerd-shim-agentvm-v2") == 0
	})
	want := prisonerStatus
	if !at.exited {
		want = 137
		s.within(5*time.Second, "containerd's log has the cause", func() bool {
			return strings.Contains(read(envDir + "/containerd.log")[logStart:], "the shim of "+id+" has died")
		})
	}
	if s.task != nil {
		s.within(5*time.Second, "the delete is announced", func() bool { return status.Load() != 0 })
		s.equal("the status", int(status.Load()), want)
	}
}

func (r *rig) killContainerd() {
	pid := r.number(read(envDir + "/containerd.pid"))
	r.sigkill(pid)
	r.within(5*time.Second, "containerd has died", func() bool { return !exists(proc(pid, "")) })
}

func (r *rig) reviveContainerd() {
	r.must("restart-containerd")
	r.within(10*time.Second, "the client has reconnected", func() bool {
		client.Conn().(interface{ ResetConnectBackoff() }).ResetConnectBackoff()
		_, err := client.Version(r.ctx)
		return err == nil
	})
}

// loseContainerd restarts containerd, which may fail only the call in progress.
func (s *scene) loseContainerd(at step) {
	s.killContainerd()
	_ = s.unblock()
	s.reviveContainerd()
	if at.name == "deleting" {
		s.within(10*time.Second, "the task is gone", func() bool { return !s.adopt() })
		return
	}
	if at.exited && !s.adopt() {
		return // When it starts, containerd deletes every task that has no process, under any runtime.
	}
	if s.task != nil && !s.adopt() {
		s.Fatal("the task is lost")
	}
	time.Sleep(limit(200 * time.Millisecond)) // The shim completes the call that it has received.
	s.runsToItsEnd()
}

// fillDisk fills the state disk, which may fail only the call in progress.
func (s *scene) fillDisk(at step) {
	s.leaveFree(stateDir, 0)
	s.unblockOrFailWith("no space left")
	if at.name == "deleting" {
		s.equal("whether the task is left", s.adopt(), false)
		return
	}
	time.Sleep(limit(300 * time.Millisecond)) // The workload's denials are audited meanwhile.
	s.check(os.Remove(stateDir + "/filler"))
	s.runsToItsEnd()
}
