package sandbox_test

import (
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/agentvm/agentvm/internal/sandbox"
	"github.com/agentvm/agentvm/test/fakevm"
)

var seeds = flag.Int("seeds", 60, "how many random orders each property test tries")

// model is what a container should be after some operations.
type model struct {
	status           sandbox.Status
	asleep, stopping bool
}

func (m *model) is(statuses ...sandbox.Status) bool { return slices.Contains(statuses, m.status) }

// to makes a change of status that needs the guest, if the present status is among from.
func (m *model) to(next sandbox.Status, from ...sandbox.Status) bool {
	allowed := m.is(from...)
	if allowed {
		m.status, m.asleep = next, false
	}
	return allowed
}

// operation is something that a client or the world does. predict updates the model, and says whether run should succeed.
type operation struct {
	name    string
	weight  int
	run     func(ctx context.Context, c *container, id string) error
	predict func(*model) bool
}

const (
	created = sandbox.Created
	running = sandbox.Running
	paused  = sandbox.Paused
	stopped = sandbox.Stopped
)

func addAndStart(ctx context.Context, c *container, id string, leave bool, args ...string) error {
	out := &output{}
	p, err := c.AddExec(ctx, id, &specs.Process{Args: args}, out.open)
	if err != nil {
		return err
	}
	if leave {
		_ = out.reader.Close()
	}
	return p.Start(ctx)
}

var operations = []operation{
	{"start", 6, func(ctx context.Context, c *container, _ string) error { return c.Init().Start(ctx) },
		func(m *model) bool { return m.to(running, created) }},
	{"exec", 4, func(ctx context.Context, c *container, id string) error {
		return addAndStart(ctx, c, id, false, fakevm.Sleep)
	},
		func(m *model) bool { return m.to(m.status, created, running) }},
	{"exec by a client that has left", 2, func(ctx context.Context, c *container, id string) error {
		ctx, leave := context.WithCancel(ctx)
		leave()
		return addAndStart(ctx, c, id, true, fakevm.Sleep)
	}, func(m *model) bool { return m.to(m.status, created, running) }},
	{"pause", 3, func(ctx context.Context, c *container, _ string) error { return c.Pause(ctx) },
		func(m *model) bool { return m.to(paused, running) }},
	{"resume", 4, func(ctx context.Context, c *container, _ string) error { return c.Resume(ctx) },
		func(m *model) bool { return m.to(running, paused) }},
	{"suspend", 6, func(_ context.Context, c *container, _ string) error { return c.Sandbox().Suspend(time.Time{}) },
		func(m *model) bool {
			allowed := m.is(running, paused) && !m.stopping
			m.asleep = m.asleep || allowed
			return allowed
		}},
	{"wake", 2, func(_ context.Context, c *container, _ string) error { return c.Sandbox().Wake() },
		func(m *model) bool { return m.to(m.status, running, paused) }},
	{"save a template", 2, func(_ context.Context, c *container, _ string) error { return c.Sandbox().SaveTemplate(template("t")) },
		func(m *model) bool { return m.is(running, paused) }},
	{"checkpoint", 1, func(ctx context.Context, c *container, _ string) error {
		return c.Checkpoint(ctx, c.r.TempDir(), false)
	},
		func(m *model) bool { return m.is(running, paused) }},
	{"SIGTERM, which is ignored", 1, func(_ context.Context, c *container, _ string) error { return c.signal(syscall.SIGTERM) },
		func(m *model) bool {
			m.stopping = true
			return m.to(m.status, created, running, paused)
		}},
	{"SIGKILL", 1, func(_ context.Context, c *container, _ string) error { return c.signal(syscall.SIGKILL) },
		func(m *model) bool { return m.to(stopped, created, running, paused) }},
	{"the VMM dies", 1, func(_ context.Context, c *container, _ string) error { c.r.vm.KillVMM(); return nil },
		func(m *model) bool {
			if !m.asleep {
				m.status = stopped
			}
			return true
		}},
	{"delete", 1, func(ctx context.Context, c *container, _ string) error { return c.Delete(ctx) },
		func(m *model) bool { return m.to(stopped, created, stopped) }},
}

