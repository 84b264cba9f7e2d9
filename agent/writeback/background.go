package writeback

import (
	"encoding/binary"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// readInterval is how often a busy disk's events are read. The kernel merges them meanwhile.
	readInterval = 250 * time.Millisecond
	// A round starts once the disk has been calm for calmPeriod, or a change has waited for maxDelay. Waiting spares the workload
	// the CPU, and the host the files that are soon removed.
	calmPeriod = time.Second
	maxDelay   = 10 * time.Second
	// A few changes to an idle disk are sent at once, so that a crash of the VM does not lose them. After idlePeriod without a
	// change, up to promptRounds rounds wait only for promptDelay, provided that at most promptNames files have changed.
	promptNames  = 8
	idlePeriod   = 2 * time.Second
	promptRounds = 4
	promptDelay  = 20 * time.Millisecond
	// minBackOff is the least time for which a file that stays open waits, and after which a failed tree is tried again.
	minBackOff = 5 * time.Second
)

// backOff keeps work that is repeated, and that took cost last time, to a tenth of the time.
func backOff(cost time.Duration) time.Duration { return max(minBackOff, 10*cost) }

// interrupt makes the background look at the trees again.
func (s *Set) interrupt() {
	_, _ = unix.Write(s.wake, binary.NativeEndian.AppendUint64(nil, 1)) // It fails only if a wake is pending.
}

// workInBackground runs the rounds that no barrier asks for. While nothing changes, it has no timer.
func (s *Set) workInBackground() {
	var lastRound time.Time
	for prompt := 0; ; {
		due, closed := s.nextDue()
		if closed {
			return
		}
		timeout := -1
		if !due.IsZero() {
			timeout = int(max(time.Until(due).Milliseconds()+1, 0))
		}
		// The descriptor stays out of Go's poller, which would wake the agent for every single event.
		fds := []unix.PollFd{{Fd: int32(s.events), Events: unix.POLLIN}, {Fd: int32(s.wake), Events: unix.POLLIN}}
		_, _ = unix.Poll(fds, timeout)
		_, _ = unix.Read(s.wake, make([]byte, 8))
		if fds[0].Revents == 0 && fds[1].Revents != 0 && !s.hostChanged.Load() {
			continue
		}
		if time.Since(lastRound) >= idlePeriod {
			prompt = promptRounds
		}
		if time.Sleep(promptDelay); prompt > 0 && s.hasFewChanges() {
			prompt--
		} else {
			s.awaitCalm()
		}
		_ = s.sync(Background, s.hostChanged.Swap(false)) // The next barrier reports a failure.
		lastRound = time.Now()
	}
}

// nextDue returns when the next round is needed although nothing more changes, or the zero time.
func (s *Set) nextDue() (due time.Time, closed bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	consider := func(t time.Time) {
		if due.IsZero() || t.Before(due) {
			due = t
		}
	}
	for _, t := range s.trees {
		if t.failure != nil {
			consider(t.retryAt.Add(time.Millisecond))
			continue
		}
		if len(t.dirty) > 0 {
			consider(time.Now())
		}
		for f := range t.waiting {
			consider(f.due())
		}
	}
	return due, s.closed
}

// hasFewChanges is false if there is a new directory, which may hold any number of files.
func (s *Set) hasFewChanges() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.readEvents(0)
	count := 0
	for _, t := range s.trees {
		for d := range t.dirty {
			for _, c := range d.dirty {
				if count++; count > promptNames || c&gotDir != 0 {
					return false
				}
			}
		}
	}
	return true
}

// freeSpace changes as files are made, even in a new directory, which has no events. The caller holds the lock.
func (s *Set) freeSpace() (blocksAndInodes uint64) {
	for _, t := range s.trees {
		var disk unix.Statfs_t
		if unix.Fstatfs(t.upper, &disk) == nil {
			blocksAndInodes += disk.Bfree + disk.Ffree
		}
	}
	return blocksAndInodes
}

func (s *Set) awaitCalm() {
	var space uint64
	began := time.Now()
	for last := began; time.Since(last) < calmPeriod && time.Since(began) < maxDelay && !s.hostChanged.Load(); {
		time.Sleep(readInterval)
		s.mu.Lock()
		before := space
		if space = s.freeSpace(); s.readEvents(0) > 0 || space != before && before != 0 {
			last = time.Now()
		}
		s.mu.Unlock()
	}
}
