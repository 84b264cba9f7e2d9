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
	// syncEvery leaves a busy disk time to sync, so that a power loss costs at most a minute of usage.
	syncEvery          = 50 * time.Second
	suspendedReadEvery = time.Minute
	recoverEvery       = time.Hour
)

// Counters are the host's measurements of a sandbox. They start from zero and only rise, apart from Memory and Stored.
type Counters struct {
	CPU time.Duration
	// Memory is the resident bytes now, and Stored the size of a suspended sandbox's snapshot.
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

	// mu guards the next three fields. It is never held across read or a file operation, so SetSuspended waits for neither.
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

// Start begins metering in the background. read is called from another goroutine: about once a second while the sandbox is busy,
// rarely while it is idle or suspended, once during Close, and never after that.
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

// SetSuspended switches between running and suspended time as of now. It does not block, and accepts a nil Meter.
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

// Close writes the last record. It waits for read, so the caller must hold no lock that read takes. It is safe to call again, and
// accepts a nil Meter.
func (m *Meter) Close() error {
	if m == nil {
		return nil
	}
	return m.close()
}

// advance brings the tally up to now. The caller holds mu.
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
			err = errors.Join(err, syncErr)
			if syncErr == nil {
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
			pace.idleSamples = 0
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
	m.advance()
	if read {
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

// markLive must precede the first checkpoint, or recovery would take that checkpoint for a dead shim's.
func (m *Meter) markLive(run string) (err error) {
	if m.lock == nil {
		m.lock, err = m.store.markLive(run)
	}
	return err
}

// save writes c where it survives the shim's death.
func (m *Meter) save(c Checkpoint) error {
	if err := m.markLive(c.Current().Run); err != nil {
		return err
	}
	return c.write(m.store.recent, false)
}

// sync writes c where it survives a power loss. The ledger is synced first, because c no longer holds the records moved there.
func (m *Meter) sync(c Checkpoint) error {
	if err := errors.Join(m.markLive(c.Current().Run), m.ledger.sync(), stored.MakeDir(m.store.durable)); err != nil {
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
	return m.store.removeRun(c.Current().Run)
}
