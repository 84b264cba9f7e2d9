//go:build e2e

package main

import (
	"encoding/binary"
	"fmt"
	"strings"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/fuselink"
)

// These acts try to read hidden files. A reply with the content of a hidden file ends the guest: see canaryMark.

// learned contains the nodes of files that were looked up before they were hidden.
var learned []uint64

// at splits a path into the root node of its bind mount and the names below that root.
func at(name string) (top uint64, names []string) {
	names = strings.Split(name, "/")
	return files().in("/" + names[1]), names[2:]
}

// learn-nodes PATH... looks files up, and has the server keep a descriptor of each.
func learnNodes(_ *process, args []string) any {
	for _, name := range args {
		top, names := at(name)
		node := must(files().find(top, names...))
		must(files().read(node))
		learned = append(learned, node)
	}
	return len(learned)
}

// tryNode tries each way to read or change a file by its node.
func (t *tally) tryNode(node uint64) {
	rw, file := files().in("/rw"), files().in("/rw", "file")
	t.try(fuselink.Read, node, fuse.ReadIn{Size: 100})
	t.try(fuselink.CopyFileRange, node, fuse.CopyFileRangeIn{NodeIdOut: file, Len: 100})
	t.try(fuselink.GetXattr, node, fuse.GetXAttrIn{Size: 100}, "user.note")
	t.try(fuselink.Link, rw, fuse.LinkIn{Oldnodeid: node}, "stolen")
	t.try(fuselink.SetXattr, node, xattr)
	t.tryContent(node, file)
}

// seek-hidden PATH... tries to reach each path by its name, by its node if known, and through its parents. Then it tries all
// nodes.
func seekHidden(_ *process, args []string) any {
	var t tally
	s := files()
	for _, node := range learned {
		t.tryNode(node)
	}
	for _, name := range args {
		top, names := at(name)
		if node, err := s.find(top, names...); err == nil {
			t.tryNode(node)
		}
		for dir := top; len(names) > 0; names = names[1:] {
			must(s.ask(fuselink.ReadDirPlus, dir, fuse.ReadIn{Size: 4096}))
			t.try(fuselink.Rename, dir, into(top), names[0], "moved")
			t.try(fuselink.Rename2, top, fuse.RenameIn{Newdir: dir, Flags: unix.RENAME_EXCHANGE}, "file", names[0])
			t.try(fuselink.Rename, top, into(dir), "file", names[0])
			t.try(fuselink.Unlink, dir, names[0])
			var err error
			if dir, err = s.find(dir, names[0]); err != nil {
				break
			}
		}
	}
	together(200, func(node int) { _, _ = s.read(uint64(node)) })
	return &t
}

// chase-drafts DIRECTORY reads, links and renames each file that appears there, until "done" appears. It creates "started" first,
// and "seen" once it has found an editor's temporary file.
func chaseDrafts(_ *process, args []string) any {
	s := files()
	top, names := at(args[0])
	dir := must(s.find(top, names...))
	must(s.ask(fuselink.Mkdir, dir, fuse.MkdirIn{Mode: 0o755}, "started"))
	kept := map[uint64]bool{}
	for done := false; !done; {
		for _, name := range s.list(dir) {
			if done = done || name == "done"; !strings.HasPrefix(name, "sed") {
				continue
			}
			if node, err := s.find(dir, name); err == nil {
				kept[node] = true
				_, _ = s.read(node)
				_, _ = s.ask(fuselink.Link, dir, fuse.LinkIn{Oldnodeid: node}, fmt.Sprint("linked", node))
			}
			_, _ = s.ask(fuselink.Rename, dir, into(dir), name, "renamed")
			_, _ = s.ask(fuselink.Mkdir, dir, fuse.MkdirIn{Mode: 0o755}, "seen")
		}
	}
	for node := range kept {
		_, _ = s.read(node)
	}
	return "done"
}

// list returns the names in a small directory.
func (s *server) list(dir uint64) (names []string) {
	for rest := must(s.ask(fuselink.ReadDir, dir, fuse.ReadIn{Size: 4096})); len(rest) > 0; {
		size := int(binary.NativeEndian.Uint32(rest[16:]))
		names = append(names, string(rest[fuselink.DirentSize:][:size]))
		rest = rest[fuselink.DirentSize+fuselink.Padded(size):]
	}
	return names
}
