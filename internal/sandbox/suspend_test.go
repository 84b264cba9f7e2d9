package sandbox_test

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/agentvm/agentvm/internal/sandbox"
	"github.com/agentvm/agentvm/internal/sandbox/control"
	"github.com/agentvm/agentvm/internal/sandbox/inventory"
	"github.com/agentvm/agentvm/internal/sandbox/snapshot"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/rpc"
	"github.com/agentvm/agentvm/internal/sys/stored"
	"github.com/agentvm/agentvm/test/fakevm"
)

func template(name string) control.Template {
	return control.Template{Ref: stored.Ref{Name: name}, Replace: true}
}

func (c *container) awaitRecord(status string) {
	c.r.Helper()
	c.r.eventually("the record said "+status, func() bool { return c.record().Status == status })
}

func TestWhatWakesASuspendedSandbox(t *testing.T) {
	r := newRig(t)
	c := r.run(nil, fakevm.Sleep)
	for _, wake := range []func(){
		func() { r.wait(c.exec("a", fakevm.Print, "", "0")) },
		func() { r.check(c.Sandbox().Wake()) },
		func() { r.check(c.signal(syscall.SIGCONT)) },
		func() { r.check(c.Sandbox().Suspend(time.Now().Add(10 * time.Millisecond))) },
		r.vm.SendPacket,
	} {
		r.eventually("the sandbox stayed suspended", func() bool { // The end of an exec's output may wake it once more.
			c.suspend()
			time.Sleep(10 * time.Millisecond)
			return r.vm.VMMState() == fakevm.NoVMM
		})
		stats, err := c.Stats(r.ctx)
		r.check(err)
		r.equal("the statistics", stats.Files, "map[pids.current:1]")
		r.equal("the VMM, the record and the status", []any{r.vm.VMMState(), c.record().Status, c.Init().State().Status}, "[gone suspended running]")
		wake()
		c.awaitRecord("running")
	}
}

func TestFailedSuspendOrWakeLosesNothing(t *testing.T) {
	r := newRig(t)
	c := r.run(nil, fakevm.Sleep)
	for _, step := range []string{"Quiesce", "save"} {
		r.failAt(step)
		r.refused(c.Sandbox().Suspend(time.Time{}), errInjected.Error())
		r.equal("the VMM and the record", []any{r.vm.VMMState(), c.record().Status}, "[running running]")
	}
	r.failAt("restore")
	c.suspend()
	r.refused(c.Sandbox().Wake(), "wake the VM")
	r.equal("the record", c.record().Status, "suspended")
	r.failAt("")
	r.equal("the status of an exec", r.wait(c.exec("a", fakevm.Print, "", "3")), 3)
}

func TestWakeByTrafficIsTriedAgain(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	c, failed := r.run(nil, fakevm.Sleep), make(chan struct{})
	c.suspend()
	r.vm.OnStep(func(string) error {
		r.failAt("")
		close(failed)
		return errInjected
	})
	r.vm.SendPacket()
	<-failed
	c.awaitRecord("running")
}

func TestDetainHoldsAgainstTheGuestTrafficAndSaves(t *testing.T) {
	for step, vmm := range map[string]string{"no step": fakevm.NoVMM, "Quiesce": fakevm.StoppedVMM} {
		r := newRig(t)
		c := r.run(block, fakevm.Sleep)
		r.failAt(step)
		r.check(c.Sandbox().Detain())
		r.awaitVMM(vmm)
		r.equal("whether a save works", c.Sandbox().SaveTemplate(template("t")) == nil, vmm == fakevm.NoVMM)
		r.vm.SendPacket()
		time.Sleep(50 * time.Millisecond)
		r.awaitVMM(vmm)
		r.equal("the record", c.record().Status, "suspended")
		r.check(c.Sandbox().Wake())
		r.equal("the VMM and the record", []any{r.vm.VMMState(), c.record().Status}, "[running running]")
	}
}

func TestStoppingSandboxIsNeverSuspended(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	c := r.run(annotations{settings.IdleSuspendAnnotation: "1s", settings.RootfsAnnotation: settings.BlockRoot}, fakevm.Stubborn)
	r.check(c.signal(syscall.SIGTERM))
	r.check(c.Sandbox().SaveTemplate(template("t")))
	r.vm.OnStep(func(step string) error {
		if step == "Quiesce" {
			t.Error("a suspend began")
		}
		return nil
	})
	r.refused(c.Sandbox().Suspend(time.Time{}), "is stopping")
	r.refused(c.Sandbox().Detain(), "is stopping")
	time.Sleep(3 * time.Second)
}

func TestStopThatArrivesDuringASuspendUndoesIt(t *testing.T) {
	r := newRig(t)
	c, results := r.run(nil, fakevm.Stubborn), make(chan error)
	saving, proceed := r.blockAt("save")
	go func() { results <- c.Sandbox().Suspend(time.Time{}) }()
	<-saving
	go func() { results <- c.signal(syscall.SIGTERM) }()
	time.Sleep(20 * time.Millisecond)
	proceed()
	r.check(errors.Join(<-results, <-results))
	r.equal("the VMM", r.vm.VMMState(), fakevm.RunningVMM)
	r.refused(c.Sandbox().Suspend(time.Time{}), "is stopping")
}

func TestAmbiguousSignalDelaysASuspend(t *testing.T) {
	r := newRig(t)
	c := r.run(nil, fakevm.Sleep)
	r.check(c.signal(syscall.SIGUSR1))
	r.refused(c.Sandbox().Detain(), "may be its stop signal")
}

