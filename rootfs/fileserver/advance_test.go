package fileserver

import (
	"encoding/binary"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/fuselink"
)

func newRoot(t *testing.T, l limits) *guest {
	g := newGuest(t, l)
	g.fs.exports[0].Root = true
	return g
}

// after calls anticipate for a successful request about a node.
func (g *guest) after(opcode fuselink.Opcode, id uint64) {
	g.fs.anticipate(request(opcode, id, make([]byte, 40)), fuselink.AppendHeader(nil, 0, 0, 1))
}

type posting struct {
	kind fuselink.Advance
	node uint64
}

// posted empties the outbox.
func (g *guest) posted() map[posting]string {
	all := map[posting]string{}
	for rest := g.fs.takeOutbox(); len(rest) > 0; rest = rest[binary.NativeEndian.Uint32(rest):] {
		kind, node, body, _ := fuselink.ParseAdvance(rest[:binary.NativeEndian.Uint32(rest)])
		all[posting{kind, node}] = string(body)
	}
	return all
}

func (g *guest) posts(what string, want ...posting) {
	g.Helper()
	got := g.posted()
	if len(want) == 0 && len(got) > 0 || slices.ContainsFunc(want, func(p posting) bool { _, ok := got[p]; return !ok }) {
		g.Errorf("%s: got %v, want %v", what, slices.Collect(maps.Keys(got)), want)
	}
}

func TestEveryChangeToAFileRevokesItsAnswers(t *testing.T) {
	for what, change := range map[string]func(g *guest, file uint64){
		"a write": func(g *guest, file uint64) { g.write(file, "new") },
		"a chmod": func(g *guest, file uint64) {
			in := fuse.SetAttrInCommon{InHeader: at(file), Valid: fuse.FATTR_MODE, Mode: 0o600}
			g.fs.SetAttr(nil, &fuse.SetAttrIn{SetAttrInCommon: in}, &fuse.AttrOut{})
		},
		"an unlink": func(g *guest, _ uint64) { g.fs.Unlink(nil, new(at(g.root)), "file") },
		"a link": func(g *guest, file uint64) {
			g.fs.Link(nil, &fuse.LinkIn{InHeader: at(g.root), Oldnodeid: file}, "second", &fuse.EntryOut{})
		},
		"a rename": func(g *guest, _ uint64) {
			g.fs.Rename(nil, &fuse.RenameIn{InHeader: at(g.root), Newdir: g.root}, "file", "moved")
		},
		"a lock":             func(g *guest, file uint64) { g.after(fuselink.SetLock, file) },
		"the host's write":   func(g *guest, _ uint64) { g.put("file", "the host's"); g.notices() },
		"the host's removal": func(g *guest, _ uint64) { g.check(os.Remove(g.dir + "/file")); g.notices() },
		"lost events":        func(g *guest, _ uint64) { g.fs.invalidateAll(&notices{inodes: map[*node]bool{}}) },
		"a withdrawal":       func(g *guest, _ uint64) { g.fs.withdraw(g.fs.exports[0].Name) },
	} {
		g := newGuest(t, roomy)
		g.put("file", "data")
		file := g.lookup(g.root, "file").NodeId
		g.after(fuselink.Read, file)
		g.after(fuselink.SetAttr, file)
		g.posts("before "+what, posting{fuselink.Attributes, file}, posting{fuselink.NoCapabilities, file})
		change(g, file)
		g.posts(what, posting{fuselink.Revoke, file})
	}
}

func TestNothingIsAdvancedWhoseChangeCouldBeMissed(t *testing.T) {
	g := newRoot(t, limits{nodes: 100, descriptors: 10, watches: 1})
	g.put("unwatched/file", "data")
	g.put("linked", "data")
	g.check(os.Link(g.dir+"/linked", g.dir+"/unwatched/link"))
	g.after(fuselink.Read, g.lookup(g.root, "unwatched", "file").NodeId)
	g.after(fuselink.ReadDir, g.lookup(g.root, "unwatched").NodeId)
	g.after(fuselink.Read, g.lookup(g.root, "linked").NodeId)
	g.posts("without a watch, and with two names")
}

func TestOnlyARootsDirectoriesAreSent(t *testing.T) {
	g := newGuest(t, roomy)
	g.put("file", "data")
	g.after(fuselink.Lookup, g.root)
	g.posts("in a bind")
}

