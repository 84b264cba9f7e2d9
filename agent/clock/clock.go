// Package clock keeps the guest's wall clock just ahead of the host's.
//
// The host sets the timestamps of shared files. A guest that lags would see a new file as coming from the future, which build
// tools report as clock skew. So every correction aims at the latest time that the host's clock can have.
package clock

import (
	"context"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire"
)

const (
	// lead is how far ahead the guest aims to be. It covers the drift between two corrections.
	lead = 10 * time.Millisecond
	// maxSlew is how far ahead a running guest can be before its clock is stepped back. The kernel slews 30 ms a minute.
	maxSlew = 250 * time.Millisecond

	// hostClockDevice is kvm-ptp. It is absent under emulation, and on a host whose clock source is not the TSC.
	hostClockDevice = "/dev/ptp0"
)

// Service implements wire.ClockService. Its zero value is ready to use.
type Service struct {
	mu sync.Mutex // held while the clock is read and corrected
}

// Advance moves the clock forward to a time that the host's clock has already passed. It never moves the clock back.
func (s *Service) Advance(unixNanos int64) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if behind := time.Duration(unixNanos - read(unix.CLOCK_REALTIME)); behind > 0 {
		return adjust(behind, true)
	}
	return nil
}

// SyncClock implements wire.ClockService.
func (s *Service) SyncClock(_ context.Context, r *wire.SyncClockRequest) (*wire.ClockReading, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	sample, direct := readHostClock()
	if !direct {
		sample = r.GetSample()
	}
	if sample != nil {
		// The wall clock is read first, so that a delay between the two reads leaves the guest ahead and not behind.
		wall := read(unix.CLOCK_REALTIME)
		wallAtSample := wall - (read(unix.CLOCK_MONOTONIC) - sample.GetMonotonicNanos())
		offset, step := correction(sample, wallAtSample)
		if err := adjust(offset, step || r.GetStep()); err != nil {
			return nil, fmt.Errorf("correct the clock: %w", err)
		}
	}
	return &wire.ClockReading{MonotonicNanos: read(unix.CLOCK_MONOTONIC), Direct: direct}, nil
}

// correction returns the offset to add to a clock that read wall at the time of the sample. A slow exchange gives a wide sample,
// so the clock is stepped only if it is wrong for every time within the sample.
func correction(sample *wire.ClockSample, wall int64) (offset time.Duration, step bool) {
	offset = time.Duration(sample.GetLatest()-wall) + lead
	return offset, wall < sample.GetEarliest() || offset < -maxSlew
}

// adjust adds offset to the clock, in one step or by slewing. Both cancel a slew that is under way.
func adjust(offset time.Duration, step bool) error {
	change := unix.Timex{Modes: unix.ADJ_OFFSET_SINGLESHOT, Offset: offset.Microseconds()}
	if step {
		change = unix.Timex{Modes: unix.ADJ_SETOFFSET, Time: unix.NsecToTimeval(offset.Nanoseconds())}
	}
	_, err := unix.Adjtimex(&change)
	return err
}

// readHostClock asks KVM for the host's wall clock.
func readHostClock() (sample *wire.ClockSample, ok bool) {
	fd, err := unix.Open(hostClockDevice, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, false
	}
	defer unix.Close(fd) //nolint:errcheck // It is only read.
	var host unix.Timespec
	before := read(unix.CLOCK_MONOTONIC)
	if unix.ClockGettime(unix.FdToClockID(fd), &host) != nil {
		return nil, false
	}
	took := read(unix.CLOCK_MONOTONIC) - before
	return &wire.ClockSample{MonotonicNanos: before, Earliest: host.Nano() - took, Latest: host.Nano()}, true
}

func read(clock int32) int64 {
	var now unix.Timespec
	_ = unix.ClockGettime(clock, &now) // These clocks always exist.
	return now.Nano()
}
