// Package vm runs one VM, and holds the host's connection to the agent in it. A Machine outlasts its VMM: it can be
// suspended to disk, and any call that needs the guest wakes it. state.go has its states and their transitions.
//
// Lock order: Machine.gate, guestClock.mu, Machine.mu. The Observer is called with the gate held, and never with mu.
package vm

import (
	"context"
	"errors"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/containerd/ttrpc"

	"github.com/agentvm/agentvm/internal/vm/driver"
	"github.com/agentvm/agentvm/internal/wire"
	"github.com/agentvm/agentvm/internal/wire/stream"
)

// callDeadline is the timeout, on hardware, of every call that does not wait for an event.
const callDeadline = 30 * time.Second

// ErrLost is the failure of any call once the agent cannot be reached. Machine.Why returns the cause.
var ErrLost = errors.New("the connection to the guest is lost")

// Machine is a VM with a connected agent.
type Machine struct {
	// Agent's calls have a timeout and wake the machine, and their errors are safe to show. There are three exceptions. Wait
	// and WaitOOM last through a suspend, Stats and SetRoom fail with ErrSuspended, and a Background call waits for the next wake.
	Agent wire.AgentService
	// Trees is called in the same way. The agent in an older snapshot lacks it.
	Trees wire.TreesService
	// Warm is true if the VM came from an entry that was already in the boot cache.
	Warm bool

	options      Options
	control      *controlConn
	client       *ttrpc.Client
	lost         chan struct{}
	callDeadline time.Duration
	// life ends when the machine is closed. Its cause is the reason, if the machine closed itself.
	life context.Context
	end  context.CancelCauseFunc

	// gate is held for reading by whatever needs the guest, and for writing while the VM is saved or restored.
	gate sync.RWMutex
	// uses counts calls and stream traffic, and statsTime is the time that the guest has spent on the host's own polling.
	uses      atomic.Uint64
	statsTime atomic.Int64
	// detaining counts the calls of Detain that are under way.
	detaining atomic.Int32
	trips     trips
	clock     guestClock

	mu    sync.Mutex // guards the rest
	state State
	// reasonsToRun counts the calls under way, plus one unless the VM is paused. At zero the VMM is sent SIGSTOP.
	reasonsToRun int
	sleep        *sleep    // the present one, or else the next
	vm           driver.VM // the last one, while the machine is suspended
	disks        driver.Disks
	streams      map[uint32]*stream.Stream
	channels     uint32
	attachers    map[uint32]func(*net.UnixConn) error // the file server's, by channel
	dialedAhead  *net.UnixConn                        // for the file server, dialled during the first call
}

func newMachine(o Options) *Machine {
	m := &Machine{
		options: o, callDeadline: o.Node.Deadline(callDeadline), lost: make(chan struct{}),
		state: Running, reasonsToRun: 1, sleep: newSleep(), disks: o.Config.Disks, streams: map[uint32]*stream.Stream{},
		attachers: map[uint32]func(*net.UnixConn) error{},
	}
	m.life, m.end = context.WithCancelCause(context.Background())
	m.control = newControlConn(m.callDeadline)
	m.control.breached = m.end
	m.client = ttrpc.NewClient(m.control, ttrpc.WithUnaryClientInterceptor(m.intercept), ttrpc.WithOnClose(func() {
		_ = m.control.Close() // It never fails.
		close(m.lost)
	}))
	m.Agent, m.Trees = wire.NewAgentClient(m.client), wire.NewTreesClient(m.client)
	m.clock.service = wire.NewClockClient(m.client)
	return m
}

func (m *Machine) current() driver.VM {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.vm
}

// PID is the VMM's process ID, or 0 if no VMM is running.
func (m *Machine) PID() int {
	if process := m.current().Process(); !process.Exited() {
		return process.PID()
	}
	return 0
}

// CPUTime is what the last VMM used, once it has exited.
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

// Close kills the VM, and waits until the VMM is gone.
func (m *Machine) Close() { m.fail(ErrLost) }

func (m *Machine) fail(reason error) {
	m.end(reason)
	m.transition(closed)
	if vm := m.current(); vm != nil {
		vm.Process().Kill()
	}
	if conn := m.takeDialedAhead(); conn != nil {
		_ = conn.Close()
	}
	_ = m.client.Close() // Nothing is buffered.
}

// CloseAndWait is Close, and also waits for a save or restore that was under way to give up.
func (m *Machine) CloseAndWait() {
	m.Close()
	m.gate.Lock()
	defer m.gate.Unlock()
}