func TestDirectoryIsSentOnceItsLookupsHavePaidForIt(t *testing.T) {
	g := newRoot(t, roomy)
	for i := range 2*namesPerTrip + 1 {
		g.put(fmt.Sprint(i), "")
	}
	for range 2 {
		g.after(fuselink.Lookup, g.root)
		g.posts("at first")
	}
	g.after(fuselink.Lookup, g.root)
	g.posts("the third time", posting{fuselink.Directory, g.root})
	g.after(fuselink.Lookup, g.root)
	g.posts("once more")

	for _, n := range g.fs.byID[g.root].dir.entries {
		g.fs.Forget(n.id, 1)
	}
	if len(g.fs.byID) != 1 {
		t.Errorf("%d nodes are left after the relay has forgotten them", len(g.fs.byID))
	}
}

func TestChangesToASentDirectoryAreRevoked(t *testing.T) {
	g := newRoot(t, roomy)
	g.put("file", "")
	g.notices()
	g.fs.byID[g.root].dir.changed = time.Time{}
	g.after(fuselink.Lookup, g.root)
	g.posts("a lookup", posting{fuselink.Directory, g.root})
	g.want("create", g.create("made"), 0)
	if got := g.posted()[posting{fuselink.RevokeName, g.root}]; got != "made" {
		t.Errorf("the guest's new file revoked the name %q", got)
	}
	g.put("new", "")
	// The guest's attempt finds the host's file before the event is read, and is told to look again.
	g.want("create over the host's", g.create("new"), unix.ESTALE)
	g.posts("a failed attempt", posting{fuselink.RevokeName, g.root})
	g.notices()
	g.posts("the host's new file", posting{fuselink.RevokeDirectory, g.root})
}

func TestSmallFilesFollowTheirSibling(t *testing.T) {
	g := newRoot(t, roomy)
	g.put("first", "one")
	g.put("second", "two")
	g.put("large", strings.Repeat("x", maxSentFile+1))
	g.check(os.Symlink(g.canary, g.dir+"/link"))
	g.after(fuselink.Lookup, g.root)
	id := func(name string) uint64 { return g.fs.byID[g.root].dir.entries[name].id }
	g.after(fuselink.Read, id("first"))
	posted := g.posted()
	for name, want := range map[string]string{"first": "", "second": "two", "large": "", "link": g.canary} {
		if got := posted[posting{fuselink.Content, id(name)}]; got != want {
			t.Errorf("the content sent for %s is %.20q, want %q", name, got, want)
		}
	}
}

func TestAbsentNameIsRevokedWhoeverCreatesIt(t *testing.T) {
	for what, change := range map[string]func(g *guest){
		"the guest's file": func(g *guest) { g.want("create", g.create("new"), 0) },
		"the guest's rename": func(g *guest) {
			g.fs.Rename(nil, &fuse.RenameIn{InHeader: at(g.lookup(g.root, "dir").NodeId), Newdir: g.root}, "file", "new")
		},
		"the host's file":        func(g *guest) { g.put("new", ""); g.notices() },
		"the host's rename":      func(g *guest) { g.check(os.Rename(g.dir+"/dir/file", g.dir+"/new")); g.notices() },
		"a file that was listed": func(g *guest) { g.put("new", ""); g.lookup(g.root, "new"); g.notices() },
		"lost events":            func(g *guest) { g.fs.invalidateAll(&notices{inodes: map[*node]bool{}}) },
	} {
		g := newGuest(t, roomy)
		g.fs.advancing = true
		g.put("dir/file", "")
		g.notices()
		g.fs.Lookup(nil, new(at(g.root)), "new", &fuse.EntryOut{})
		g.posts("just after the host has changed the directory")
		g.fs.byID[g.root].dir.changed = time.Time{}
		g.fs.Lookup(nil, new(at(g.root)), "new", &fuse.EntryOut{})
		if got := g.posted()[posting{fuselink.Absent, g.root}]; got != "new" {
			t.Errorf("before %s, the absent name is %q", what, got)
		}
		change(g)
		g.posts(what, posting{fuselink.Revoke, g.root})
	}
}

func TestFirstWriteIsFollowedByTheNewAttributes(t *testing.T) {
	g := newGuest(t, roomy)
	g.want("create", g.create("file"), 0)
	file := g.lookup(g.root, "file").NodeId
	g.write(file, "data")
	g.after(fuselink.Write, file)
	var sent fuse.AttrOut
	if copy(bytesOf(&sent), g.posted()[posting{fuselink.Attributes, file}]); sent.Size != 4 {
		t.Errorf("the attributes give the size %d, want 4", sent.Size)
	}
}
