//go:build e2e

package e2e

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/agentvm/agentvm/test/e2e/world"
)

const (
	// egressProber shows that its network works, and then keeps trying an address that its policy denies.
	egressProber = `trap 'exit 7' TERM; echo kept >/dev/shm/note; wget -qO /dev/null http://other.test/ && echo online
		while :; do nc -w1 ` + world.Bad + ` 9999 </dev/null 2>/dev/null; sleep 0.3 & wait; done`
	prisonerStatus = 7
)

// scene is a container that is driven to one step of its lifecycle, and blocked there.
type scene struct {
	*rig
	world     *world.World
	container containerd.Container
	task      *task
	// output is a file, because a client closes its pipes when a call fails.
	output string
	// gates is a directory with a file for each hook that must block.
	gates string
	// release unblocks the step, and pending receives the result of its call.
	release func()
	pending chan error
	// cancelCalls cancels the context of the calls that lead to the step. testCtx is not cancelled with it.
	cancelCalls context.CancelFunc
	testCtx     context.Context
}

func (r *rig) newScene(options ...oci.SpecOpts) *scene {
	s := &scene{rig: r, world: r.startWorld(), gates: r.TempDir(), release: func() {}}
	gate := func(name string) []specs.Hook {
		return []specs.Hook{{Path: "/bin/sh", Args: []string{"sh", "-c", `touch $0.reached; while [ -e $0 ]; do sleep 0.05; done`, s.gates + "/" + name}}}
	}
	// With a credential, the gateway runs from the create on.
	s.container = r.container(busybox, append(options, script(egressProber), r.withCredential(s.world),
		bind(r.write(r.TempDir()+"/resolv.conf", "nameserver "+world.Resolver+"\n"), "/etc/resolv.conf"),
		edit(func(spec *specs.Spec) {
			spec.Hooks = &specs.Hooks{CreateRuntime: gate("create"), Poststart: gate("start"), Poststop: gate("delete")}
		}))...)
	r.Cleanup(func() { s.release() })
	return s
}

func (s *scene) newOutput() cio.Creator {
	s.output = filepath.Join(s.gates, newID())
	return cio.LogFile(s.output)
}

// begin makes the step's call in the background.
func (s *scene) begin(call func() error) {
	s.pending = make(chan error, 1)
	go func() { s.pending <- call() }()
}

// inHook blocks a call inside its OCI hook.
func (s *scene) inHook(name string, call func() error) {
	gate := s.write(s.gates+"/"+name, "")
	s.release = func() { _ = os.Remove(gate) }
	s.begin(call)
	s.within(20*time.Second, "the hook runs", func() bool { return exists(gate + ".reached") })
}

// stopVMM stops the VMM with SIGSTOP, which blocks every call that needs the guest.
func (s *scene) stopVMM(pid int) {
	if pid == 0 {
		s.Fatal("there is no VMM")
	}
	process, err := os.FindProcess(pid)
	s.check(err)
	_ = process.Signal(syscall.SIGSTOP) // A VMM that was saving may have exited.
	s.release = func() { _ = process.Signal(syscall.SIGCONT) }
}

// inGuest blocks a call at the point where it waits for the guest.
func (s *scene) inGuest(call func() error) {
	s.stopVMM(findVMM())
	s.begin(call)
	time.Sleep(limit(100 * time.Millisecond))
}

// asSoonAs polls rapidly, to catch a condition that holds only briefly.
func (s *scene) asSoonAs(what string, met func() bool) {
	for end := time.Now().Add(limit(20 * time.Second)); !met(); time.Sleep(limit(100 * time.Microsecond)) {
		if time.Now().After(end) {
			s.Fatal("it never happened:", what)
		}
	}
}

func (s *scene) inSnapshot(call func() error) {
	pid := findVMM()
	s.begin(call)
	s.asSoonAs("a snapshot is begun", func() bool { return len(glob("/var/lib/agentvm/jails/*/vm/suspended")) > 0 || len(s.pending) > 0 })
	s.stopVMM(pid)
}

func (s *scene) inNewVMM(call func() error) {
	s.begin(call)
	var pid int
	s.asSoonAs("a VMM starts", func() bool { pid = findVMM(); return pid != 0 })
	s.stopVMM(pid)
}

func (s *scene) agentvm(args ...string) func() error {
	return func() error {
		if output, err := s.command(append([]string{"agentvm"}, args...)...).CombinedOutput(); err != nil {
			return errors.Join(err, errors.New(string(output)))
		}
		return nil
	}
}

// createCall returns a call that creates the task. Use adopt to get the task afterwards.
func (s *scene) createCall() func() error {
	output := s.newOutput()
	return func() error {
		_, err := s.container.NewTask(s.ctx, output)
		return err
	}
}

// adopt finds the container's task, and reports whether it has one.
func (s *scene) adopt() bool {
	t, err := s.container.Task(s.ctx, nil)
	if err != nil {
		return false
	}
	spec, err := s.container.Spec(s.ctx)
	s.check(err)
	s.task = &task{t, s.rig, spec}
	return true
}

