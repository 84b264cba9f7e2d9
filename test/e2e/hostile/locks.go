//go:build e2e

package main

import (
	"encoding/binary"
	"fmt"
	"math"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/fuselink"
)

func init() { acts["keep-locks"], acts["flood-locks"] = keepLocks, floodLocks }

func lockRequest(flags, kind uint32, first, last uint64) fuse.LkIn {
	return fuse.LkIn{LkFlags: flags, Lk: fuse.FileLock{Typ: kind, Start: first, End: last}}
}

// keepLocks takes every kind of lock on a file, and never releases any.
func keepLocks(*process, []string) any {
	s := files()
	for _, flags := range []uint32{fuse.LK_FLOCK, 0, fuselink.LockMapping} {
		must(s.ask(fuselink.SetLock, s.in("/rw", "file"), lockRequest(flags, unix.F_WRLCK, 0, math.MaxInt64)))
	}
	var t tally
	for _, flags := range []uint32{0, fuselink.LockMapping} {
		t.try(fuselink.SetLock, s.in("/ro", "file"), lockRequest(flags, unix.F_WRLCK, 0, math.MaxInt64))
	}
	t.try(fuselink.Merge, s.in("/ro", "file"), fuselink.AppendNumbers(nil, 0, 1), make([]byte, 2*fuselink.PageSize))
	t.try(fuselink.Append, s.in("/ro", "file"), fuselink.AppendNumbers(nil, 0), "more")
	const waitingLock = fuselink.SetLock + 1
	t.try(waitingLock, s.in("/rw", "file"), lockRequest(0, unix.F_WRLCK, 0, 0))
	t.try(fuselink.SetLock, s.in("/rw", "file"), lockRequest(0, unix.F_WRLCK, 2, math.MaxUint64))
	return t.String()
}

// floodLocks takes byte-range locks and file locks, holds files and leaves appends unfinished, each as often as its arguments
// say. It prints whether the last byte-range lock and the last file lock were granted.
func floodLocks(_ *process, args []string) any {
	s, count := files(), uint64(number(args[0]))
	// Waiting for each answer would take too long under emulation.
	burst := func(opcode fuselink.Opcode, node uint64, parts ...any) {
		s.send(request(opcode, node, s.last.Add(1), parts...))
	}
	dir, file := s.in("/rw"), s.in("/rw", "bytes")
	for i := range count {
		burst(fuselink.SetLock, file, lockRequest(0, unix.F_RDLCK, 2*i, 2*i))
	}
	_, onByte := s.ask(fuselink.SetLock, file, lockRequest(0, unix.F_RDLCK, 2*count, 2*count))

	create := func(i uint64) []any { return []any{fuse.CreateIn{Mode: 0o644}, fmt.Sprint("locked", i)} }
	first := binary.NativeEndian.Uint64(must(s.ask(fuselink.Create, dir, create(0)...)))
	for i := range count / 2 { // The server numbers its nodes in order.
		burst(fuselink.Create, dir, create(i+1)...)
		burst(fuselink.SetLock, first+i, lockRequest(fuse.LK_FLOCK, unix.F_WRLCK, 0, math.MaxInt64))
		burst(fuselink.CountHolds, 0, fuselink.AppendNumbers(nil, 1, first+i))
	}
	_, onFile := s.ask(fuselink.SetLock, first+count/2, lockRequest(fuse.LK_FLOCK, unix.F_WRLCK, 0, math.MaxInt64))
	for i := range uint64(64) {
		must(s.ask(fuselink.Append, first+i, fuselink.AppendNumbers(nil, fuselink.AppendMore), make([]byte, fuselink.MaxIO)))
	}
	return fmt.Sprint(onByte, ", ", onFile)
}
