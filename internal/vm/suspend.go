package vm

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/containerd/log"

	"github.com/agentvm/agentvm/internal/sys/sparse"
	"github.com/agentvm/agentvm/internal/vm/driver"
	"github.com/agentvm/agentvm/internal/wire"
)

// Observer follows a machine's suspends. It is called under the machine's gate, so it may not need the guest.
type Observer interface {
	// Suspending comes before the workload is frozen. From then on, whatever is meant for it must call Rouse.
	Suspending() error
	// Suspended comes once the VMM has exited, unless it is to be started again at once.
	Suspended()
	// Waking comes before a VMM is started from the snapshot, and can prevent that. done follows the attempt.
	Waking() (done func(started bool), err error)
	// Awake follows Suspending, when the workload runs again.
	Awake()
}

// use wakes the machine, and keeps it awake until done is called.
func (m *Machine) use() (done func(), err error) {
	m.uses.Add(1)
	for m.gate.RLock(); m.asleep(); m.gate.RLock() {
		m.gate.RUnlock()
		if err := m.Wake(); err != nil {
			return nil, err
		}
	}
	return m.gate.RUnlock, nil
}

// useOnceAwake is use for a call that is not worth a wake, and can wait for one.
func (m *Machine) useOnceAwake() (done func(), err error) {
	for m.gate.RLock(); m.asleep(); m.gate.RLock() {
		woken := m.woken
		m.gate.RUnlock()
		select {
		case <-woken:
		case <-m.life.Done():
			return nil, ErrLost
		}
	}
	return m.gate.RUnlock, nil
}

// asleep is for a holder of the gate.
func (m *Machine) asleep() bool { return m.snapshot != "" || m.pinned }

// Resting reports whether the machine is suspended, or on its way there or back.
func (m *Machine) Resting() bool { return m.resting.Load() }

// Rouse is Wake in the background, until it succeeds. It costs nothing while the machine is awake, and does nothing
// while it is detained.
func (m *Machine) Rouse() {
	if !m.resting.Load() || m.detained.Load() || m.roused.Swap(true) {
		return
	}
	go func() {
		for pause := time.Second; !m.wakeOnce(); pause = min(2*pause, time.Minute) {
			time.Sleep(pause)
		}
	}()
}

// wakeOnce reports whether Rouse is done.
func (m *Machine) wakeOnce() bool {
	m.gate.Lock()
	defer m.gate.Unlock()
	if !m.roused.Load() || m.detained.Load() {
		return true // Something else has woken it, or will have to.
	}
	if err := m.wake(); err != nil && m.life.Err() == nil {
		log.L.WithError(err).Error("the container stays suspended, until a later try succeeds")
		return false
	}
	m.roused.Store(false)
	return true
}

// Wake returns once the machine runs. If no VMM can be started, it stays suspended.
func (m *Machine) Wake() error {
	m.gate.Lock()
	defer m.gate.Unlock()
	return m.wake()
}

// Suspend saves the VM and ends its VMM. If that fails, the VM goes on. check is called once nothing else can use the
// machine, and its error calls the suspend off.
func (m *Machine) Suspend(check func() error) error {
	m.gate.Lock()
	defer m.gate.Unlock()
	if m.asleep() {
		return nil
	}
	if err := m.suspend(&wire.QuiesceRequest{}, check); err != nil {
		return err
	}
	m.options.Observer.Suspended()
	return nil
}

// Detain is a Suspend that the guest can neither refuse nor end: only a call or Wake does. A VM that cannot be saved is
// stopped in place, and keeps its memory. check is as for Suspend.
func (m *Machine) Detain(check func() error) error {
	m.gate.Lock()
	defer m.gate.Unlock()
	if err := check(); err != nil {
		return err
	}
	return m.detain()
}

func (m *Machine) detain() error {
	defer m.detained.Store(true) // A wake that has been asked for meanwhile is waiting for the gate.
	if m.asleep() {
		return nil
	}
	if err := m.suspend(&wire.QuiesceRequest{}, nil); err != nil {
		if m.life.Err() != nil {
			return err
		}
		log.L.WithError(err).Warn("the VM could not be suspended, and is stopped in place")
		m.resting.Store(true)
		_ = m.options.Observer.Suspending() // Without it, packets wait at the VMM.
		m.schedule(func() { m.pinned = true })
	}
	m.options.Observer.Suspended()
	return nil
}

