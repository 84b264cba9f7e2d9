//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/opencontainers/runtime-spec/specs-go"
)

const shimProgram = "/containerd-shim-agentvm-v2"

// leave cancels all the calls of the scene's client, and continues as a new client. The step remains blocked.
func (s *scene) leave() {
	if s.cancelCalls(); s.pending != nil {
		s.Log("the call that the client left:", <-s.pending)
		s.pending = nil
	}
	s.ctx = s.testCtx
	time.Sleep(limit(100 * time.Millisecond)) // Nothing confirms that containerd has noticed.
}

func (s *scene) awaitNoShim() {
	s.Helper()
	s.within(20*time.Second, "the shim and the bundle are gone", func() bool {
		return findProcess(shimProgram) == 0 && !exists(bundle(s.container.ID()))
	})
}

// loseClient expects a create to be undone when its client disconnects, and any other call to complete.
func (s *scene) loseClient(at step) {
	s.leave()
	s.release()
	awaitStatus := func(want containerd.ProcessStatus) {
		s.within(20*time.Second, "the task is "+string(want), func() bool { return s.task.status() == want })
	}
	switch at.name {
	case "restoring", "creating":
		s.awaitNoShim()
		s.equal("whether poststop has run", exists(s.gates+"/delete.reached"), true)
	case "starting", "poststart":
		awaitStatus(containerd.Running)
	case "pausing":
		awaitStatus(containerd.Paused)
	case "deleting":
		s.awaitNoShim()
		return
	}
	s.runsToItsEnd()
}

// containerd waits only ten seconds for a shim that it has given up on, and then removes the bundle.
func TestLongClientGoesAwayDuringAHookThatOutlastsTheBundle(t *testing.T) {
	takesMinutes(t)
	r := onAgentvm(t)
	log := r.TempDir() + "/log"
	c := r.container(busybox, edit(func(s *specs.Spec) {
		hook := func(script string) []specs.Hook {
			return []specs.Hook{{Path: "/bin/sh", Args: []string{"sh", "-ec", script, log}}}
		}
		s.Hooks = &specs.Hooks{
			CreateRuntime: hook(`echo began >>$0; while [ -e config.json ]; do sleep 0.1; done; echo ended >>$0`),
			Poststop:      hook(`grep -q ociVersion config.json; echo poststop >>$0`),
		}
	}))
	ctx, leave := context.WithCancel(r.ctx)
	defer leave()
	go func() { _, _ = c.NewTask(ctx, cio.NullIO) }()
	r.within(20*time.Second, "the hook runs", func() bool { return exists(log) })
	leave()
	r.within(30*time.Second, "the shim is gone", func() bool { return findProcess(shimProgram) == 0 })
	r.equal("what the hooks have done", read(log), "began\nended\npoststop\n")
}

// The start of a create is too brief to block, so the client disconnects a little later in each round.
func TestClientGoesAwayAsTheShimStarts(t *testing.T) {
	r := onAgentvm(t)
	c := r.container(busybox)
	for delay := limit(time.Millisecond); delay < limit(50*time.Millisecond); delay += delay / 2 {
		ctx, leave := context.WithCancel(r.ctx)
		time.AfterFunc(delay, leave)
		_, _ = c.NewTask(ctx, cio.NullIO)
		time.Sleep(limit(20 * time.Millisecond)) // containerd may not have begun.
		r.within(20*time.Second, fmt.Sprint("nothing is left of a create that had ", delay), func() bool {
			if task, err := c.Task(r.ctx, nil); err == nil { // The create finished before the cancellation.
				_, _ = task.Delete(r.ctx, containerd.WithProcessKill)
			}
			return findProcess(shimProgram) == 0 && !exists(bundle(c.ID()))
		})
	}
}

// interruptRuns sends SIGINT to `run -d` at each delay after its shim has appeared, and then removes the containers.
func (r *rig) interruptRuns(program, runtime string, delays ...time.Duration) {
	label := "interrupted=" + newID()
	for _, delay := range delays {
		cmd := r.command(program, "run", "-d", "--label", label, "--runtime", runtime, busybox, "sleep", "100000")
		r.check(cmd.Start())
		r.within(20*time.Second, "the shim starts", func() bool { return findProcess(shimProgram) != 0 })
		time.Sleep(limit(delay))
		_ = cmd.Process.Signal(os.Interrupt) // It may have finished.
		_ = cmd.Wait()
		// A removal that came sooner would make the create fail by itself. Docker finishes a create first in any case.
		r.within(30*time.Second, "containerd has the task, or has given up on it", func() bool {
			return len(glob(bundle("*"))) == 0 || r.must("ctr", "task", "ls", "-q") != ""
		})
		r.within(30*time.Second, "the container is removed and its shim is gone", func() bool {
			ids := strings.Fields(r.must(program, "ps", "-aq", "--filter", "label="+label))
			if len(ids) > 0 {
				r.try(slices.Concat([]string{program, "rm", "-f"}, ids)...)
			}
			return len(ids) == 0 && findProcess(shimProgram) == 0
		})
	}
}

// There is no comparison with runc, which leaves cgroups and leases behind when its create is interrupted.
func TestInterruptedNerdctlRunLeavesNothing(t *testing.T) {
	onAgentvm(t).interruptRuns("nerdctl", agentvm, 20*time.Millisecond, 120*time.Millisecond)
}

func TestLongInterruptedNerdctlRunLeavesNothing(t *testing.T) {
	takesMinutes(t)
	r := onAgentvm(t)
	for delay := time.Duration(0); delay < 600*time.Millisecond; delay += 25 * time.Millisecond {
		r.interruptRuns("nerdctl", r.runtime, delay)
	}
	r.equal("what gc finds", r.gc("--dry-run"), "")
}

func TestDockerInterruptedRunLeavesNothing(t *testing.T) {
	r := onAgentvm(needsDocker(t))
	r.interruptRuns("docker", r.dockerRuntime(), 0, 120*time.Millisecond)
}

// Nobody deletes an exec whose client has disconnected, and Firecracker allows only 1,023 connections for all of a VM's streams.
func TestAbandonedExecKeepsNoConnection(t *testing.T) {
	r := onAgentvm(t)
	c := r.start()
	shim := r.sandbox(c.ID()).ShimPID
	sockets := func() int {
		return len(slices.DeleteFunc(glob(proc(shim, "fd/*")), func(fd string) bool { return !strings.HasPrefix(link(fd), "socket:") }))
	}
	c.sh("true")
	before := sockets()
	for range 4 {
		var output buffer
		p := c.add(cio.NewCreator(cio.WithStreams(strings.NewReader(""), &output, &output)), false, "true")
		r.check(p.Start(r.ctx))
		r.wait(p)
	}
	r.within(5*time.Second, "the execs' connections are closed", func() bool { return sockets() <= before })
}
