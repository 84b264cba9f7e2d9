// Package vm starts a VM, from a template where it can, and is the host's connection to the agent in it. A machine
// outlasts its VMM: it can be suspended, and whatever needs the guest wakes it.
package vm

import (
	"context"
	"errors"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/containerd/ttrpc"

	"github.com/agentvm/agentvm/internal/vm/driver"
	"github.com/agentvm/agentvm/internal/wire"
	"github.com/agentvm/agentvm/internal/wire/stream"
)

// callDeadline is the time limit, on hardware, of every call that does not wait for an event.
const callDeadline = 30 * time.Second

// ErrLost is the failure of any call once the agent cannot be reached. Machine.Why has the cause.
var ErrLost = errors.New("the connection to the guest is lost")

// Machine is a VM with a connected agent.
type Machine struct {
	// Agent's calls have a deadline, apart from Wait and WaitOOM, and its errors are safe to show. Those two last through
	// a suspend, Stats fails with ErrSuspended, one that is Aside waits for a wake, and any other wakes the machine.
	Agent wire.AgentService
	// Warm is true if the VM came from a template that existed before.
	Warm bool

	options      Options
	control      *controlConn
	client       *ttrpc.Client
	lost         chan struct{}
	callDeadline time.Duration
	// life ends when the machine is closed, with the reason if it has closed itself.
	life context.Context
	end  context.CancelCauseFunc

	// gate is held for reading by whatever needs the VM, and for writing while that is saved or restored.
	gate sync.RWMutex
	// snapshot is where a suspended VM is. It is under gate.
	snapshot string
	// pinned is true while a VM that could not be saved is stopped in place. It changes under gate and mu together.
	pinned bool
	// woken is closed and replaced at each wake. It is under gate.
	woken chan struct{}
	// detained is true from Detain until the machine is awake.
	detained atomic.Bool
	// resting is true from the start of a suspend to the end of the wake, and roused while a wake is on its way.
	resting, roused atomic.Bool
	// uses counts calls and the traffic of streams, and watching is the time that Stats calls have taken.
	uses     atomic.Uint64
	watching atomic.Int64
	trips    trips
	clock    guestClock

	mu          sync.Mutex
	vm          driver.VM // the last, while it is suspended
	disks       driver.Disks
	streams     map[uint32]*stream.Stream
	channels    uint32
	attachFiles func(*net.UnixConn) error
	spare       *net.UnixConn // made beside the first call, for the file server
	halted      bool
	holds       int
	stopped     bool // whether the VMM has been sent SIGSTOP
}

func newMachine(o Options) *Machine {
	m := &Machine{
		options: o, callDeadline: o.Node.Deadline(callDeadline), lost: make(chan struct{}),
		disks: o.Config.Disks, streams: map[uint32]*stream.Stream{}, woken: make(chan struct{}),
	}
	m.life, m.end = context.WithCancelCause(context.Background())
	m.control = newControlConn(m.callDeadline)
	m.control.breached = m.end
	m.client = ttrpc.NewClient(m.control, ttrpc.WithUnaryClientInterceptor(m.intercept), ttrpc.WithOnClose(func() {
		_ = m.control.Close() // It never fails.
		close(m.lost)
	}))
	m.Agent = wire.NewAgentClient(m.client)
	m.clock.service = wire.NewClockClient(m.client)
	return m
}

func (m *Machine) current() driver.VM {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.vm
}

// Halt stops or continues the VMM, which a guest cannot ignore. A halted VM still runs for the length of a call.
// Firecracker's own pause is not used, because in 1.16.1 its resume breaks vsock.
func (m *Machine) Halt(halted bool) {
	m.schedule(func() { m.halted = halted })
}

// KeepRunning lets the VM run from now on, whatever Halt is told, so that it can finish dying.
func (m *Machine) KeepRunning() { m.hold() }

func (m *Machine) hold() (release func()) {
	m.schedule(func() { m.holds++ })
	return func() { m.schedule(func() { m.holds-- }) }
}

func (m *Machine) schedule(change func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	change()
	if stop := m.pinned || m.halted && m.holds == 0; stop != m.stopped {
		m.stopped = stop
		sig := syscall.SIGCONT
		if stop {
			sig = syscall.SIGSTOP
		}
		_ = m.vm.Process().Signal(sig) // Root can always signal its own child.
	}
}

// PID is the VMM's process ID, or 0 if there is none.
func (m *Machine) PID() int {
	if process := m.current().Process(); !process.Exited() {
		return process.PID()
	}
	return 0
}

// CPUTime is that of the last VMM, once it has exited.
func (m *Machine) CPUTime() time.Duration { return m.current().Process().CPUTime() }

// Lost is closed when the agent can no longer be reached.
func (m *Machine) Lost() <-chan struct{} { return m.lost }

// Why explains a lost machine.
func (m *Machine) Why() error {
	if cause := context.Cause(m.life); cause != nil && cause != ErrLost {
		return cause
	}
	// A dying VMM closes its sockets before it can be waited for.
	process := m.current().Process()
	select {
	case <-process.Done():
		return process.Err()
	case <-time.After(m.callDeadline / 15):
		return errors.New("the guest's agent broke its connection")
	}
}

// Close kills the VM, and waits until it is gone.
func (m *Machine) Close() { m.fail(ErrLost) }

func (m *Machine) fail(reason error) {
	m.end(reason)
	if vm := m.current(); vm != nil {
		vm.Process().Kill()
	}
	if spare := m.takeSpare(); spare != nil {
		_ = spare.Close()
	}
	_ = m.client.Close() // Nothing is buffered.
}

// Settle follows Close, and waits for the end of any save or restore that was under way.
func (m *Machine) Settle() {
	m.gate.Lock()
	defer m.gate.Unlock()
	m.snapshot = ""
}
