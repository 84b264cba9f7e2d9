package fileserver

import (
	"math"

	"golang.org/x/sys/unix"
)

// lastByte is the end of a lock that extends to the end of any file.
const lastByte = math.MaxInt64

// rangeLock is a lock of one type on the bytes from first to last, inclusive.
type rangeLock struct {
	first, last uint64
	kind        int16
}

var wholeFile = rangeLock{0, lastByte, unix.F_WRLCK}

func (s rangeLock) valid() bool {
	return s.first <= s.last && s.last <= lastByte && (s.kind == unix.F_RDLCK || s.kind == unix.F_WRLCK || s.kind == unix.F_UNLCK)
}

func (s rangeLock) fcntl() *unix.Flock_t {
	lock := &unix.Flock_t{Type: s.kind, Start: int64(s.first)}
	if s.last != lastByte {
		lock.Len = int64(s.last - s.first + 1)
	}
	return lock
}

func rangeLockOf(lock *unix.Flock_t) rangeLock {
	s := rangeLock{uint64(lock.Start), lastByte, lock.Type}
	if lock.Len > 0 {
		s.last = uint64(lock.Start + lock.Len - 1)
	}
	return s
}

// rangeLocks is one owner's locks in order, with adjacent locks of one type joined, as the host's kernel keeps them.
type rangeLocks []rangeLock

// with returns the locks after a change.
func (all rangeLocks) with(change rangeLock) (next rangeLocks) {
	add := func(s rangeLock) {
		if n := len(next) - 1; n >= 0 && next[n].kind == s.kind && next[n].last+1 == s.first {
			next[n].last = s.last
		} else if s.kind != unix.F_UNLCK {
			next = append(next, s)
		}
	}
	for _, s := range all {
		if s.first < change.first {
			add(rangeLock{s.first, min(s.last, change.first-1), s.kind})
		}
	}
	add(change)
	for _, s := range all {
		if s.last > change.last {
			add(rangeLock{max(s.first, change.last+1), s.last, s.kind})
		}
	}
	return next
}

// withGaps returns ranges that cover every byte, with F_UNLCK ranges between the locks.
func (all rangeLocks) withGaps() (whole rangeLocks) {
	next := uint64(0)
	for _, s := range all {
		if s.first > next {
			whole = append(whole, rangeLock{next, s.first - 1, unix.F_UNLCK})
		}
		whole, next = append(whole, s), s.last+1
	}
	if next <= lastByte {
		whole = append(whole, rangeLock{next, lastByte, unix.F_UNLCK})
	}
	return whole
}