func TestOnlyAnIdleSandboxSuspendsItself(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.vm.Busy.Store(true)
	c := r.run(annotations{settings.IdleSuspendAnnotation: "1s"}, fakevm.Sleep)
	time.Sleep(2500 * time.Millisecond)
	r.equal("the record while it works", c.record().Status, "running")
	r.vm.Busy.Store(false)
	c.awaitRecord("suspended")
}

func TestCloneAdoptsTheSavedProcess(t *testing.T) {
	r := newRig(t)
	original := r.run(block, fakevm.Stubborn)
	r.check(original.Sandbox().SaveTemplate(template("t")))
	r.equal("the original's record", original.record().Status, "running")

	second := r.another()
	clone := second.plan("clone", annotations{settings.TemplateAnnotation: "t"}, "never-run")
	clone.config.Terminal = true
	r.refused(clone.tryCreate(r.ctx), "its process has no terminal")
	clone.config.Terminal = false
	record := clone.create().start().record()
	r.equal("the clone's boot and template", record.Boot+" "+record.Template, "clone t")
	clone.remove()
	r.equal("the original's status", original.Init().State().Status, sandbox.Running)

	// Started again, the clone runs its own command on its own disk.
	clone.r, clone.config.Platform = r.another(), &fakevm.Platform{}
	r.refused(clone.create().Init().Start(r.ctx), "never-run: not found")
}

func TestCheckpointThatExitsIsRestored(t *testing.T) {
	r := newRig(t)
	c, dir := r.run(nil, fakevm.Sleep), t.TempDir()
	r.refused(c.Sandbox().SaveTemplate(template("t")), "a template needs a native or a block root")
	r.failAt("restore") // Nothing may run after the snapshot.
	r.check(c.Checkpoint(r.ctx, dir, true))
	r.check(c.Delete(r.ctx))
	r.equal("the events", c.history(), "created started checkpointed exited deleted")

	restored := r.another().plan("box", nil, "never-run")
	restored.config.Checkpoint = dir
	r.equal("the boot", restored.create().start().record().Boot, "restored")
	r.check(restored.signal(syscall.SIGTERM))
	r.equal("the status", r.wait(restored.Init()), 143)
}

func TestStoredMemoryOutlastsTheSandboxButNotAWake(t *testing.T) {
	r := newRig(t)
	persistent := snapshot.PersistentOf(r.node, "test", "box")
	r.check(os.MkdirAll(persistent.Dir, 0o700))
	c := r.run(block, fakevm.Sleep)
	c.suspend()
	r.check(c.Sandbox().Wake())
	r.equal("whether a woken sandbox has stored memory", persistent.HasMemory(), false)

	c.suspend()
	r.failAt("restore")
	r.check(c.signal(syscall.SIGINT))
	r.refused(c.Sandbox().Suspend(time.Time{}), "is stopping")
	r.check(c.signal(syscall.SIGTERM)) // as a node that shuts down does
	c.remove()
	r.equal("whether the memory is stored", persistent.HasMemory(), true)

	next := r.another()
	c.r, c.config.Platform = next, next.vm
	next.failAt("Adopt")
	r.refused(c.tryCreate(r.ctx), errInjected.Error())
	r.equal("whether a failed resume kept the memory", persistent.HasMemory(), true)
	c.config.Platform = &fakevm.Platform{}
	r.equal("the boot", c.create().start().record().Boot, "restored")
	r.equal("whether a resumed sandbox has stored memory", persistent.HasMemory(), false)
}

func TestControlSocketCarriesCommandsAndErrorClasses(t *testing.T) {
	r := newRig(t)
	persistent := snapshot.PersistentOf(r.node, "test", "box")
	r.check(os.MkdirAll(persistent.Dir, 0o700))
	c := r.run(block, fakevm.Sleep)
	record := c.record()
	call := func(_ rpc.Nothing, err error) error { return err }

	notes, err := control.Call(r.ctx, record, control.SetPolicy, "strict")
	r.check(err)
	r.equal("the notes and the policy", append(notes, c.record().Policy), "[a note on strict strict]")

	done, err := persistent.Use()
	r.check(err)
	err = call(control.Call(r.ctx, record, control.Suspend, time.Time{}))
	done()
	r.equal("the refusal of a suspend", []any{errors.Is(err, control.ErrInUse), err}, []any{true, snapshot.ErrInUse})

	r.failAt("Quiesce")
	err = call(control.Call(r.ctx, record, control.SaveTemplate, template("t")))
	r.equal("the refusal of a save", []any{errors.Is(err, control.ErrGuestRefused), err}, []any{true, errInjected})

	saving, proceed := r.blockAt("save")
	ctx, leave := context.WithCancel(r.ctx)
	go func() { <-saving; leave() }()
	r.equal("the error of a caller that left", call(control.Call(ctx, record, control.Suspend, time.Time{})), context.Canceled)
	proceed()
	c.awaitRecord("suspended")
	r.check(call(control.Call(r.ctx, record, control.Resume, rpc.Nothing{})))

	older := record
	older.Users = 0
	r.refused(call(control.Call(r.ctx, older, control.Resume, rpc.Nothing{})), "an older release started it")

	c.remove()
	left, _ := filepath.Glob(inventory.ControlSocket(record.Path))
	r.equal("the socket after the delete", left, "[]")
}
