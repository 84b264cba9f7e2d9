//go:build e2e

package e2e

import (
	"fmt"
	"io"
	"math"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	eventtypes "github.com/containerd/containerd/api/events"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/errdefs"
	"github.com/containerd/typeurl/v2"

	"github.com/agentvm/agentvm/internal/sandbox/control"
	"github.com/agentvm/agentvm/internal/sandbox/inventory"
	"github.com/agentvm/agentvm/internal/sys/rpc"
)

func TestHostileGuestIsNotBelieved(t *testing.T) {
	s := newHostileRig(t)
	g := s.hostile()

	g.act("refuse-execs")
	err := g.add(cio.NullIO, false, "read").Start(s.ctx)
	s.isText("the error", fmt.Sprint(err))
	s.equal("whether it passes for containerd's own", errdefs.IsNotFound(err), false)

	g.act("forge-stats")
	if m := g.metrics().Memory; m.Usage != 42 || m.UsageLimit > 256<<20 {
		s.Errorf("the forged statistics came out as %v", m)
	}
	g.act("bloat-stats")
	_, err = g.Metrics(s.ctx)
	s.equal("whether 4 MiB of statistics are refused", err != nil, true)
	s.contains("containerd's log", read(envDir+"/containerd.log"), "answer is too long to read")

	for _, how := range []string{"oversized", "out-of-order", "after-eof", "false-ack", "unknown", "beyond-window"} {
		unread, stderr := io.Pipe()
		var stdout buffer
		p := g.add(into(&stdout, stderr), false, "break-stream", how)
		s.check(p.Start(s.ctx))
		s.within(10*time.Second, "the host closes a stream that is "+how, func() bool { return stdout.String() == "closed" })
		go io.Copy(io.Discard, unread) //nolint:errcheck // It ends with the pipe.
		s.equal("the status", s.wait(p), 0)
		_, err := p.Delete(s.ctx)
		s.check(err)
		s.check(unread.Close())
	}

	const ooms = 10
	events, _ := client.Subscribe(s.ctx, `topic=="/tasks/oom"`)
	g.act("read") // The subscription begins meanwhile.
	g.act("forge-ooms", s.neighbour.ID(), ooms)
	var times []time.Time
	for range ooms {
		select {
		case envelope := <-events:
			var event eventtypes.TaskOOM
			s.check(typeurl.UnmarshalTo(envelope.Event, &event))
			s.equal("the container in the event", event.ContainerID, g.ID())
			times = append(times, envelope.Timestamp)
		case <-s.ctx.Done():
			s.Fatalf("only %d events came", len(times))
		}
	}
	if took := times[ooms-1].Sub(times[0]); took < (ooms-1)*100*time.Millisecond {
		s.Errorf("%d events came in %s", ooms, took)
	}

	vmmPID := s.sandbox(g.ID()).VMMPID
	g.begin("forge-exit", "4242", "0")
	s.equal("the forged status", s.wait(g), 255)
	s.equal("whether a guest that claims an exit runs on", exists(proc(vmmPID, "")), false)
	s.remove(g)
}

func TestHostileGuestThatBreaksTheProtocolIsEnded(t *testing.T) {
	s := newHostileRig(t)
	reasons := map[string]string{
		"oversized-answer":  "the guest sent an answer that is too long",
		"unasked-answers":   "the guest sent an answer to no call",
		"hang-up":           "the guest's agent broke its connection",
		"oversized-request": "the file server failed",
		"second-init":       "INIT must be the first request",
		"last-words":        "the VMM exited",
	}
	guests, tasks := map[string]*guest{}, map[string]*task{}
	// Only the host opens connections. Firecracker refuses the guest's, and the serial port cannot open any.
	caller := s.hostile()
	if tasks["call-the-host"] = caller.task; vmm == "qemu" {
		caller.begin("call-the-host", "2000")
		guests["call-the-host"] = caller
	} else {
		s.equal("its connections", caller.act("call-the-host", scaled(2000)), "allowed [], refused with ECONNRESET")
	}
	for act := range reasons {
		guests[act] = s.hostile()
		guests[act].begin(act)
		tasks[act] = guests[act].task
	}
	reasons["call-the-host"] = reasons["hang-up"]
	for act, g := range guests {
		s.equal("the status after "+act, s.wait(g), 137)
		s.within(time.Second, "a reason is given for "+act, func() bool { return g.stderr.String() != "" })
		s.contains("the reason after "+act, g.stderr.String(), "agentvm: ", reasons[act])
	}
	s.isText("the console's last line", guests["last-words"].stderr.String())
	s.isText("containerd's log", read(envDir+"/containerd.log"))
	s.removeInTime(s.pace, tasks)
}

// endless acts as a client's endless stdin, or as a stdout that the client has stopped reading.
type endless struct {
	moved atomic.Int64
	stop  <-chan struct{}
}

func (e *endless) Read(p []byte) (int, error) { e.moved.Add(int64(len(p))); return len(p), nil }

