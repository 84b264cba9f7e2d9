//go:build e2e

package main

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"maps"
	"math"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/fuselink"
)

// These are the acts against the file server. They expect the binds /rw and /ro, each with an entry "file".
func init() {
	maps.Copy(acts, map[string]func(*process, []string) any{
		"read": func(*process, []string) any { return string(must(files().read(files().in("/rw", "file")))) },

		"bad-names": badNames, "follow-links": followLinks, "race-links": raceLinks, "devices": devices, "write-read-only": writeReadOnly,
		"other-shares": otherShares, "bad-requests": badRequests, "hoard-files": hoardFiles, "leave-replies": leaveReplies,
		"learn-nodes": learnNodes, "seek-hidden": seekHidden, "chase-drafts": chaseDrafts,

		"oversized-request": sending(binary.NativeEndian.AppendUint32(nil, math.MaxUint32)),
		"second-init":       sending(hello()),
	})
}

func sending(raw []byte) func(*process, []string) any {
	return func(*process, []string) any {
		files().send(raw)
		select {}
	}
}

// xattr is a request body that sets user.x. It has the short header, since this guest does not negotiate the extended header.
var xattr = append(binary.NativeEndian.AppendUint32(nil, 1), "\x00\x00\x00\x00user.x\x00x"...)

// into returns the fixed-size part of a rename request.
func into(dir uint64) []byte { return binary.NativeEndian.AppendUint64(nil, dir) }

func setattr(valid uint32) fuse.SetAttrIn {
	return fuse.SetAttrIn{SetAttrInCommon: fuse.SetAttrInCommon{Valid: valid, Mode: 0o777}}
}

// tryContent tries each way to change a file's content. source is a file that may be read.
func (t *tally) tryContent(node, source uint64) {
	t.try(fuselink.Write, node, fuse.WriteIn{Size: 1}, []byte("x"))
	t.try(fuselink.SetAttr, node, setattr(fuse.FATTR_SIZE))
	t.try(fuselink.Fallocate, node, fuse.FallocateIn{Length: 1 << 12})
	t.try(fuselink.CopyFileRange, source, fuse.CopyFileRangeIn{NodeIdOut: node, Len: 1})
}

// tryEntry tries each way to create or remove a name in a directory. rw is a writable directory, and source is its entry "file".
func (t *tally) tryEntry(dir uint64, name string, rw, source uint64) {
	t.try(fuselink.Create, dir, fuse.CreateIn{Flags: unix.O_WRONLY | unix.O_TRUNC, Mode: 0o644}, name)
	t.try(fuselink.Mkdir, dir, fuse.MkdirIn{Mode: 0o755}, name)
	t.try(fuselink.Mknod, dir, fuse.MknodIn{Mode: unix.S_IFREG}, name)
	t.try(fuselink.Symlink, dir, name, "target")
	t.try(fuselink.Link, dir, fuse.LinkIn{Oldnodeid: source}, name)
	t.try(fuselink.Rename, rw, into(dir), "file", name)
	t.try(fuselink.Rename, dir, into(rw), name, "taken")
	t.try(fuselink.Unlink, dir, name)
	t.try(fuselink.Rmdir, dir, name)
}

// bad-names NAME... tries names that are not a single directory entry: a built-in list, and its arguments.
func badNames(_ *process, args []string) any {
	var t tally
	rw, file := files().in("/rw"), files().in("/rw", "file")
	for _, name := range append(args, "", ".", "..", "/", "./file", "..\x00file", "\x00..", strings.Repeat("../", 2000)) {
		for _, dir := range []uint64{rw, fuse.FUSE_ROOT_ID} {
			_, err := files().find(dir, name)
			t.note("look up "+name, err)
			t.tryEntry(dir, name, rw, file)
		}
	}
	return &t
}

// follow-links BIND DIRECTORY makes links to a directory and to its "canary", and uses them as if they were their targets.
func followLinks(_ *process, args []string) any {
	var t tally
	s := files()
	rw, file := s.in(args[0]), s.in(args[0], "file")
	must(s.ask(fuselink.Symlink, rw, "to-dir", args[1]))
	must(s.ask(fuselink.Symlink, rw, "to-file", args[1]+"/canary"))
	dir, link := s.in(args[0], "to-dir"), s.in(args[0], "to-file")
	must(s.read(file)) // The server may also send the file's neighbours.
	t.try(fuselink.Lookup, dir, "canary")
	t.tryEntry(dir, "canary", rw, file)
	t.tryContent(link, file)
	t.try(fuselink.Read, link, fuse.ReadIn{Size: 100})
	t.try(fuselink.CopyFileRange, link, fuse.CopyFileRangeIn{NodeIdOut: file, Len: 100})
	t.try(fuselink.SetAttr, link, setattr(fuse.FATTR_MODE))
	t.try(fuselink.SetXattr, link, xattr)
	t.try(fuselink.Create, rw, fuse.CreateIn{Flags: unix.O_WRONLY | unix.O_TRUNC}, "to-file")
	return &t
}

// together runs work for each number below count, many at a time.
func together(count int, work func(int)) {
	var next atomic.Int64
	var group sync.WaitGroup
	for range 32 {
		group.Go(func() {
			for i := int(next.Add(1)) - 1; i < count; i = int(next.Add(1)) - 1 {
				work(i)
			}
		})
	}
	group.Wait()
}

