package fileserver

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/rootfs/share"
)

func (g *guest) file(content []byte) *os.File {
	file, err := os.CreateTemp(g.TempDir(), "")
	g.check(err)
	g.Cleanup(func() { _ = file.Close() })
	_, err = file.Write(content)
	g.check(err)
	return file
}

func (g *guest) save() *os.File {
	g.Helper()
	state := g.file(nil)
	g.fs.initRequest = hello
	g.check(g.fs.save(state))
	return state
}

// successor is a new server with a container's root and a copy of the share, whose inode numbers therefore differ.
func (g *guest) successor() *guest {
	base := g.TempDir()
	g.check(exec.Command("cp", "-a", g.dir, base+"/share").Run())
	next := newGuestIn(g.TB, base, g.fs.limits)
	next.bind(share.Share{Export: share.Export{Root: true}, Source: g.TempDir(), Target: "/"})
	return next
}

func (g *guest) tryLoad(state *os.File) (outdated []byte, err error) {
	g.fs.mu.Lock()
	defer g.fs.unlock()
	_, outdated, err = g.fs.load(state)
	return outdated, err
}

// load returns the names and the nodes that the guest is told to invalidate.
func (g *guest) load(state *os.File) (names []string, nodes map[uint64]bool) {
	g.Helper()
	outdated, err := g.tryLoad(state)
	g.check(err)
	nodes = map[uint64]bool{}
	return parseNotices(outdated, nodes), nodes
}

func (g *guest) reads(id uint64, want string) {
	g.Helper()
	if data, status := g.read(id); data != want || !status.Ok() {
		g.Errorf("node %d has %q (%v), want %q", id, data, status, want)
	}
}

func (g *guest) attributes(id uint64) (out fuse.AttrOut) {
	g.Helper()
	g.want("getattr", g.fs.GetAttr(nil, &fuse.GetAttrIn{InHeader: at(id)}, &out), 0)
	return out
}

func TestNodesAreFoundAgainInACopy(t *testing.T) {
	g := newGuest(t, limits{nodes: 100, descriptors: 3, watches: 100})
	ids := map[string]uint64{}
	for _, name := range []string{"a/b/same", "changed", "gone", "lost/file", "now-dir", "linked/file", "first", "old", "moved", "\xff"} {
		g.put(name, name)
		ids[name] = g.node(name)
	}
	g.put("unseen/file", "")
	g.want("link", g.link(ids["first"], "second"), 0)
	g.want("rename", g.rename("old", "a/new", 0), 0)
	g.reads(ids["moved"], "moved")
	g.check(os.Rename(g.dir+"/moved", g.dir+"/unseen/moved"))
	number := g.attributes(ids["a/b/same"]).Ino

	state, next := g.save(), g.successor()
	for _, name := range []string{"gone", "lost", "now-dir", "first"} {
		g.check(os.RemoveAll(next.dir + "/" + name))
	}
	next.put("changed", "anew")
	next.put("now-dir/file", "")
	g.check(os.Rename(next.dir+"/linked", next.dir+"/elsewhere"))
	g.check(os.Symlink("elsewhere", next.dir+"/linked"))
	next.load(state)
	for _, name := range []string{"gone", "lost/file", "now-dir", "linked/file"} {
		_, status := next.read(ids[name])
		g.want(name, status, unix.ESTALE)
	}

	// The second restore is of a server that was itself restored.
	last := next.restored()
	for _, server := range []*guest{next, last} {
		server.reads(ids["changed"], "anew")
		for name, now := range map[string]string{"a/b/same": "a/b/same", "first": "second", "old": "a/new", "moved": "unseen/moved", "\xff": "\xff"} {
			if server.reads(ids[name], name); server.node(now) != ids[name] {
				t.Errorf("%s leads to another node", now)
			}
		}
		if got := server.attributes(ids["a/b/same"]).Ino; got != number {
			t.Errorf("the inode number changed from %d to %d", number, got)
		}
		if fresh := server.lookup(server.root, "unseen", "file"); fresh.NodeId <= g.fs.lastID || fresh.Ino>>deviceShift == number>>deviceShift {
			t.Errorf("a new node may be taken for an old one: %v", &fresh)
		}
	}
	g.reads(ids["gone"], "gone")
}

func (g *guest) restored() *guest {
	next := g.successor()
	next.load(g.save())
	return next
}

func TestRestoreOutdatesTheCacheAndWatchesAgain(t *testing.T) {
	g := newGuest(t, roomy)
	g.put("dir/file", "")
	file := g.node("dir/file")
	g.node("absent")
	g.node("late")
	g.put("late", "")
	g.notices() // The guest never gets these.

	next := g.successor()
	names, nodes := next.load(g.save())
	if slices.Sort(names); !slices.Equal(slices.Compact(names), []string{"absent", "dir", "file", "late"}) || !nodes[file] || !nodes[g.root] {
		t.Errorf("only %v and %v were outdated", names, nodes)
	}
	next.put("dir/file", "the host's")
	if _, nodes := next.notices(); !nodes[file] {
		t.Error("a change after the restore went unnoticed")
	}
}

