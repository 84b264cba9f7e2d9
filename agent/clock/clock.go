// Package clock keeps the guest's wall clock just ahead of the host's.
//
// The host stamps the files on shares. A guest that is behind would see a new file as coming from the future, which
// build tools take for clock skew. So every correction aims at the latest time that the host's clock can have.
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
	// maxSlew is how far ahead a running guest can be before its clock steps back. The kernel slews 30 ms a minute.
	maxSlew = 250 * time.Millisecond

	// hostClockDevice is kvm-ptp. It is absent under emulation, and on a host whose own clock is not the TSC.
	hostClockDevice = "/dev/ptp0"
)

// Service implements wire.ClockService. Its zero value is ready.
type Service struct {
	// mu is held while the clock is read and corrected.
	mu sync.Mutex
}

// Advance moves the clock forward to a time that the host's has already passed. It never undoes a better correction.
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
		// The wall clock is read first, so that a delay here errs towards being ahead.
		wall := read(unix.CLOCK_REALTIME)
		wallAtSample := wall - (read(unix.CLOCK_MONOTONIC) - sample.GetMonotonicNanos())
		offset, step := correction(sample, wallAtSample)
		if err := adjust(offset, step || r.GetStep()); err != nil {
			return nil, fmt.Errorf("correct the clock: %w", err)
		}
	}
	return &wire.ClockReading{MonotonicNanos: read(unix.CLOCK_MONOTONIC), Direct: direct}, nil
}

// correction returns what to add to a clock that read wall at the time of the sample. A slow exchange makes a wide
// sample, so the clock steps only if it is wrong by every time within the sample.
func correction(sample *wire.ClockSample, wall int64) (offset time.Duration, step bool) {
	offset = time.Duration(sample.GetLatest()-wall) + lead
	return offset, wall < sample.GetEarliest() || offset < -maxSlew
}

// adjust adds offset to the clock, at once or by slewing. Either replaces a slew that is under way.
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