// race-links COUNT uses /rw/swapped/canary while the host swaps that directory with a link, until it has both succeeded and
// failed so many times.
func raceLinks(_ *process, args []string) any {
	s, count := files(), int64(number(args[0]))
	rw := s.in("/rw")
	var met, missed atomic.Int64
	together(32, func(int) {
		for min(met.Load(), missed.Load()) < count {
			node, err := s.find(rw, "swapped", "canary")
			if err == nil {
				_, _ = s.ask(fuselink.Write, node, fuse.WriteIn{Size: 1, Offset: 20}, []byte("x"))
				_, err = s.read(node)
			}
			if err == nil {
				met.Add(1)
			} else {
				missed.Add(1)
			}
		}
	})
	return "done"
}

// devices NAME... tries to create device nodes, and to use the device nodes that the host has put in /rw.
func devices(_ *process, args []string) any {
	var t tally
	rw, file := files().in("/rw"), files().in("/rw", "file")
	for _, mode := range []uint32{unix.S_IFCHR, unix.S_IFBLK, unix.S_IFREG | unix.S_ISUID} {
		t.try(fuselink.Mknod, rw, fuse.MknodIn{Mode: mode | 0o777, Rdev: uint32(unix.Mkdev(1, 5))}, "made")
	}
	for _, name := range args {
		node := files().in("/rw", name)
		t.try(fuselink.Read, node, fuse.ReadIn{Size: 100})
		t.try(fuselink.Create, rw, fuse.CreateIn{Flags: unix.O_RDWR}, name)
		t.tryContent(node, file)
	}
	return &t
}

func writeReadOnly(*process, []string) any {
	var t tally
	s := files()
	rw, source, ro, file := s.in("/rw"), s.in("/rw", "file"), s.in("/ro"), s.in("/ro", "file")
	t.tryContent(file, source)
	t.tryEntry(ro, "new", rw, source)
	t.try(fuselink.Unlink, ro, "file")
	t.try(fuselink.Rename, ro, into(ro), "file", "moved")
	t.try(fuselink.Link, rw, fuse.LinkIn{Oldnodeid: file}, "writable")
	t.try(fuselink.SetXattr, file, xattr)
	for _, valid := range []uint32{fuse.FATTR_MODE, fuse.FATTR_UID, fuse.FATTR_MTIME} {
		t.try(fuselink.SetAttr, file, setattr(valid))
	}
	return &t
}

// other-shares CONTAINER looks for another container's shares, by their predictable names and by node number.
func otherShares(p *process, args []string) any {
	var t tally
	s := files()
	for _, own := range shares.Range {
		if name := strings.Replace(own.(string), p.ref.Container, args[0], 1); name != own {
			_, err := s.find(fuse.FUSE_ROOT_ID, name)
			t.note(name, err)
		}
	}
	together(500, func(node int) {
		_, _ = s.read(uint64(node))
		if found, err := s.find(uint64(node), "canary"); err == nil {
			_, _ = s.read(found)
		}
	})
	return &t
}

// bad-requests sends each operation with bodies that are cut short or have every bit set, and returns how many were answered.
func badRequests(*process, []string) any {
	s := files()
	nodes := []uint64{0, s.in("/ro"), s.in("/ro", "file"), math.MaxUint64}
	must(s.ask(fuselink.Create, s.in("/rw"), fuse.CreateIn{Mode: 0o644}, "scratch"))
	nodes = append(nodes, s.in("/rw", "scratch"))
	before := s.answers.Load()
	for opcode := range fuselink.Opcode(64) {
		for _, node := range nodes {
			for _, size := range []int{0, 1, 7, 8, 16, 40, 100} {
				if opcode != fuselink.Init && (opcode != fuselink.Forget && opcode != fuselink.BatchForget || node == 0) {
					s.send(request(opcode, node, math.MaxUint64, bytes.Repeat([]byte{0xff}, size)))
				}
			}
		}
	}
	must(s.ask(fuselink.GetAttr, s.in("/rw"), fuse.GetAttrIn{}))
	return s.answers.Load() - before
}

// hoard-files COUNT creates, opens and reads files, and never releases them.
func hoardFiles(_ *process, args []string) any {
	s := files()
	dir := binary.NativeEndian.Uint64(must(s.ask(fuselink.Mkdir, s.in("/rw"), fuse.MkdirIn{Mode: 0o755}, "hoard")))
	together(number(args[0]), func(i int) {
		node := binary.NativeEndian.Uint64(must(s.ask(fuselink.Create, dir, fuse.CreateIn{Mode: 0o644}, fmt.Sprint(i))))
		s.send(append(request(fuselink.Open, node, math.MaxUint64, fuse.OpenIn{}), request(fuselink.Read, node, math.MaxUint64, fuse.ReadIn{Size: 1})...))
	})
	return "done"
}

// leave-replies asks for a gigabyte, and reads none of it.
func leaveReplies(*process, []string) any {
	s := files()
	file := s.in("/rw", "file")
	must(s.ask(fuselink.Write, file, fuse.WriteIn{Size: 1, Offset: 128 << 10}, []byte("x")))
	s.unread.Store(true)
	s.send(bytes.Repeat(request(fuselink.Read, file, math.MaxUint64, fuse.ReadIn{Size: 256 << 10}), 4096))
	return "done"
}
