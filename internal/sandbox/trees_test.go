package sandbox_test

import (
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/agentvm/agentvm/internal/sandbox"
	"github.com/agentvm/agentvm/rootfs/share"
	"github.com/agentvm/agentvm/test/fakevm"
)

// callsDuring lists those of the named calls that the guest gets while do runs.
func (r *rig) callsDuring(do func(), names ...string) string {
	var mu sync.Mutex
	var calls []string
	r.vm.OnStep(func(step string) error {
		mu.Lock()
		defer mu.Unlock()
		if slices.Contains(names, step) {
			calls = append(calls, step)
		}
		return nil
	})
	defer r.vm.OnStep(nil)
	do()
	mu.Lock()
	defer mu.Unlock()
	return strings.Join(calls, " ")
}

func TestFailedWriteBackFailsAPauseAndLeavesTheContainerRunning(t *testing.T) {
	r := newRig(t)
	c := r.run(native, fakevm.Sleep)
	r.vm.SetLayerStatus(share.LayerStatus{Failure: "write /\x1b[2Jbig: no space left on device"})
	var err error
	r.equal("the calls", r.callsDuring(func() { err = c.Pause(r.ctx) }, "Freeze", "Sync"), "Freeze Sync Freeze")
	r.refused(err, "big: no space left on device")
	r.equal("whether the guest's name brought an escape character", strings.Contains(err.Error(), "\x1b"), false)
	r.equal("the status", c.Init().State().Status, sandbox.Running)
	r.equal("the VMM", r.vm.VMMState(), fakevm.RunningVMM)
	r.equal("the events", c.history(), "created started")

	r.vm.SetLayerStatus(share.LayerStatus{})
	r.equal("the calls once there is room", r.callsDuring(func() { r.check(c.Pause(r.ctx)) }, "Freeze", "Sync"), "Freeze Sync")
	r.awaitVMM(fakevm.StoppedVMM)
}

func TestGuestCannotRefuseAPauseByFailingItsWriteBack(t *testing.T) {
	r := newRig(t)
	c := r.run(native, fakevm.Sleep)
	r.failAt("Sync")
	r.check(c.Pause(r.ctx))
	r.awaitVMM(fakevm.StoppedVMM)
}

func TestHostChangesAreSentBeforeTheWorkloadCanLookForThem(t *testing.T) {
	r := newRig(t)
	c := r.plan("box", native, fakevm.Sleep).create()
	copyIn := func() { r.vm.SetLayerStatus(share.LayerStatus{Pending: true}) }
	calls := func(do func()) string { return r.callsDuring(do, "Sync", "Start", "Exec", "Signal", "Freeze") }
	copyIn()
	r.equal("a start", calls(func() { c.start() }), "Sync Start")
	r.equal("an exec with nothing to send", calls(func() { c.exec("a", fakevm.Sleep) }), "Exec")
	copyIn()
	r.equal("an exec", calls(func() { c.exec("b", fakevm.Sleep) }), "Sync Exec")
	copyIn()
	r.equal("a signal", calls(func() { r.check(c.signal(syscall.SIGHUP)) }), "Sync Signal")
	r.check(c.Pause(r.ctx))
	copyIn()
	r.equal("a resume", calls(func() { r.check(c.Resume(r.ctx)) }), "Sync Freeze")

	// The workload may have to make room for the host's files.
	copyIn()
	r.failAt("Sync")
	r.equal("an exec whose guest cannot take the files", r.wait(c.exec("c", fakevm.Print, "", "3")), 3)
	r.equal("a kill", calls(func() { r.check(c.signal(syscall.SIGKILL)) }), "Signal")
	r.equal("the misuses of the VM", r.vm.Faults(), "[]")
}

func TestNextStartKnowsWhetherTheHostGotEveryFile(t *testing.T) {
	for name, test := range map[string]struct {
		stop func(*container)
		want share.Winner
	}{
		"a clean stop": {func(*container) {}, share.HostWins},
		"a full disk":  {func(c *container) { c.r.vm.SetLayerStatus(share.LayerStatus{Failure: "write"}) }, share.NewerWins},
		"a dead VMM":   {func(c *container) { c.r.vm.KillVMM() }, share.NewerWins},
	} {
		r := newRig(t)
		c := r.run(native, fakevm.Sleep)
		test.stop(c)
		c.remove()
		c.r = r.another()
		c.config.Platform = c.r.vm
		c.create()
		r.equal("the winner after "+name, c.r.vm.Layers()[0].Basis.Winner, test.want)
	}
}
