package fileserver

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"io"
	"log"
	"math/rand/v2"
	"os"
	"slices"
	"sync"
	"testing"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/fuselink"
	"github.com/agentvm/agentvm/rootfs/fileserver/tally"
	"github.com/agentvm/agentvm/rootfs/share"
)

// newImage returns a guest of an image filesystem. Its one share is writable on the host, so only the server refuses changes.
func newImage(t testing.TB, l limits) *guest {
	base := t.TempDir()
	g := &guest{TB: t, fs: newImageFilesystem("/proc/self/fd/", l), dir: base + "/share", canary: base + "/canary"}
	g.check(os.WriteFile(g.canary, []byte("canary"), 0o600))
	g.check(os.Mkdir(g.dir, 0o755))
	g.root = g.addImage("image", g.dir)
	return g
}

func (g *guest) addImage(name, dir string) uint64 {
	fd, err := unix.Open(dir, unix.O_PATH, 0)
	g.check(err)
	image := share.Share{Export: share.Export{Name: name}, Target: "/", Image: true}
	g.check(g.fs.exportImage(pendingShare{Share: image, fd: fd}))
	g.Cleanup(func() { g.fs.withdraw(name) })
	return g.lookup(fuse.FUSE_ROOT_ID, name).NodeId
}

// putLinked writes a file that has several names.
func (g *guest) putLinked(content string, names ...string) {
	g.put(names[0], content)
	for _, name := range names[1:] {
		g.put(name, "")
		g.check(os.Remove(g.dir + "/" + name))
		g.onHost(os.Link, names[0], name)
	}
}

func (g *guest) list(dir uint64) map[string]fuse.DirEntry {
	page := fuse.NewDirEntryList(make([]byte, 64<<10), 0)
	g.want("readdir", g.fs.ReadDir(nil, &fuse.ReadIn{InHeader: at(dir)}, page), 0)
	entries, err := fuse.ParseDirEntries(page.Bytes())
	g.check(err)
	all := map[string]fuse.DirEntry{}
	for _, e := range entries {
		all[e.Name] = e
	}
	return all
}

// forgetAll drops every reference but those to the top, as a guest does that is short of memory.
func (g *guest) forgetAll() {
	for id := g.root + 1; id <= g.fs.lastID; id++ {
		g.fs.Forget(id, 1<<30)
	}
}

// recorder collects what a server sends.
type recorder struct {
	mu   sync.Mutex
	sent []byte
}

func (r *recorder) Write(messages []byte) (int, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.sent = append(r.sent, messages...)
	return len(messages), nil
}

// exchange serves requests after an INIT, and returns the statuses of their replies. It fails the test if a notice is sent.
func (g *guest) exchange(requests ...[]byte) (statuses []unix.Errno) {
	g.Helper()
	out := new(recorder)
	_ = g.fs.connect(struct {
		io.Reader
		io.Writer
	}{bytes.NewReader(slices.Concat(extendedHello, slices.Concat(requests...))), out}, new(tally.Counter)).serve()
	for rest := out.sent; len(rest) > 0; rest = rest[binary.NativeEndian.Uint32(rest):] {
		status := int32(binary.NativeEndian.Uint32(rest[4:]))
		if status <= 0 {
			statuses = append(statuses, unix.Errno(-status))
		} else if status < int32(fuselink.Attributes) {
			g.Errorf("the guest was sent a notice of kind %d", status)
		}
	}
	return statuses[1:]
}

func TestImageIsCachedForeverAndNotWatched(t *testing.T) {
	g := newImage(t, roomy)
	g.putLinked("data", "dir/file", "twin")
	for _, out := range []fuse.EntryOut{
		g.lookup(fuse.FUSE_ROOT_ID, "image"), g.lookup(g.root, "dir"),
		g.lookup(g.root, "dir", "file"), g.lookup(g.root, "absent"),
	} {
		if out.EntryTimeout() != forever || out.NodeId != 0 && out.AttrTimeout() != forever {
			t.Errorf("this expires: %v", &out)
		}
	}
	for _, id := range []uint64{fuse.FUSE_ROOT_ID, g.root, g.node("twin")} {
		if out := g.attributes(id); out.Timeout() != forever {
			t.Errorf("this expires: %v", &out)
		}
	}
	g.put("dir/file", "the host's")
	if names, nodes := g.notices(); len(names)+len(nodes) > 0 || g.fs.watcher.events != nil {
		t.Errorf("the image is watched, and %v and %v were invalidated", names, nodes)
	}
}