func (e *endless) Write(p []byte) (int, error) {
	if e.moved.Add(int64(len(p))) > 1<<20 {
		<-e.stop
		return 0, io.ErrClosedPipe
	}
	return len(p), nil
}

func TestHostileGuestCannotOutstayItsWelcome(t *testing.T) {
	s := newHostileRig(t)
	// The guest gets SIGTERM at the end of its lifetime and SIGKILL 10 s later, and then has 5 s to obey.
	const lifetime = 2 * time.Second
	overdue := s.hostile(annotate("max-lifetime", lifetime.String()))
	began := time.Now()
	overdue.act("ignore-signals")

	tasks := map[string]*task{}
	// Each guest gets endless input.
	after := func(act ...string) (*guest, *endless) {
		g, input, said := s.hostile(), &endless{}, &buffer{}
		s.check(g.add(cio.NewCreator(cio.WithStreams(input, said, said)), false, act...).Start(s.ctx))
		s.within(10*time.Second, act[0]+" has begun", func() bool { return said.String() == "done" })
		tasks[act[0]] = g.task
		return g, input
	}
	silent, _ := after("silence")
	half, _ := after("half-an-answer")
	after("forge-exit", "0", fmt.Sprint(math.MaxInt64)) // The promised output never comes.
	stalling, _ := after("stall-execs")
	stalling.stall("read")
	deaf, input := after("stop-reading")
	s.within(10*time.Second, "the input has backed up", func() bool { return input.moved.Load() > 512<<10 })
	deaf.stall("read")

	stop := make(chan struct{})
	defer close(stop)
	output := &endless{stop: stop}
	loud := s.prepare(into(output, output))
	s.check(loud.Start(s.ctx))
	loud.act("flood-output")
	s.within(10*time.Second, "the client has had enough", func() bool { return output.moved.Load() > 1<<20 })
	tasks["flood-output"] = loud.task

	s.removeInTime(s.pace, tasks)
	for _, g := range []*guest{silent, half, deaf} {
		s.contains("containerd's log", read(envDir+"/containerd.log"), `ignored SIGKILL, so its VM was killed" id=`+g.ID()+" ")
	}

	exits, err := overdue.Wait(s.ctx)
	s.check(err)
	exit := <-exits
	s.equal("the status past its max-lifetime", exit.ExitCode(), uint32(137))
	if lived := exit.ExitTime().Sub(began); lived < 10*time.Second || lived > lifetime+10*time.Second+time.Duration(s.pace)*10*time.Second {
		s.Errorf("it lived for %s", lived)
	}
	s.within(time.Second, "it is told why", func() bool { return strings.Contains(overdue.stderr.String(), "ignored SIGKILL") })
	s.remove(overdue)
}

// stall starts an exec that the guest will not answer, and returns once the shim has begun to connect it.
func (g *guest) stall(act string) {
	g.r.Helper()
	p, descriptors := g.add(into(io.Discard, io.Discard), false, act), proc(g.r.sandbox(g.ID()).ShimPID, "fd")
	before := countEntries(descriptors)
	go p.Start(g.r.ctx) //nolint:errcheck // It fails when the VM ends.
	g.r.within(5*time.Second, "the shim has called the guest", func() bool { return countEntries(descriptors) > before })
}

// halted reports whether the container's VMM is gone or is kept from running by the host's kernel.
func (g *guest) halted() bool {
	pid := g.r.sandbox(g.ID()).VMMPID
	return pid == 0 || statusField(pid, "State") == "T"
}

// detain suspends the sandbox as the API does for a token on hold.
func (g *guest) detain() error {
	records, err := inventory.List(nodeSettings(g.r))
	g.r.check(err)
	record := records[slices.IndexFunc(records, func(r inventory.Record) bool { return r.ID == g.ID() })]
	_, err = control.Call(g.r.ctx, record, control.Detain, rpc.Nothing{})
	return err
}

func TestHostileGuestIsHeldByTheHost(t *testing.T) {
	s := newHostileRig(t)
	g := s.hostile()
	s.check(g.Pause(s.ctx))
	s.within(time.Second, "a guest that froze nothing is halted", g.halted)
	s.check(g.Resume(s.ctx))

	for _, act := range []string{"wake-itself", "refuse-suspend"} {
		g.act(act)
		for range 2 {
			s.check(g.detain())
			time.Sleep(limit(250 * time.Millisecond)) // A wake would have begun.
			s.equal("the status after "+act, s.sandbox(g.ID()).Status, "suspended")
			s.equal("whether it is halted after "+act, g.halted(), true)
			g.metrics()
		}
		s.equal("what it reads once it is used again", g.act("read"), "inside")
		s.equal("its status then", s.sandbox(g.ID()).Status, "running")
	}
	s.equal("whether the refusal is logged", strings.Contains(read(envDir+"/containerd.log"), "stopped in place"), true)
	s.check(g.detain())
	s.remove(g)
}
