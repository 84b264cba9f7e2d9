package sandbox_test

import (
	"context"
	"errors"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/containerd/errdefs"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/agentvm/agentvm/internal/sandbox"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/test/fakevm"
)

func TestEventsOfAWholeLife(t *testing.T) {
	r := newRig(t)
	c := r.run(nil, fakevm.Sleep)
	r.equal("the exec's status", r.wait(c.exec("a", fakevm.Print, "", "3")), 3)
	r.check(c.Pause(r.ctx))
	r.check(c.Resume(r.ctx))
	b := c.exec("b", fakevm.Sleep)
	r.check(c.signal(syscall.SIGTERM))
	r.equal("the statuses", []uint32{r.wait(c.Init()), r.wait(b)}, "[143 137]")
	r.equal("what a stopped container holds", r.vm.Held(), "[jail]")
	r.equal("the record", c.record().Status, "stopped")
	r.check(c.Delete(r.ctx))
	r.equal("the events", c.history(), "created started exec-added:a started:a exited:a paused resumed exec-added:b started:b exited:b exited deleted")
	r.checkNothingLeft(c.Bundle())
}

// createSteps lists every step of a create with a block root.
func createSteps(t *testing.T) (steps []string) {
	r := newRig(t)
	var mu sync.Mutex
	r.vm.OnStep(func(step string) error {
		mu.Lock()
		defer mu.Unlock()
		steps = append(steps, step)
		return nil
	})
	r.plan("box", block, fakevm.Sleep).create()
	r.vm.OnStep(nil)
	r.equal("whether the steps reach the guest", steps[len(steps)-1], "Create")
	return steps
}

func TestCreateThatFailsAtAnyStepLeavesNothing(t *testing.T) {
	for _, step := range createSteps(t) {
		t.Run(step, func(t *testing.T) {
			r := newRig(t)
			r.failAt(step)
			c := r.plan("box", block, fakevm.Sleep)
			r.refused(c.tryCreate(r.ctx), errInjected.Error())
			r.equal("the events", c.history(), "")
			r.checkNothingLeft(c.config.Bundle)
		})
	}
}

func TestCreateThatIsDisturbedAtAnyStepLeavesNothing(t *testing.T) {
	for _, step := range createSteps(t) {
		for _, fault := range []string{"the client leaves", "the VMM dies"} {
			t.Run(fault+" at "+step, func(t *testing.T) {
				r := newRig(t)
				ctx, leave := context.WithCancel(r.ctx)
				defer leave()
				r.vm.OnStep(func(s string) error {
					if s == step && fault == "the client leaves" {
						leave()
					} else if s == step {
						r.vm.KillVMM()
					}
					return nil
				})
				c := r.plan("box", block, fakevm.Sleep)
				if c.tryCreate(ctx) == nil {
					r.check(c.Delete(ctx))
				}
				r.checkNothingLeft(c.config.Bundle)
			})
		}
	}
}

func TestBadInputIsRefusedBeforeAnythingIsTaken(t *testing.T) {
	for reason, a := range map[string]annotations{
		`the nearest is "io.agentvm.rootfs"`: {"io.agentvm.rotfs": "block"},
		"a shared root has no disk":          {settings.DiskSizeAnnotation: "1Gi", settings.RootfsAnnotation: settings.SharedRoot},
		`io.agentvm.template="absent"`:       {settings.TemplateAnnotation: "absent"},
	} {
		r := newRig(t)
		r.failAt("jail")
		c := r.plan("box", a, fakevm.Sleep)
		r.refused(c.tryCreate(r.ctx), reason)
		r.checkNothingLeft(c.config.Bundle)
	}
}

func TestPoststopFollowsAFailedHook(t *testing.T) {
	failing := []specs.Hook{{Path: "/bin/sh", Args: []string{"sh", "-c", "echo no lease left >&2; exit 1"}}}
	for name, hooks := range map[string]specs.Hooks{"createRuntime": {CreateRuntime: failing}, "poststart": {Poststart: failing}} {
		r := newRig(t)
		c, mark := r.plan("box", nil, fakevm.Sleep), t.TempDir()+"/poststop"
		hooks.Poststop = []specs.Hook{{Path: "/bin/sh", Args: []string{"sh", "-c", ": >" + mark}}}
		c.config.Spec.Hooks = &hooks
		err := c.tryCreate(r.ctx)
		if err == nil {
			err = c.Init().Start(r.ctx)
			r.equal("the status after a failed start", r.wait(c.Init()), 137)
			r.check(c.Delete(r.ctx))
		}
		r.refused(err, name+" hook #0 (/bin/sh): exit status 1: no lease left")
		_, err = os.Stat(mark)
		r.check(err)
		r.checkNothingLeft(c.config.Bundle)
	}
}

func TestExitIsReportedAfterTheOutput(t *testing.T) {
	r, text := newRig(t), strings.Repeat("x", 300<<10) // more than a pipe holds
	c := r.run(nil, fakevm.Print, text, "7")
	time.Sleep(100 * time.Millisecond)
	r.equal("the status while the client has not read", c.Init().State().Status, sandbox.Running)
	r.equal("the length of the output", len(c.output.text()), len(text))
	r.equal("the status", r.wait(c.Init()), 7)
	r.equal("whether it was interrupted", c.Init().State().Interrupted, false)
}

func TestKillOutlastsAClientThatDoesNotRead(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	c := r.run(nil, fakevm.Print, strings.Repeat("x", 300<<10), "7")
	r.check(c.signal(syscall.SIGKILL))
	r.equal("the status", r.wait(c.Init()), 7)
	r.equal("whether it was interrupted", c.Init().State().Interrupted, true)
}