func TestImageRefusesEveryChangeAndKeepsNoLockOrHold(t *testing.T) {
	g := newImage(t, roomy)
	g.put("file", "data")
	file := g.node("file")
	defer g.unchanged(".")()
	want := map[fuselink.Opcode]unix.Errno{fuselink.SetLock: unix.ENOLCK, fuselink.Hold: 0, fuselink.Watch: 0, fuselink.Fsync: 0}
	for _, opcode := range []fuselink.Opcode{
		fuselink.SetAttr, fuselink.SetXattr, fuselink.RemoveXattr, fuselink.Write, fuselink.Append, fuselink.Merge,
		fuselink.Fallocate, fuselink.CopyFileRange, fuselink.Create, fuselink.Tmpfile, fuselink.Mkdir, fuselink.Mknod,
		fuselink.Symlink, fuselink.Link, fuselink.Unlink, fuselink.Rmdir, fuselink.Rename, fuselink.Rename2,
	} {
		want[opcode] = unix.EROFS
	}
	for opcode, status := range want {
		if got := g.exchange(request(opcode, file, make([]byte, 128))); !slices.Equal(got, []unix.Errno{status}) {
			t.Errorf("%v: got %v, want %v", opcode, got, status)
		}
	}
	if g.attributes(file).Flags&fuselink.AttrLive != 0 || g.fs.open > 0 || g.fs.lockFiles > 0 {
		t.Errorf("the file is live, or there are %d holds and %d locks", g.fs.open, g.fs.lockFiles)
	}
}

func TestImagesNumbersAreSmallStableAndThoseOfItsListings(t *testing.T) {
	g := newImage(t, roomy)
	g.put("dir/plain", "")
	g.put("dir/below/plain", "")
	g.putLinked("linked", "dir/one", "dir/two", "other/three")
	g.check(os.Symlink("plain", g.dir+"/dir/link"))
	g.check(unix.Mkfifo(g.dir+"/dir/fifo", 0o600))
	listed, distinct := g.list(g.node("dir")), map[uint64]bool{}
	for _, e := range listed {
		if distinct[e.Ino] = true; e.Ino>>48 != 0 {
			t.Errorf("%s has the number %x", e.Name, e.Ino)
		}
	}
	self, parent := g.lookup(g.root, "dir").Ino, g.attributes(g.root).Ino
	if len(listed) != 8 || len(distinct) != 7 || listed["."].Ino != self || listed[".."].Ino != parent {
		t.Errorf("got %v", listed)
	}
	for range 2 {
		g.forgetAll()
		if three := g.lookup(g.root, "other", "three"); three.Ino != listed["one"].Ino || three.NodeId != g.node("dir/two") {
			t.Errorf("a hard link is another file: %v", &three)
		}
		for name, e := range listed {
			if validName(name) && g.lookup(g.root, "dir", name).Ino != e.Ino {
				t.Errorf("%s was listed with another number", name)
			}
		}
	}
}

func TestImageNodeOutlivesTheDirectoryOfItsFirstName(t *testing.T) {
	g := newImage(t, limits{nodes: 3})
	g.putLinked("linked", "a/file", "file")
	dir := g.node("a")
	file := g.lookup(dir, "file").NodeId
	g.node("file")
	g.fs.Forget(dir, 1)
	g.fs.Forget(file, 1)
	g.reads(file, "linked")
	if g.fs.Forget(file, 1); len(g.fs.byID) != 1 {
		t.Errorf("%d nodes are left, although there is no room to pin any", len(g.fs.byID))
	}
}

func TestImageStaysWithinTheLimitsAndIsFreedWhenWithdrawn(t *testing.T) {
	g := newImage(t, limits{nodes: 20, descriptors: 3})
	open := func() int { entries, _ := os.ReadDir("/proc/self/fd"); return len(entries) }
	before := open()
	for i := range 40 {
		g.putLinked("data", fmt.Sprint("dir/", i), fmt.Sprint("twins/", i))
	}
	dir := g.node("dir")
	if g.list(dir); len(g.fs.byID) != 2+g.fs.limits.maxPinned() {
		t.Errorf("a listing left %d nodes", len(g.fs.byID))
	}
	var status fuse.Status
	for i := 0; i < 40 && status.Ok(); i++ {
		var out fuse.EntryOut
		if status = g.fs.Lookup(nil, new(at(dir)), fmt.Sprint(i), &out); status.Ok() {
			g.reads(out.NodeId, "data")
		}
	}
	if g.want("one node too many", status, unix.ENFILE); open() > before+3 {
		t.Errorf("it holds %d descriptors", open()-before)
	}
	if g.fs.withdraw("image"); len(g.fs.byID)+len(g.fs.byKey)+g.fs.pinned > 0 || open() != before-1 {
		t.Errorf("%d nodes, %d pins and %d descriptors are left", len(g.fs.byID), g.fs.pinned, open()-before+1)
	}
}

