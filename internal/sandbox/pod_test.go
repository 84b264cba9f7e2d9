package sandbox_test

import (
	"syscall"
	"testing"
	"time"

	"github.com/agentvm/agentvm/internal/policy"
	"github.com/agentvm/agentvm/internal/sandbox"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/test/fakevm"
)

func TestPodOutlivesItsContainersAndTheyEndWithIt(t *testing.T) {
	r := newRig(t)
	pod := r.runPod(block)
	for range 10 { // more than there are slots
		pod.join("job", fakevm.Sleep).remove()
	}
	web := pod.join("web", fakevm.Sleep)
	r.check(web.Pause(r.ctx))
	r.equal("the VMM while one container is paused", r.vm.VMMState(), fakevm.RunningVMM)
	r.equal("the pod's status", pod.Init().State().Status, sandbox.Running)

	r.check(pod.signal(syscall.SIGKILL))
	r.equal("the statuses", []uint32{r.wait(pod.Init()), r.wait(web.Init())}, "[137 137]")
	_, err := pod.tryJoin("late", nil, fakevm.Sleep)
	r.refused(err, "the pod has stopped")
	web.remove()
	pod.remove()
	r.checkNothingLeft(web.Bundle())
}

func TestFailedJoinLeavesThePodUsable(t *testing.T) {
	r := newRig(t)
	pod := r.runPod(block)
	before := r.vm.Held()
	for _, step := range []string{"anchor", "make disk", "provide", "share", "attach disk", "Create"} {
		r.failAt(step)
		_, err := pod.tryJoin("web", nil, fakevm.Sleep)
		r.refused(err, errInjected.Error())
		r.equal("what is held after a failure at "+step, r.vm.Held(), before)
	}
	r.failAt("")
	r.equal("the status of a later container", r.wait(pod.join("web", fakevm.Print, "", "5").Init()), 5)
}

func TestContainerCannotDifferFromItsPod(t *testing.T) {
	r := newRig(t)
	pod := r.runPod(annotations{settings.RootfsAnnotation: settings.SharedRoot})
	_, err := pod.tryJoin("web", annotations{policy.PolicyAnnotation: "open"}, fakevm.Sleep)
	r.refused(err, "is not what the pod was created with")
	_, err = pod.tryJoin("web", block, fakevm.Sleep)
	r.refused(err, "the pod must have it too")
	r.refused(pod.Checkpoint(r.ctx, t.TempDir(), false), "has no checkpoints")

	_, err = r.another().run(nil, fakevm.Sleep).tryJoin("web", nil, fakevm.Sleep)
	r.refused(err, "which is not a pod")
}

func TestPodCanBeSuspendedOnceItsStoppingContainerHasEnded(t *testing.T) {
	r := newRig(t)
	pod := r.runPod(nil)
	web := pod.join("web", fakevm.Stubborn)
	r.check(web.signal(syscall.SIGTERM))
	r.refused(pod.Sandbox().Suspend(time.Time{}), "is stopping")
	r.check(web.signal(syscall.SIGKILL))
	r.wait(web.Init())
	pod.suspend()
	r.equal("the VMM", r.vm.VMMState(), fakevm.NoVMM)
}

func TestPodsContainersShareOneLifetime(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	pod := r.runPod(annotations{settings.MaxLifetimeAnnotation: "1s"})
	r.equal("the first container's status", r.wait(pod.join("web", fakevm.Sleep).Init()), 143)
	next, err := pod.tryJoin("again", annotations{settings.MaxLifetimeAnnotation: "1h"}, fakevm.Sleep)
	r.check(err)
	r.equal("the next container's status", r.wait(next.start().Init()), 143)
}