// overlapping are the further operations whose outcome depends on timing, so that the model cannot predict it.
var overlapping = []operation{
	{name: "short exec", weight: 4, run: func(ctx context.Context, c *container, id string) error {
		return addAndStart(ctx, c, id, false, fakevm.Print, "output", "0")
	}},
	{name: "packet", weight: 3, run: func(_ context.Context, c *container, _ string) error { c.r.vm.SendPacket(); return nil }},
	{name: "detain", weight: 2, run: func(_ context.Context, c *container, _ string) error { return c.Sandbox().Detain() }},
	{name: "stats", weight: 2, run: func(ctx context.Context, c *container, _ string) error { _, err := c.Stats(ctx); return err }},
}

func pick(random *rand.Rand, from []operation) operation {
	for {
		if op := from[random.IntN(len(from))]; random.IntN(6) < op.weight {
			return op
		}
	}
}

func forEachSeed(t *testing.T, test func(*container, *rand.Rand)) {
	for seed := range uint64(*seeds) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			r := newRig(t)
			c := r.plan("box", block, fakevm.Stubborn).create()
			test(c, rand.New(rand.NewPCG(seed, 0)))
			c.remove()
			c.checkHistory()
			r.checkNothingLeft(c.Bundle())
		})
	}
}

var validHistory = regexp.MustCompile(`^created( started( checkpointed| paused( checkpointed)* resumed)*( paused( checkpointed)*)?)? exited deleted$`)

// checkHistory holds the events of a deleted container to their order. Each exec that started has exited before the container.
func (c *container) checkHistory() {
	c.r.Helper()
	var own []string
	execs := map[string]string{}
	for event := range strings.FieldsSeq(c.history()) {
		kind, exec, isExec := strings.Cut(event, ":")
		if !isExec {
			own = append(own, kind)
		} else if execs[exec] += kind + " "; slices.Contains(own, "exited") {
			c.r.Errorf("%s came after the container's exit", event)
		}
	}
	for exec, events := range execs {
		if events != "exec-added " && events != "exec-added started exited " {
			c.r.Errorf("the events of the exec %s are: %s", exec, events)
		}
	}
	if !validHistory.MatchString(strings.Join(own, " ")) {
		c.r.Errorf("the container's events are %v", own)
	}
}

func TestRandomOrdersFollowTheModel(t *testing.T) {
	forEachSeed(t, func(c *container, random *rand.Rand) {
		r, m := c.r, model{status: created}
		for i := 0; i < 30 && (m.status != stopped || random.IntN(4) > 0); i++ {
			op := pick(random, operations)
			err := op.run(r.ctx, c, fmt.Sprint(i))
			r.Logf("%s: %v", op.name, err)
			r.equal("whether that succeeded", err == nil, op.predict(&m))
			record, vmm := string(m.status), fakevm.RunningVMM
			switch {
			case m.status == stopped:
				r.equal("the exit status", r.wait(c.Init()), 137)
				vmm = fakevm.NoVMM
			case m.asleep:
				record, vmm = "suspended", fakevm.NoVMM
			case m.status == paused:
				vmm = fakevm.StoppedVMM
			}
			r.awaitVMM(vmm)
			r.equal("the status", c.Init().State().Status, m.status)
			if !strings.HasSuffix(c.history(), "deleted") {
				r.equal("the record", c.record().Status, record)
			}
		}
	})
}

// Whatever overlaps, every call returns, the events keep their order, and nothing is left.
func TestRandomOverlappingOrdersEndCleanly(t *testing.T) {
	all := slices.Concat(operations, overlapping)
	forEachSeed(t, func(c *container, random *rand.Rand) {
		var clients sync.WaitGroup
		for client := range 3 {
			var ops []operation
			for range 8 {
				ops = append(ops, pick(random, all))
			}
			clients.Go(func() {
				for i, op := range ops {
					c.r.Logf("client %d: %s: %v", client, op.name, op.run(c.r.ctx, c, fmt.Sprint(client, "-", i)))
				}
			})
		}
		clients.Wait()
	})
}
