package fileserver

import (
	"fmt"
	"os"
	"slices"
	"testing"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

func TestHostsChangesAreAnnouncedAndTheGuestsAreNot(t *testing.T) {
	g := newGuest(t, roomy)
	var made fuse.CreateOut
	g.want("create", g.fs.Create(nil, &fuse.CreateIn{InHeader: at(g.root), Mode: 0o644}, "temp", &made), 0)
	g.want("write", g.write(made.NodeId, "guest"), 0)
	g.want("rename", g.fs.Rename(nil, &fuse.RenameIn{InHeader: at(g.root), Newdir: g.root}, "temp", "file"), 0)
	g.want("mkdir", g.fs.Mkdir(nil, &fuse.MkdirIn{InHeader: at(g.root)}, "dir", &fuse.EntryOut{}), 0)
	g.want("rmdir", g.fs.Rmdir(nil, new(at(g.root)), "dir"), 0)
	if absent := g.lookup(g.root, "new"); absent.NodeId != 0 || absent.EntryTimeout() != longTimeout {
		t.Errorf("an absent name: %v", &absent)
	}
	if names, nodes := g.notices(); len(names)+len(nodes) > 0 {
		t.Errorf("the guest's own changes outdated %v and %v", names, nodes)
	}

	g.put("file", "the host's")
	g.put("new", "")
	if names, nodes := g.notices(); !slices.Contains(names, "new") || !nodes[made.NodeId] || !nodes[g.root] {
		t.Errorf("the host's changes outdated only %v and %v", names, nodes)
	}
	if fresh := g.lookup(g.root, "new"); fresh.EntryTimeout() != shortTimeout {
		t.Errorf("just after a change: %v", &fresh)
	}
}

func TestTimeoutsAreShortWithoutAWatch(t *testing.T) {
	g := newGuest(t, limits{nodes: 10, descriptors: 10, watches: 1})
	g.put("dir/file", "")
	if file := g.lookup(g.root, "dir", "file"); file.EntryTimeout() != shortTimeout || file.AttrTimeout() != shortTimeout {
		t.Errorf("got %v", &file)
	}
}

func TestOverflowOutdatesEverything(t *testing.T) {
	g := newGuest(t, roomy)
	g.put("quiet/file", "")
	g.put("a", "")
	g.put("b", "")
	file := g.lookup(g.root, "quiet", "file").NodeId
	g.notices()
	var queue int
	content, _ := os.ReadFile("/proc/sys/fs/inotify/max_queued_events")
	_, _ = fmt.Sscan(string(content), &queue)
	for i := range queue + 1 {
		g.check(os.Chmod(g.dir+"/"+"ab"[i%2:][:1], 0o600))
	}
	if names, nodes := g.notices(); !slices.Contains(names, "file") || !nodes[file] {
		t.Errorf("only %v and %v were outdated", names, nodes)
	}
	if again := g.lookup(g.root, "quiet"); again.EntryTimeout() != shortTimeout {
		t.Errorf("after the overflow: %v", &again)
	}
}

func TestNodesAreReopenedAfterEvictionAndRenames(t *testing.T) {
	g := newGuest(t, limits{nodes: 100, descriptors: 1, watches: 100})
	g.put("a/b/file", "data")
	g.put("other/file", "")
	file := g.lookup(g.root, "a", "b", "file").NodeId
	for what, move := range map[string]func(){
		"the guest": func() {
			g.want("rename", g.fs.Rename(nil, &fuse.RenameIn{InHeader: at(g.root), Newdir: g.root}, "a", "moved"), 0)
			g.check(os.Rename(g.dir+"/moved", g.dir+"/a"))
		},
		"the host": func() {
			g.check(os.Rename(g.dir+"/a/b", g.dir+"/other/b"))
		},
	} {
		g.lookup(g.root, "other")
		move()
		g.notices()
		g.read(g.lookup(g.root, "other", "file").NodeId)
		if data, status := g.read(file); data != "data" {
			t.Errorf("after a rename by %s: %q, %v", what, data, status)
		}
	}
}

func TestUnlinkedFileLastsUntilItIsForgotten(t *testing.T) {
	g := newGuest(t, limits{nodes: 100, descriptors: 1, watches: 100})
	g.put("file", "data")
	g.put("other", "")
	file := g.lookup(g.root, "file").NodeId
	g.want("unlink", g.fs.Unlink(nil, new(at(g.root)), "file"), 0)
	g.read(g.lookup(g.root, "other").NodeId)
	if data, status := g.read(file); data != "data" {
		t.Errorf("got %q, %v", data, status)
	}
	g.fs.Forget(file, 1)
	_, status := g.read(file)
	g.want("read after forget", status, unix.ESTALE)
	if g.fs.orphans != 0 {
		t.Error("its descriptor is still held")
	}
}

func TestListingSkipsNothingWhileEntriesAreDeleted(t *testing.T) {
	g := newGuest(t, roomy)
	for i := range 500 {
		g.put(fmt.Sprint(i), "")
	}
	seen := 0
	for offset := uint64(0); ; {
		page := fuse.NewDirEntryList(make([]byte, 512), offset)
		g.want("readdir", g.fs.ReadDir(nil, &fuse.ReadIn{InHeader: at(g.root), Offset: offset}, page), 0)
		entries, err := fuse.ParseDirEntries(page.Bytes())
		if g.check(err); len(entries) == 0 {
			break
		}
		for _, e := range entries {
			if offset = e.Off; validName(e.Name) {
				g.check(os.Remove(g.dir + "/" + e.Name))
				seen++
			}
		}
		g.notices() // This drops the listing, so the next page comes from a new one.
	}
	if seen != 500 {
		t.Errorf("%d of 500 names were listed", seen)
	}
}