func TestListingGoesOnAfterARestore(t *testing.T) {
	g := newGuest(t, roomy)
	for i := range 40 {
		g.put(fmt.Sprint(i), "")
	}
	var names []string
	for offset := uint64(0); ; g = g.restored() {
		page := fuse.NewDirEntryList(make([]byte, 512), offset)
		g.want("readdir", g.fs.ReadDir(nil, &fuse.ReadIn{InHeader: at(g.root), Offset: offset}, page), 0)
		entries, err := fuse.ParseDirEntries(page.Bytes())
		if g.check(err); len(entries) == 0 {
			break
		}
		for _, e := range entries {
			offset, names = e.Off, append(names, e.Name)
		}
	}
	if slices.Sort(names); len(names) != 42 || len(slices.Compact(names)) != 42 {
		t.Errorf("got %v", names)
	}
}

func TestDeletedFilesAreCarried(t *testing.T) {
	g := newGuest(t, roomy)
	g.put("deleted", "deleted")
	g.put("replaced", "replaced")
	g.check(os.Truncate(g.dir+"/deleted", 1<<36))
	g.check(unix.Mkfifo(g.dir+"/fifo", 0o640))
	g.want("mkdir", g.mkdir("dir"), 0)
	deleted, replaced, fifo, dir := g.node("deleted"), g.node("replaced"), g.node("fifo"), g.node("dir")
	g.want("unlink", g.unlink("deleted"), 0)
	g.want("unlink", g.unlink("fifo"), 0)
	g.want("rmdir", g.fs.Rmdir(nil, new(at(g.root)), "dir"), 0)
	g.reads(replaced, "replaced")
	g.put("new", "new")
	g.check(os.Rename(g.dir+"/new", g.dir+"/replaced"))
	var temporary fuse.CreateOut
	g.want("tmpfile", g.fs.Tmpfile(nil, &fuse.CreateIn{InHeader: at(g.root), Mode: 0o600}, &temporary), 0)

	next := g.restored().restored()
	next.reads(deleted, "deleted"+strings.Repeat("\x00", 93))
	next.reads(replaced, "replaced")
	for _, id := range []uint64{deleted, fifo, dir} {
		if was, is := g.attributes(id), next.attributes(id); is.Nlink != 0 || is.Ino != was.Ino || is.Mode != was.Mode ||
			is.Mtime != was.Mtime || is.Mtimensec != was.Mtimensec || id == deleted && is.Size != was.Size {
			t.Errorf("%v became %v", &was, &is)
		}
	}
	g.want("write", next.write(temporary.NodeId, "later"), 0)
	g.want("link", next.link(temporary.NodeId, "named"), 0)
	next.reads(next.node("named"), "later")
	if left, _ := os.ReadDir(next.fs.exports[1].Source); len(left) > 0 {
		t.Errorf("%v is left in the root", left)
	}
}

func TestFailedSaveSaysWhyAndLeavesTheServerWorking(t *testing.T) {
	g := newGuest(t, roomy)
	g.put("large", strings.Repeat("x", int(roomy.unnamedBytes)+1))
	large := g.node("large")
	g.save()
	g.want("unlink", g.unlink("large"), 0)
	if err := g.fs.save(g.file(nil)); err == nil || !strings.Contains(err.Error(), `"/w/large"`) {
		t.Errorf("got %v", err)
	}
	g.fs.exports[0].ReadOnly = true
	if err := g.fs.save(g.file(nil)); !errors.Is(err, errNoPlace) {
		t.Errorf("with nowhere to restore it: %v", err)
	}
	g.reads(large, strings.Repeat("x", 100))
	g.fs.Forget(large, 1)
	g.save()
}

func TestNewRulesHoldForRestoredNodes(t *testing.T) {
	g := newGuest(t, roomy)
	g.put("dir/kept", "kept")
	g.put("deleted", "deleted")
	kept, deleted := g.node("dir/kept"), g.node("deleted")
	g.want("write", g.write(kept, "k"), 0)
	g.want("unlink", g.unlink("deleted"), 0)
	next := g.successor()
	next.fs.exports[0].ReadOnly = true
	next.protect("/w/dir")
	next.load(g.save())
	next.frozen("a protected file", kept)
	next.reads(deleted, "deleted")
	g.want("write to a deleted file", next.write(deleted, "x"), unix.EROFS)
}

func TestSharesAreMatchedByTarget(t *testing.T) {
	g := newGuest(t, roomy)
	hosts := share.Share{Source: g.file([]byte("old")).Name(), Target: "/etc/hosts"}
	id, known := g.bind(hosts), g.fs.exports[1].Name
	state := g.save()
	if _, err := g.successor().tryLoad(state); err == nil || !strings.Contains(err.Error(), "/etc/hosts") {
		t.Errorf("without the share: %v", err)
	}

	next := g.successor()
	next.fs.exports[1].Name = "root"
	hosts.Source = g.file([]byte("new")).Name()
	next.bind(hosts)
	next.load(state)
	if next.reads(id, "new"); next.lookup(fuse.FUSE_ROOT_ID, known).NodeId != id {
		t.Error("its old name leads to another node")
	}
	next.fs.withdraw(next.fs.exports[2].Name)
	g.want("look up after its removal", next.fs.Lookup(nil, new(at(fuse.FUSE_ROOT_ID)), known, &fuse.EntryOut{}), unix.ENOENT)
}
