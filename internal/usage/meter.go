package usage

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"sync"
	"time"

	"github.com/containerd/log"

	"github.com/agentvm/agentvm/internal/audit"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/stored"
)

const (
	tick = time.Second
	// syncEvery leaves a busy disk time to finish within the minute that a power loss may cost.
	syncEvery          = 50 * time.Second
	suspendedReadEvery = time.Minute
	recoverEvery       = time.Hour
)

// Counters are the host's. They start from zero and only rise, apart from Memory and Stored.
type Counters struct {
	CPU time.Duration
	// Memory and Stored are bytes now: resident, and of a suspended sandbox's snapshot.
	Memory, Stored                        int64
	Sent, Received, DiskRead, DiskWritten uint64
}

// LabelPrefix starts the key of an annotation that becomes one of a subject's labels.
const LabelPrefix = settings.UsagePrefix

// Subject is the sandbox that is metered.
type Subject struct {
	audit.Identity
	VCPUs int
	// Memory is the VM's size.
	Memory int64
	// Labels are copied into each record.
	Labels map[string]string
}

// Meter meters one run of a sandbox.
type Meter struct {
	read          func() Counters
	changed, stop chan struct{}
	close         func() error

	// mu is never held across read or a file operation, so SetSuspended waits for neither.
	mu       sync.Mutex
	tally    tally
	at       time.Time
	switched time.Time

	// The rest belongs to the meter's goroutine.
	store  store
	ledger ledger
	lock   *os.File
	// durable says that the state directory has a checkpoint of this run.
	durable bool
}

// Start begins to meter, without touching the disk on the caller's time. read is called from another goroutine: about
// once a second while it works, rarely while idle or suspended, once during Close, and never after that.
func Start(node settings.Node, subject Subject, read func() Counters) *Meter {
	subject.Labels = maps.Clone(subject.Labels)
	now, s := time.Now(), storeOf(node)
	m := &Meter{
		read: read, changed: make(chan struct{}, 1), stop: make(chan struct{}),
		tally: newTally(subject, now), at: now, store: s, ledger: ledger{dir: s.ledger},
	}
	result := make(chan error)
	m.close = sync.OnceValue(func() error {
		close(m.stop)
		return <-result
	})
	go func() {
		m.run(log.L.WithField("sandbox", subject.Sandbox))
		result <- m.finish()
	}()
	return m
}

// SetSuspended takes effect at the moment of the call. It does not block, and can be called on nil.
func (m *Meter) SetSuspended(suspended bool) {
	if m == nil {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.advance()
	m.tally.suspended, m.switched = suspended, m.at
	select {
	case m.changed <- struct{}{}:
	default:
	}
}

// Close writes the last record. It waits for read, so its caller must hold no lock that read takes. It can be repeated,
// and called on nil.
func (m *Meter) Close() error {
	if m == nil {
		return nil
	}
	return m.close()
}

// advance needs mu.
func (m *Meter) advance() {
	now := time.Now()
	m.tally.advance(now.Sub(m.at), now.UTC())
	m.at = now
}

func (m *Meter) run(logger *log.Entry) {
	var pace pace
	var lastRead time.Time
	// Recovery waits a tick, to stay out of the way of the container's start.
	nextSync, nextRecovery := time.Now().Add(syncEvery), time.Now().Add(tick)
	for failing := false; ; {
		m.mu.Lock()
		// The gauges get a tick to settle after a suspend.
		due := !m.tally.suspended || lastRead.Sub(m.switched) < tick || time.Since(lastRead) >= suspendedReadEvery
		m.mu.Unlock()
		if due {
			lastRead = time.Now()
		}
		c, err := m.flush(m.sample(due))
		err = errors.Join(err, m.save(c))
		if !time.Now().Before(nextSync) {
			syncErr := m.sync(c)
			if err = errors.Join(err, syncErr); syncErr == nil {
				nextSync = time.Now().Add(syncEvery)
			}
		}
		if err != nil && !failing {
			logger.WithError(err).Warn("usage cannot be written now, and is kept for later")
		}
		failing = err != nil
		if !time.Now().Before(nextRecovery) {
			nextRecovery = time.Now().Add(recoverEvery)
			if err := m.store.recover(); err != nil {
				logger.WithError(err).Warn("the last usage of other sandboxes cannot be recovered")
			}
		}
		select {
		case <-time.After(min(pace.next(c.Total, time.Now()), max(time.Until(nextSync), tick))):
		case <-m.changed:
			pace.calm = 0
		case <-m.stop:
			return
		}
	}
}

// sample brings the tally up to now, with fresh counters if read is set.
func (m *Meter) sample(read bool) Checkpoint {
	var counters Counters
	if read {
		counters = m.read()
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.advance(); read {
		m.tally.observe(counters)
	}
	return m.tally.checkpoint()
}

// flush moves a finished record from c to the ledger, and returns what is left.
func (m *Meter) flush(c Checkpoint) (Checkpoint, error) {
	if len(c.Records) == 1 {
		return c, nil
	}
	if err := m.ledger.append(c.Records[0]); err != nil {
		return c, err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.tally.finished, c.Records = nil, c.Records[1:]
	return c, nil
}

// hold marks the run as alive. It comes before any checkpoint, which would otherwise be taken for a dead shim's.
func (m *Meter) hold(run string) (err error) {
	if m.lock == nil {
		m.lock, err = m.store.hold(run)
	}
	return err
}

// save makes c survive the shim.
func (m *Meter) save(c Checkpoint) error {
	if err := m.hold(c.Current().Run); err != nil {
		return err
	}
	return c.write(m.store.recent, false)
}

// sync makes c survive a power loss. The ledger comes first, since c lacks what has moved there.
func (m *Meter) sync(c Checkpoint) error {
	if err := errors.Join(m.hold(c.Current().Run), m.ledger.sync(), stored.MakeDir(m.store.durable)); err != nil {
		return err
	}
	m.durable = true
	return c.write(m.store.durable, true)
}

func (m *Meter) finish() error {
	defer func() { _ = m.lock.Close() }() // It is a directory, or nil.
	c, err := m.flush(m.sample(true))
	if err == nil {
		err = m.ledger.append(c.Current())
	}
	if err != nil {
		if saveErr, syncErr := m.save(c), m.sync(c); saveErr != nil && syncErr != nil {
			return fmt.Errorf("the last usage record is lost: %w", errors.Join(err, saveErr))
		}
		return fmt.Errorf("the last usage record is kept for later: %w", err)
	}
	// A short run has less than a minute at stake, so its exit does not wait for the disk.
	if m.durable {
		if err := m.ledger.sync(); err != nil {
			return err
		}
	}
	return m.store.forget(c.Current().Run)
}
