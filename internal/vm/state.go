package vm

import "syscall"

// State is where a machine is in its life. It changes only as the transitions table allows.
type State string

// The states.
const (
	Running State = "running"
	// Stopping is Running while a client waits for the workload to shut down, so Suspend is refused.
	Stopping   State = "stopping"
	Suspending State = "suspending"
	// Suspended has the VM in a snapshot and no VMM. Calls and traffic wake it.
	Suspended State = "suspended"
	// Detained is Suspended, but traffic and timers do not wake it.
	Detained State = "detained"
	// Halted is Detained for a VM that could not be saved: its VMM has been sent SIGSTOP.
	Halted State = "halted"
	Waking State = "waking"
	Closed State = "closed"
)

type event int

const (
	stopBegins event = iota
	stopEnds
	// suspendBegins is a suspend that may be refused, and saveBegins one that may not: for a snapshot, or to detain the VM.
	suspendBegins
	saveBegins
	saved
	detained
	halted
	wakeBegins
	wakeFails
	resumed
	closed
)

var transitions = map[State]map[event]State{
	Running:    {stopBegins: Stopping, suspendBegins: Suspending, saveBegins: Suspending, closed: Closed},
	Stopping:   {stopEnds: Running, saveBegins: Suspending, closed: Closed},
	Suspending: {saved: Suspended, halted: Halted, resumed: Running, closed: Closed},
	Suspended:  {detained: Detained, wakeBegins: Waking, closed: Closed},
	Detained:   {wakeBegins: Waking, closed: Closed},
	Halted:     {resumed: Running, closed: Closed},
	Waking:     {resumed: Running, wakeFails: Suspended, closed: Closed},
}

// Asleep reports whether the VM is suspended, or on its way there or back.
func (s State) Asleep() bool { return s != Running && s != Stopping && s != Closed }

func (s State) detained() bool { return s == Detained || s == Halted }

// State returns the present state.
func (m *Machine) State() State {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.state
}

// transition applies an event, and reports whether the present state allows it. If not, nothing changes.
func (m *Machine) transition(e event) (allowed bool) {
	m.update(func() {
		var next State
		if next, allowed = transitions[m.state][e]; allowed {
			m.state = next
		}
	})
	return allowed
}

// SetStopping moves between Running and Stopping. It does nothing while the VM is asleep, so Observer.Awake must repeat it.
func (m *Machine) SetStopping(stopping bool) {
	if stopping {
		m.transition(stopBegins)
	} else {
		m.transition(stopEnds)
	}
}

// Pause takes the CPU away from the VMM until Unpause, which a guest cannot ignore. A paused VM still runs for the length of
// each call. Firecracker's own pause is not used, because in 1.16.1 its resume breaks vsock.
func (m *Machine) Pause() { m.update(func() { m.reasonsToRun-- }) }

// Unpause undoes one Pause.
func (m *Machine) Unpause() { m.update(func() { m.reasonsToRun++ }) }

// KeepRunning overrides Pause from now on, so that the guest can finish shutting down.
func (m *Machine) KeepRunning() { m.Unpause() }

// run overrides Pause until done is called.
func (m *Machine) run() (done func()) {
	m.update(func() { m.reasonsToRun++ })
	return func() { m.update(func() { m.reasonsToRun-- }) }
}

// update makes a change under mu, and stops or continues the VMM if the change calls for that.
func (m *Machine) update(change func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	shouldRun := func() bool { return m.reasonsToRun > 0 && m.state != Halted }
	ran := shouldRun()
	change()
	if shouldRun() == ran || m.state == Closed {
		return
	}
	sig := syscall.SIGCONT
	if ran {
		sig = syscall.SIGSTOP
	}
	m.vm.Process().Signal(sig)
}