// Snapshot saves the VM for another host to go on with, and leaves it awake, suspended or detained as it was. keep is
// given the snapshot, while the disks are as it needs them. It may link to the files, and may not change them. If it
// closes the machine, the guest never runs again.
func (m *Machine) Snapshot(request *wire.QuiesceRequest, keep func(snapshot string, disks driver.Disks) error) error {
	m.gate.Lock()
	defer m.gate.Unlock()
	wasSuspended := m.asleep()
	if m.detained.Load() {
		defer m.detain() //nolint:errcheck // It fails only if the machine is lost.
	}
	if err := m.wake(); err != nil {
		return err
	}
	if err := m.suspend(request, nil); err != nil {
		if wasSuspended && m.suspend(&wire.QuiesceRequest{}, nil) == nil {
			m.options.Observer.Suspended()
		}
		return err
	}
	err := keep(m.snapshot, m.Disks())
	if m.life.Err() != nil {
		return err
	}
	if !wasSuspended {
		err = errors.Join(err, m.wake())
		m.Rouse()
	}
	if m.snapshot != "" {
		m.options.Observer.Suspended()
	}
	return err
}

// Stored is how much of the disk a suspended machine takes.
func (m *Machine) Stored() int64 {
	dir := m.SnapshotDir()
	return sparse.Used(filepath.Join(dir, driver.StateFile), filepath.Join(dir, driver.MemoryFile))
}

// SnapshotDir exists while the machine is suspended, unless it is stopped in place.
func (m *Machine) SnapshotDir() string { return filepath.Join(m.options.Config.Dir, "suspended") }

func (m *Machine) suspend(request *wire.QuiesceRequest, check func() error) error {
	if m.life.Err() != nil {
		return ErrLost
	}
	defer m.hold()()
	m.resting.Store(true)
	err := m.options.Observer.Suspending()
	if err == nil && check != nil {
		err = check()
	}
	if err != nil {
		m.awake()
		return err
	}
	ctx, cancel := m.options.transferContext(m.life)
	defer cancel()
	if _, err = m.Agent.Quiesce(ctx, request); err == nil {
		m.control.replace(nil)
		err = m.save(ctx)
	}
	if err != nil {
		return errors.Join(err, m.carryOn())
	}
	return nil
}

func (m *Machine) save(ctx context.Context) error {
	dir := m.SnapshotDir()
	err := os.Mkdir(dir, 0o700)
	if err == nil {
		err = m.current().Save(ctx, dir)
	}
	if err != nil {
		return errors.Join(fmt.Errorf("save the VM: %w", ExplainFullDisk(m.options.Node.StateDir, err)), os.RemoveAll(dir))
	}
	m.snapshot = dir
	_ = os.RemoveAll(m.options.vmmDir()) // It has the memory that the VM came from. The next launch tries again.
	return nil
}

func (m *Machine) wake() error {
	if m.life.Err() != nil {
		return ErrLost
	}
	if m.pinned {
		m.schedule(func() { m.pinned = false })
		m.awake()
	}
	if m.snapshot == "" {
		return nil
	}
	defer m.hold()()
	ctx, cancel := m.options.transferContext(m.life)
	defer cancel()
	done, err := m.options.Observer.Waking()
	if err == nil {
		err = m.startVMM(ctx, m.options.restorer(m.snapshot))
		done(err == nil)
	}
	if err != nil {
		return fmt.Errorf("wake the VM: %w", ExplainFullDisk(m.options.Node.StateDir, err))
	}
	// The guest runs and writes to its disks, so there is no going back to the snapshot.
	_ = os.RemoveAll(m.snapshot) // If it stays, the next suspend fails and says why.
	m.snapshot = ""
	return m.carryOn()
}

// carryOn lets the workload run after a wake, or a suspend that failed. Its clock is set last, so that it is not behind.
func (m *Machine) carryOn() error {
	ctx, cancel := m.current().Process().Watch(m.life)
	defer cancel()
	m.control.replace(nil)
	err := m.connect(ctx)
	if err == nil {
		m.resetClock(ctx)
		err = m.initialize(ctx, wire.Purpose_SUSPEND, nil)
	}
	if err != nil {
		m.fail(fmt.Errorf("the guest did not go on after a snapshot: %w", m.current().Process().Abandon(err)))
		return ErrLost
	}
	m.awake()
	return nil
}

func (m *Machine) awake() {
	m.resting.Store(false)
	m.roused.Store(false)
	m.detained.Store(false)
	close(m.woken)
	m.woken = make(chan struct{})
	m.forgetClosed()
	m.options.Observer.Awake()
}

// transferDeadline is the time limit, on hardware, of saving or restoring a VM whose memory may all be in use.
func (o Options) transferDeadline() time.Duration {
	return saveDeadline + time.Duration(o.Config.Shape.Memory>>30)*20*time.Second
}

func (o Options) transferContext(ctx context.Context) (context.Context, context.CancelFunc) {
	limit := o.Node.Deadline(o.transferDeadline())
	return context.WithTimeoutCause(ctx, limit, fmt.Errorf("the VMM did not finish within %s", limit))
}