func TestImagesHardLinksAreSentInAdvance(t *testing.T) {
	g := newImage(t, roomy)
	g.putLinked("linked", "one", "two", "three")
	g.put("plain", "plain")
	g.after(fuselink.Lookup, g.root)
	sent := map[string]fuse.EntryOut{}
	for rest := []byte(g.posted()[posting{fuselink.Directory, g.root}]); len(rest) > 0; {
		var out fuse.EntryOut
		copy(bytesOf(&out), rest[8:])
		dirent := rest[8+fuselink.EntrySize:]
		length := int(binary.NativeEndian.Uint32(dirent[16:]))
		if name := string(dirent[fuselink.DirentSize:][:length]); firstNumber(rest) == 1 && firstNumber(dirent) == out.Ino {
			sent[name] = out
		}
		rest = dirent[fuselink.DirentSize+fuselink.Padded(length):]
	}
	linked := sent["one"].NodeId
	if len(sent) != 4 || sent["two"].NodeId != linked || sent["three"].NodeId != linked || g.fs.byID[linked].lookups != 3 {
		t.Fatalf("the relay can answer for %v", sent)
	}
	g.after(fuselink.Read, sent["plain"].NodeId)
	if got := g.posted()[posting{fuselink.Content, linked}]; got != "linked" {
		t.Errorf("the content that was sent is %q", got)
	}
}

func TestImageShowsDevicesAndTheAttributesThatACopyUpNeeds(t *testing.T) {
	g := newImage(t, roomy)
	g.put("file", "")
	if err := unix.Mknod(g.dir+"/null", unix.S_IFCHR|0o666, int(unix.Mkdev(1, 3))); err != nil {
		t.Skipf("this needs root, as `make test-unit` has: %v", err)
	}
	const anyone = "\xff\xff\xff\xff"
	shown := map[string]string{
		"user.note":              "note",
		fuselink.CapabilityXattr: "\x01\x00\x00\x02\x00\x04" + string(make([]byte, 14)),
		accessACL: "\x02\x00\x00\x00\x01\x00\x06\x00" + anyone + "\x02\x00\x04\x00\x07\x00\x00\x00\x04\x00\x04\x00" + anyone +
			"\x10\x00\x04\x00" + anyone + "\x20\x00\x04\x00" + anyone,
	}
	g.check(unix.Setxattr(g.dir+"/file", "trusted.overlay.metacopy", nil, 0))
	for name, value := range shown {
		g.check(unix.Setxattr(g.dir+"/file", name, []byte(value), 0))
	}
	g.fs.extended = true
	file, buf := g.lookup(g.root, "file"), make([]byte, 256)
	for name, want := range shown {
		if size, status := g.fs.GetXAttr(nil, new(at(file.NodeId)), name, buf); string(buf[:size]) != want {
			t.Errorf("%s is %q (%v)", name, buf[:size], status)
		}
	}
	_, status := g.fs.GetXAttr(nil, new(at(file.NodeId)), "trusted.overlay.metacopy", buf)
	g.want("a trusted attribute", status, unix.ENODATA)
	size, _ := g.fs.ListXAttr(nil, new(at(file.NodeId)), buf)
	if list := buf[:size]; bytes.Count(list, []byte{0}) != len(shown) || file.Flags&fuselink.AttrNoACL != 0 {
		t.Errorf("the list is %q, and the flags are %x", list, file.Flags)
	}
	device := g.lookup(g.root, "null")
	if device.Mode&unix.S_IFMT != unix.S_IFCHR || uint64(device.Rdev) != unix.Mkdev(1, 3) {
		t.Errorf("the device is %v", &device)
	}
	_, status = g.read(device.NodeId)
	g.want("read the host's device", status, unix.EINVAL)
}

func FuzzRequestsInAnImage(f *testing.F) {
	log.SetOutput(io.Discard)
	for seed := range uint64(40) {
		f.Add(randomRequests(rand.New(rand.NewPCG(seed, 0))))
	}
	f.Fuzz(func(t *testing.T, input []byte) {
		g := newImage(t, limits{nodes: fuzzedNodes, descriptors: 3, watches: 100})
		for _, name := range []string{"dir/file", "dir/dir/kept", "dir/dir/new", "sealed/config", "hooks/key", "key"} {
			g.put(name, "inside")
			g.node(name)
		}
		g.putLinked("inside", "sealed/file", "alias", "dir/twin")
		g.check(os.Symlink(g.canary, g.dir+"/link"))
		g.node("link")
		defer g.unchanged(".")()
		before, _ := statAt(unix.AT_FDCWD, g.canary)
		g.exchange(input)
		if after, _ := statAt(unix.AT_FDCWD, g.canary); *after != *before { // Reading it would have changed its access time.
			t.Errorf("the canary is now %+v", after)
		}
		// Whatever the guest has looked up and forgotten, every node can still be reached from the top.
		next := newImage(t, g.fs.limits)
		if g.check(next.loadImages(g.saveImages())); len(next.fs.byID) != len(g.fs.byID) {
			t.Errorf("%d of %d nodes were saved", len(next.fs.byID), len(g.fs.byID))
		}
	})
}