func (s *scene) connect() {
	_ = s.try("ip", "link", "del", "e2e0") // An earlier task's namespace may not have gone yet.
	s.wire(proc(int(s.task.Pid()), "ns/net"))
}

func (s *scene) toCreated() {
	s.task = s.create(s.container, s.newOutput())
	s.connect()
}

func (s *scene) startCall() error { return s.task.Start(s.ctx) }

func (s *scene) awaitOnline() {
	s.Helper()
	s.within(20*time.Second, "the workload is online", func() bool { return strings.Contains(read(s.output), "online") })
}

func (s *scene) toRunning() {
	s.toCreated()
	s.check(s.startCall())
	s.awaitOnline()
}

func (s *scene) toSuspended() {
	s.toRunning()
	s.check(s.agentvm("suspend", s.container.ID())())
}

func (s *scene) toExited() {
	s.toRunning()
	s.task.kill(syscall.SIGTERM)
	s.equal("the status", s.wait(s.task), prisonerStatus)
}

// step is a moment in a container's life.
type step struct {
	name  string
	reach func(*scene)
	// lacks names the host processes that do not exist at this step.
	lacks string
	// vmmIsSpare is true where the VMM has just started or is about to exit, so the container may survive its death.
	vmmIsSpare bool
	// exited is true once the workload has ended by itself.
	exited  bool
	options []oci.SpecOpts
}

var steps = []step{
	{name: "restoring", vmmIsSpare: true, lacks: "gateway", reach: func(s *scene) {
		gate := s.write(s.gates+"/create", "")
		s.inNewVMM(s.createCall())
		continueVMM := s.release
		s.release = func() { continueVMM(); _ = os.Remove(gate) }
		s.within(20*time.Second, "the hook runs", func() bool { return exists(gate + ".reached") })
	}},
	{name: "creating", vmmIsSpare: true, reach: func(s *scene) {
		s.inHook("create", s.createCall())
		s.within(20*time.Second, "the VMM runs", func() bool { return findVMM() != 0 })
		time.Sleep(limit(300 * time.Millisecond))
		openGate := s.release
		s.stopVMM(findVMM())
		openGate()
		s.within(20*time.Second, "the gateway runs", func() bool { return findProcess("/agentvm-gateway") != 0 })
		time.Sleep(limit(100 * time.Millisecond))
	}},
	{name: "created", reach: (*scene).toCreated},
	{name: "starting", reach: func(s *scene) { s.toCreated(); s.inGuest(s.startCall) }},
	{name: "poststart", reach: func(s *scene) { s.toCreated(); s.inHook("start", s.startCall) }},
	{name: "running", reach: (*scene).toRunning},
	{name: "exec", reach: func(s *scene) {
		s.toRunning()
		p := s.task.add(cio.NullIO, false, "true")
		s.inGuest(func() error { return p.Start(s.ctx) })
	}},
	{name: "pausing", reach: func(s *scene) { s.toRunning(); s.inGuest(func() error { return s.task.Pause(s.ctx) }) }},
	{name: "paused", reach: func(s *scene) { s.toRunning(); s.check(s.task.Pause(s.ctx)) }},
	{name: "freezing", reach: func(s *scene) { s.toRunning(); s.inGuest(s.agentvm("suspend", s.container.ID())) }},
	{name: "suspending", vmmIsSpare: true, reach: func(s *scene) { s.toRunning(); s.inSnapshot(s.agentvm("suspend", s.container.ID())) }},
	{name: "suspended", lacks: "VMM", reach: (*scene).toSuspended},
	{name: "waking", vmmIsSpare: true, reach: func(s *scene) { s.toSuspended(); s.inNewVMM(s.agentvm("resume", s.container.ID())) }},
	{name: "checkpoint", vmmIsSpare: true, reach: func(s *scene) {
		s.toRunning()
		dir := s.TempDir()
		s.inSnapshot(func() error {
			_, err := s.task.Checkpoint(s.ctx, containerd.WithCheckpointImagePath(dir))
			return err
		})
	}},
	{name: "saving", vmmIsSpare: true, options: []oci.SpecOpts{withBlockRoot}, reach: func(s *scene) {
		s.toRunning()
		name := newID()
		s.undo("agentvm", "template", "rm", name)
		s.inSnapshot(s.agentvm("template", "save", s.container.ID(), name))
	}},
	{name: "signalling", reach: func(s *scene) {
		s.toRunning()
		s.inGuest(func() error { return s.task.Kill(s.ctx, syscall.SIGCONT) })
	}},
	{name: "exited", exited: true, lacks: "VMM gateway", reach: (*scene).toExited},
	{name: "deleting", exited: true, lacks: "VMM gateway file-server", reach: func(s *scene) {
		s.toExited()
		s.inHook("delete", func() error {
			_, err := s.task.Delete(s.ctx)
			return err
		})
	}},
}
