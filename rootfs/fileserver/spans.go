package fileserver

import (
	"math"

	"golang.org/x/sys/unix"
)

// lastByte ends a lock that reaches to the end of any file.
const lastByte = math.MaxInt64

// span is a lock of one type on the bytes from first to last.
type span struct {
	first, last uint64
	kind        int16
}

var wholeFile = span{0, lastByte, unix.F_WRLCK}

func (s span) valid() bool {
	return s.first <= s.last && s.last <= lastByte && (s.kind == unix.F_RDLCK || s.kind == unix.F_WRLCK || s.kind == unix.F_UNLCK)
}

func (s span) fcntl() *unix.Flock_t {
	lock := &unix.Flock_t{Type: s.kind, Start: int64(s.first)}
	if s.last != lastByte {
		lock.Len = int64(s.last - s.first + 1)
	}
	return lock
}

func spanOf(lock *unix.Flock_t) span {
	s := span{uint64(lock.Start), lastByte, lock.Type}
	if lock.Len > 0 {
		s.last = uint64(lock.Start + lock.Len - 1)
	}
	return s
}

// spans are one owner's locks in order, with neighbours of one type joined, as the host's kernel keeps them.
type spans []span

// with returns the locks after a change.
func (all spans) with(change span) (next spans) {
	add := func(s span) {
		if n := len(next) - 1; n >= 0 && next[n].kind == s.kind && next[n].last+1 == s.first {
			next[n].last = s.last
		} else if s.kind != unix.F_UNLCK {
			next = append(next, s)
		}
	}
	for _, s := range all {
		if s.first < change.first {
			add(span{s.first, min(s.last, change.first-1), s.kind})
		}
	}
	add(change)
	for _, s := range all {
		if s.last > change.last {
			add(span{max(s.first, change.last+1), s.last, s.kind})
		}
	}
	return next
}

// andGaps covers every byte, with unlocked spans between the locks.
func (all spans) andGaps() (whole spans) {
	next := uint64(0)
	for _, s := range all {
		if s.first > next {
			whole = append(whole, span{next, s.first - 1, unix.F_UNLCK})
		}
		whole, next = append(whole, s), s.last+1
	}
	if next <= lastByte {
		whole = append(whole, span{next, lastByte, unix.F_UNLCK})
	}
	return whole
}