func TestADeadlineReplacesTheLifetime(t *testing.T) {
	r := newRig(t)
	c := r.plan("box", annotations{settings.MaxLifetimeAnnotation: "1h"}, fakevm.Sleep)
	c.config.Deadline = time.Now()
	r.equal("the status", r.wait(c.create().start().Init()), 128+int(syscall.SIGTERM))
}

func TestTheCallerIsToldOfASuspend(t *testing.T) {
	r, told := newRig(t), make(chan bool, 1)
	c := r.plan("box", nil, fakevm.Sleep)
	c.config.AfterSuspend = func() { told <- true }
	c.create().start().suspend()
	r.eventually("AfterSuspend has been called", func() bool { return len(told) == 1 })
}

func TestLossOfTheVMEndsEveryProcessWithTheReason(t *testing.T) {
	for reason, fault := range map[string]func(*fakevm.Platform){
		"the VMM was ended by signal 9 (killed)":            (*fakevm.Platform).KillVMM,
		"the file server died":                              (*fakevm.Platform).KillFileServer,
		"the host's out-of-memory killer ended the sandbox": func(p *fakevm.Platform) { p.OOM.Store(true); p.KillVMM() },
	} {
		r := newRig(t)
		c := r.run(nil, fakevm.Sleep)
		exec, execOutput, err := c.tryExec("a", fakevm.Sleep)
		r.check(err)
		r.eventually("both outputs of both processes are connected", func() bool { return r.vm.Streams() == 4 })
		fault(r.vm)
		r.equal("the statuses", []uint32{r.wait(exec), r.wait(c.Init())}, "[137 137]")
		r.equal("the outputs", execOutput.text()+c.output.text(), strings.Repeat("agentvm: "+reason+"\n", 2))
		r.equal("whether the client heard of a lack of memory", strings.Contains(c.history(), "oom"), r.vm.OOM.Load())
		r.check(c.Delete(r.ctx))
		r.checkNothingLeft(c.Bundle())
	}
}

func TestGuestThatIgnoresSIGKILLLosesItsVM(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	c := r.run(nil, fakevm.Sleep)
	r.failAt("Signal")
	r.check(c.signal(syscall.SIGKILL))
	r.equal("the status", r.wait(c.Init()), 137)
	r.equal("the output", c.output.text(), "agentvm: the guest ignored SIGKILL, so its VM was killed\n")
}

func TestSignalsToTheHostPIDAreRelayed(t *testing.T) {
	for sig, want := range map[syscall.Signal]uint32{syscall.SIGTERM: 143, syscall.SIGKILL: 137} {
		r := newRig(t)
		c := r.run(nil, fakevm.Sleep)
		r.vm.SignalAnchor(sig)
		r.equal("the status", r.wait(c.Init()), want)
	}
}

func TestExecsThatNeverRunAreNotWaitedFor(t *testing.T) {
	r := newRig(t)
	c := r.run(nil, fakevm.Sleep)
	missing, _, err := c.tryExec("a", "no-such-program")
	r.refused(err, "no-such-program: not found")
	r.equal("whether the guest's error passes for containerd's", errdefs.IsNotFound(err), false)
	r.equal("its status", r.wait(missing), 126)

	_, _, err = c.tryExec("a", fakevm.Sleep)
	r.equal("whether a taken ID is refused", errdefs.IsAlreadyExists(err), true)
	r.check(missing.Delete(r.ctx))
	unstarted, err := c.AddExec(r.ctx, "a", &specs.Process{Args: []string{fakevm.Sleep}}, new(output).open)
	r.check(err)
	r.check(unstarted.Delete(r.ctx))
	r.equal("the status of a deleted exec", r.wait(unstarted), 126)

	r.equal("the status under the same ID", r.wait(c.exec("a", fakevm.Print, "", "4")), 4)
	r.equal("the misuses of the VM", r.vm.Faults(), "[]")
}

func TestOverlappingDeletesReleaseOnce(t *testing.T) {
	r := newRig(t)
	c, results := r.plan("box", nil, fakevm.Sleep).create(), make(chan error)
	for range 2 {
		go func() { results <- c.Delete(r.ctx) }()
	}
	r.check(errors.Join(<-results, <-results))
	r.equal("the events", c.history(), "created exited deleted")
	r.checkNothingLeft(c.Bundle())
}

func TestUpdateStaysWithinTheVM(t *testing.T) {
	r := newRig(t)
	c := r.run(nil, fakevm.Sleep)
	limit := func(bytes int64) error {
		return c.Update(r.ctx, &specs.LinuxResources{Memory: &specs.LinuxMemory{Limit: &bytes}})
	}
	r.check(limit(100 << 20))
	r.refused(limit(1<<30), "a VM cannot grow")
}

func TestMaxLifetimeCountsThroughASuspend(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	c := r.run(annotations{settings.MaxLifetimeAnnotation: "2s"}, fakevm.Sleep)
	_ = c.Sandbox().Suspend(time.Time{}) // On a slow machine the limit comes first.
	r.equal("the status", r.wait(c.Init()), 143)
}

func TestRecoverReportsTheExitThatTheClientHeard(t *testing.T) {
	r := newRig(t)
	c := r.run(nil, fakevm.Print, "", "7")
	c.remove()
	c.LeaveExitInBundle()
	exit, err := sandbox.Recover(r.ctx, c.ID(), c.Bundle())
	r.check(err)
	r.equal("the exit", exit, c.Init().State().Exit)
}
