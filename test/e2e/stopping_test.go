//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/containerd/containerd/api/services/tasks/v1"
	runcoptions "github.com/containerd/containerd/api/types/runc/options"
	"github.com/containerd/typeurl/v2"
)

// slowToSave returns a script that stays idle for some seconds after its signal, and then saves its work.
func slowToSave(signal string, seconds int) string {
	return fmt.Sprintf("trap 'touch /w/stopping; sleep %d; echo saved >/w/work; exit 5' %s; touch /w/up; sleep 100000 & wait", seconds, signal)
}

func TestStoppingContainerIsNotSuspendedWhenIdle(t *testing.T) { onAgentvm(t).stopSlowly("TERM", "1s") }

func TestLongStoppingContainerIsNotSuspendedOnRequest(t *testing.T) {
	takesMinutes(t)
	onAgentvm(t).stopSlowly("TERM", "off")
}

func TestLongStoppingContainerWithItsOwnSignalIsNotSuspended(t *testing.T) {
	takesMinutes(t)
	onAgentvm(t).stopSlowly("USR1", "1s")
}

// stopSlowly asks for a suspend during the stop, unless the container has an idle limit.
func (r *rig) stopSlowly(signal, idleLimit string) {
	dir := r.TempDir()
	name := r.detach(annotation("idle-suspend", idleLimit), "--network=none", "--stop-signal=SIG"+signal, "-v", dir+":/w",
		busybox, "sh", "-c", slowToSave(signal, max(5, factor)))
	r.within(10*time.Second, "the trap is set", func() bool { return exists(dir + "/up") })
	stop := r.command("nerdctl", "stop", "-t", fmt.Sprint(limit(6*time.Second).Seconds()+5), name)
	r.check(stop.Start())
	if idleLimit == "off" {
		r.within(10*time.Second, "the handler runs", func() bool { return exists(dir + "/stopping") })
		r.fails([]string{"agentvm", "suspend", name}, "stopping")
	}
	r.check(stop.Wait())
	r.equal("the status", r.must("nerdctl", "inspect", "--format", "{{.State.ExitCode}}", name), "5")
	r.equal("the work", read(dir+"/work"), "saved\n")
}

// containerd's client pauses a task before a checkpoint, which would hide a wake. The test therefore calls the API directly.
func TestNothingRunsAfterACheckpointThatExits(t *testing.T) {
	r := onAgentvm(t)
	dir := r.TempDir()
	c := r.start(bind(dir, "/w"), script("exec 3>>/w/log; while :; do echo >&3; done"))
	r.within(10*time.Second, "the workload runs", func() bool { return read(dir+"/log") != "" })
	saved := r.TempDir()
	options, err := typeurl.MarshalAnyToProto(&runcoptions.CheckpointOptions{Exit: true, ImagePath: saved})
	r.check(err)
	first := findVMM()
	done := make(chan error, 1)
	go func() {
		_, err := client.TaskService().Checkpoint(r.ctx, &tasks.CheckpointTaskRequest{ContainerID: c.ID(), Options: options})
		done <- err
	}()
	r.within(30*time.Second, "the VMM has saved the VM", func() bool { return syscall.Kill(first, 0) != nil })
	atSnapshot := len(read(dir + "/log"))
	for ; len(done) == 0; time.Sleep(limit(time.Millisecond)) {
		if findVMM() != 0 {
			r.Fatal("the VM was woken")
		}
	}
	r.check(<-done)
	r.equal("the status", r.wait(c), 137)
	r.equal("what was written after the snapshot", len(read(dir+"/log"))-atSnapshot, 0)
	_, err = os.Stat(saved + "/agentvm.checkpoint")
	r.check(err)
}
