package vm

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/containerd/errdefs"
	"github.com/containerd/log"

	"github.com/agentvm/agentvm/internal/sys/problem"
	"github.com/agentvm/agentvm/internal/sys/sparse"
	"github.com/agentvm/agentvm/internal/vm/driver"
	"github.com/agentvm/agentvm/internal/wire"
)

// ErrStopping refuses a suspend in the state Stopping.
var ErrStopping = fmt.Errorf("cannot suspend a container that is stopping: %w", errdefs.ErrFailedPrecondition)

// Observer follows a machine's suspends. It is called with the machine's gate held, so it must not call the guest.
type Observer interface {
	// Suspending is called before the workload is frozen. From then on, traffic for the guest must call WakeSoon.
	Suspending() error
	// Suspended is called once the VMM has exited, unless the VM is to be restored at once.
	Suspended()
	// Waking is called before a VMM is started from the snapshot, and its error prevents that. done follows the attempt.
	Waking() (done func(started bool), err error)
	// Awake is called after Suspending, when the workload runs again.
	Awake()
}

// Suspend saves the VM and ends its VMM. If that fails, the VM keeps running. check is called once nothing else can use the
// machine, and its error cancels the suspend.
func (m *Machine) Suspend(check func() error) error {
	m.gate.Lock()
	defer m.gate.Unlock()
	if m.State().Asleep() {
		return nil
	}
	if err := m.suspend(suspendBegins, &wire.QuiesceRequest{}, check); err != nil {
		return err
	}
	m.options.Observer.Suspended()
	return nil
}

// Detain is a Suspend that the guest can neither refuse nor end: only a call or Wake ends it. A VM that cannot be saved is
// halted in place, and keeps its memory. check is as for Suspend.
func (m *Machine) Detain(check func() error) error {
	m.detaining.Add(1)
	defer m.detaining.Add(-1)
	m.gate.Lock()
	defer m.gate.Unlock()
	if err := check(); err != nil {
		return err
	}
	return m.detain()
}

func (m *Machine) detain() error {
	defer m.transition(detained) // A WakeSoon that was called meanwhile is still waiting for the gate.
	if m.State().Asleep() {
		return nil
	}
	if err := m.suspend(saveBegins, &wire.QuiesceRequest{}, nil); err != nil {
		if m.life.Err() != nil {
			return err
		}
		log.L.WithError(err).Warn("the VM could not be suspended, and is stopped in place")
		m.transition(saveBegins)
		_ = m.options.Observer.Suspending() // If it fails, packets wait at the VMM.
		m.transition(halted)
	}
	m.options.Observer.Suspended()
	return nil
}

// Snapshot saves the VM for another sandbox to restore, and leaves it awake, suspended or detained as it was. store is called
// while the disks match the snapshot. It may link to the files, and must not change them. If it closes the machine, the guest
// never runs again.
func (m *Machine) Snapshot(request *wire.QuiesceRequest, store func(dir string, disks driver.Disks) error) error {
	m.gate.Lock()
	defer m.gate.Unlock()
	before := m.State()
	if before.detained() {
		defer m.detain() //nolint:errcheck // It fails only if the machine is lost.
	}
	if err := m.wake(); err != nil {
		return err
	}
	if err := m.suspend(saveBegins, request, nil); err != nil {
		if before.Asleep() && m.suspend(saveBegins, &wire.QuiesceRequest{}, nil) == nil {
			m.options.Observer.Suspended()
		}
		return err
	}
	err := store(m.SnapshotDir(), m.Disks())
	if m.life.Err() != nil {
		return err
	}
	if !before.Asleep() {
		err = errors.Join(err, m.wake())
		m.WakeSoon() // If the wake failed, this keeps trying.
	}
	if m.State() == Suspended {
		m.options.Observer.Suspended()
	}
	return err
}

// StoredBytes is the disk space that a suspended machine takes.
func (m *Machine) StoredBytes() int64 {
	dir := m.SnapshotDir()
	return sparse.Used(filepath.Join(dir, driver.StateFile), filepath.Join(dir, driver.MemoryFile))
}

// SnapshotDir exists while the machine is Suspended or Detained.
func (m *Machine) SnapshotDir() string { return filepath.Join(m.options.Config.Dir, "suspended") }

// suspend takes an awake machine to Suspended, or leaves it awake or closed. The caller holds the gate for writing.
func (m *Machine) suspend(begin event, request *wire.QuiesceRequest, check func() error) error {
	if m.life.Err() != nil {
		return ErrLost
	}
	if !m.transition(begin) {
		return ErrStopping
	}
	defer m.run()()
	err := m.options.Observer.Suspending()
	if err == nil && check != nil {
		err = check()
	}
	if err != nil {
		m.markAwake()
		return err
	}
	ctx, cancel := m.options.transferContext(m.life)
	defer cancel()
	if _, err = m.Agent.Quiesce(ctx, request); err == nil {
		m.control.replace(nil)
		err = m.save(ctx)
	}
	if err != nil {
		return errors.Join(err, m.thaw())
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
		return errors.Join(fmt.Errorf("save the VM: %w", problem.ExplainFullDisk(m.options.Node.StateDir, err)), os.RemoveAll(dir))
	}
	m.transition(saved)
	_ = os.RemoveAll(m.options.vmmDir()) // It holds the memory that the VM was restored from. The next launch tries again.
	return nil
}

// transferDeadline is the timeout, on hardware, of saving or restoring a VM whose memory may all be in use.
func (o Options) transferDeadline() time.Duration {
	return saveDeadline + time.Duration(o.Config.Shape.Memory>>30)*20*time.Second
}

func (o Options) transferContext(ctx context.Context) (context.Context, context.CancelFunc) {
	limit := o.Node.Deadline(o.transferDeadline())
	return context.WithTimeoutCause(ctx, limit, fmt.Errorf("the VMM did not finish within %s", limit))
}
