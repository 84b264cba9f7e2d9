package fileserver

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"io"
	"io/fs"
	"log"
	"math/rand/v2"
	"os"
	"path"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/fuselink"
	"github.com/agentvm/agentvm/rootfs/fileserver/tally"
	"github.com/agentvm/agentvm/rootfs/share"
)

func TestNamesThatAreNotOneEntryAreRefused(t *testing.T) {
	g := newGuest(t, roomy)
	g.put("file", "")
	for _, name := range []string{"", ".", "..", "../canary", g.canary, "file\x00"} {
		g.want("look up "+name, g.fs.Lookup(nil, new(at(g.root)), name, &fuse.EntryOut{}), unix.EINVAL)
		g.want("unlink "+name, g.fs.Unlink(nil, new(at(g.root)), name), unix.EINVAL)
		g.want("rename to "+name, g.fs.Rename(nil, &fuse.RenameIn{InHeader: at(g.root), Newdir: g.root}, "file", name), unix.EINVAL)
	}
}

func TestLinksAreNeverFollowed(t *testing.T) {
	g := newGuest(t, roomy)
	g.check(os.Symlink(g.canary, g.dir+"/link"))
	g.check(os.Symlink("..", g.dir+"/up"))
	before, _ := statAt(unix.AT_FDCWD, g.canary)
	link := g.lookup(g.root, "link").NodeId

	_, status := g.read(link)
	g.want("read", status, unix.EINVAL)
	g.want("write", g.write(link, "x"), unix.EINVAL)
	g.want("look below", g.fs.Lookup(nil, new(at(g.lookup(g.root, "up").NodeId)), "canary", &fuse.EntryOut{}), unix.ENOTDIR)
	g.want("create", g.fs.Create(nil, &fuse.CreateIn{InHeader: at(g.root)}, "link", &fuse.CreateOut{}), unix.ESTALE)
	g.want("set an attribute", g.fs.SetXAttr(nil, &fuse.SetXAttrIn{InHeader: at(link)}, "user.x", nil), unix.EPERM)
	g.want("hard link", g.fs.Link(nil, &fuse.LinkIn{InHeader: at(g.root), Oldnodeid: link}, "hard", &fuse.EntryOut{}), 0)
	for valid, want := range map[uint32]unix.Errno{fuse.FATTR_MODE: unix.EOPNOTSUPP, fuse.FATTR_SIZE: unix.EINVAL, fuse.FATTR_MTIME: 0} {
		in := &fuse.SetAttrIn{SetAttrInCommon: fuse.SetAttrInCommon{InHeader: at(link), Valid: valid}}
		g.want(fmt.Sprint("setattr ", valid), g.fs.SetAttr(nil, in, &fuse.AttrOut{}), want)
	}
	if after, _ := statAt(unix.AT_FDCWD, g.canary); *after != *before {
		t.Errorf("the canary changed from %+v to %+v", before, after)
	}
}

func TestFileSwappedAfterItsLookupIsStale(t *testing.T) {
	for name, swap := range map[string]func(g *guest, path string) error{
		"a link": func(g *guest, path string) error { return os.Symlink(g.canary, path) },
		"a FIFO": func(_ *guest, path string) error { return unix.Mkfifo(path, 0o600) },
	} {
		g := newGuest(t, roomy)
		g.put("file", "")
		id := g.lookup(g.root, "file").NodeId
		g.check(os.Remove(g.dir + "/file"))
		g.check(swap(g, g.dir+"/file"))
		_, status := g.read(id)
		g.want(name, status, unix.ESTALE)
	}
}

func TestNothingCrossesSharesOrBecomesADevice(t *testing.T) {
	g := newGuest(t, roomy)
	g.put("file", "")
	other, file := g.share("other", t.TempDir()), g.lookup(g.root, "file").NodeId
	g.want("link", g.fs.Link(nil, &fuse.LinkIn{InHeader: at(other), Oldnodeid: file}, "x", &fuse.EntryOut{}), unix.EXDEV)
	g.want("rename", g.fs.Rename(nil, &fuse.RenameIn{InHeader: at(g.root), Newdir: other}, "file", "x"), unix.EXDEV)
	g.want("whiteout", g.fs.Rename(nil, &fuse.RenameIn{InHeader: at(g.root), Newdir: g.root, Flags: unix.RENAME_WHITEOUT}, "file", "x"), unix.EINVAL)
	for _, mode := range []uint32{unix.S_IFCHR, unix.S_IFBLK, unix.S_IFREG | unix.S_ISUID} {
		g.want("mknod", g.fs.Mknod(nil, &fuse.MknodIn{InHeader: at(g.root), Mode: mode}, "x", &fuse.EntryOut{}), unix.EPERM)
	}
	g.want("mkdir beside the shares", g.fs.Mkdir(nil, &fuse.MkdirIn{InHeader: at(fuse.FUSE_ROOT_ID)}, "x", &fuse.EntryOut{}), unix.EPERM)
}

func TestGuestThatNeverForgetsStaysWithinTheLimits(t *testing.T) {
	g := newGuest(t, limits{nodes: 200, descriptors: 10, watches: 5})
	open := func() int { entries, _ := os.ReadDir("/proc/self/fd"); return len(entries) }
	before := open()
	var status fuse.Status
	for i := 0; status.Ok(); i++ {
		status = g.fs.Mkdir(nil, &fuse.MkdirIn{InHeader: at(g.root), Mode: 0o700}, fmt.Sprint(i), &fuse.EntryOut{})
		if i%2 == 0 {
			g.fs.Rmdir(nil, new(at(g.root)), fmt.Sprint(i))
		}
	}
	g.want("one node too many", status, unix.ENFILE)
	if open() > before+20 || len(g.fs.watcher.nodes) > 5 {
		t.Errorf("it holds %d descriptors and %d watches", open()-before, len(g.fs.watcher.nodes))
	}
}

func request(opcode fuselink.Opcode, node uint64, body []byte) []byte {
	message, _ := binary.Append(nil, binary.NativeEndian, fuse.InHeader{Length: uint32(fuselink.RequestHeader + len(body)), Opcode: uint32(opcode), Unique: 1, NodeId: node})
	return append(message, body...)
}

var hello = request(fuselink.Init, 0, append([]byte{7, 0, 0, 0, 41}, append(make([]byte, 58), 1)...)) // It asks for advances.

// extendedHello also offers the extensions.
var extendedHello = slices.Concat(hello[:fuselink.RequestHeader+19], []byte{0x80}, hello[fuselink.RequestHeader+20:])

// randomRequests favours small numbers and names that exist, so that most requests get past the first check.
func randomRequests(random *rand.Rand) (all []byte) {
	names := []string{
		"file", "dir", "link", "..", "../canary", "new", "user.x", "", "kept", "alias", "sealed", "later", ".git", "config", "hooks",
		".env", "twin", "covered", "masked", "vault", "key",
	}
	for range 300 {
		all = append(all, wellFormedRequest(random, names)...)
		var body []byte
		for range random.IntN(12) {
			body = binary.NativeEndian.AppendUint64(body, []uint64{0, random.Uint64N(8), random.Uint64N(4096), random.Uint64()}[random.IntN(4)])
		}
		body = body[:(len(body)*random.IntN(3)/2)&^7]
		for range random.IntN(3) {
			body = append(append(body, names[random.IntN(len(names))]...), 0)
		}
		if opcode := fuselink.Opcode(1 + random.Uint32N(64)); opcode != fuselink.Init {
			all = append(all, request(opcode, 1+random.Uint64N(fuzzedNodes), body)...)
		}
	}
	return all
}

// fuzzedNodes covers the nodes that FuzzRequests looks up, and a few that its requests make.
const fuzzedNodes = 24

// wellFormedRequest returns a request that is refused only if its target is protected or hidden.
func wellFormedRequest(random *rand.Rand, names []string) []byte {
	node := func() uint64 { return 2 + random.Uint64N(fuzzedNodes) }
	name := func() []byte { return append([]byte(names[random.IntN(len(names))]), 0) }
	changes := []struct {
		opcode fuselink.Opcode
		fixed  any
		rest   []byte
	}{
		{fuselink.Lookup, fuse.InHeader{}, name()},
		{fuselink.Read, fuse.ReadIn{Size: 100}, nil},
		{fuselink.ReadDirPlus, fuse.ReadIn{Size: 4096}, nil},
		{fuselink.GetXattr, fuse.GetXAttrIn{Size: 100}, []byte("user.note\x00")},
		{4, fuse.SetAttrInCommon{Valid: 1 << random.IntN(6), Mode: 0o700}, nil},
		{6, fuse.InHeader{}, slices.Concat(name(), name())}, // SYMLINK
		{9, fuse.MkdirIn{Mode: 0o755}, name()},
		{10, fuse.InHeader{}, name()}, // UNLINK
		{11, fuse.InHeader{}, name()}, // RMDIR
		{13, fuse.LinkIn{Oldnodeid: node()}, name()},
		{fuselink.Write, fuse.WriteIn{Size: 1}, []byte("x")},
		{21, fuse.SetXAttrIn{Size: 1}, []byte("user.x\x00x")},
		{35, fuse.CreateIn{Mode: 0o644}, name()},
		{fuselink.Fallocate, fuse.FallocateIn{Length: 100}, nil},
		{45, fuse.RenameIn{Newdir: node(), Flags: random.Uint32N(3)}, slices.Concat(name(), name())},
		{fuselink.CopyFileRange, fuse.CopyFileRangeIn{NodeIdOut: node(), Len: 10}, nil},
		{fuselink.SetLock, fuse.LkIn{LkFlags: []uint32{0, fuse.LK_FLOCK, fuselink.LockMapping}[random.IntN(3)], Lk: fuse.FileLock{Typ: random.Uint32N(3), End: 9}}, nil},
		{fuselink.Hold, fuse.InHeader{}, fuselink.AppendNumbers(nil, fuselink.HoldWantsData)},
		{fuselink.Append, fuse.InHeader{}, append(fuselink.AppendNumbers(nil, random.Uint64N(2)), 'x')},
		{fuselink.Merge, fuse.InHeader{}, append(fuselink.AppendNumbers(nil, 0, 1), make([]byte, 2*fuselink.PageSize)...)},
		{fuselink.Watch, fuse.InHeader{}, nil},
	}
	change := changes[random.IntN(len(changes))]
	fixed, _ := binary.Append(nil, binary.NativeEndian, change.fixed)
	return request(change.opcode, node(), append(fixed[fuselink.RequestHeader:], change.rest...))
}

func FuzzRequests(f *testing.F) { fuzzRequests(f, false) }

// The server sends more of a root in advance than of a bind.
func FuzzRequestsInARoot(f *testing.F) { fuzzRequests(f, true) }

func fuzzRequests(f *testing.F, root bool) {
	log.SetOutput(io.Discard)
	for seed := range uint64(40) {
		f.Add(randomRequests(rand.New(rand.NewPCG(seed, 0))))
	}
	f.Fuzz(func(t *testing.T, input []byte) {
		// A request may ask for any size of file.
		base := t.TempDir()
		if err := unix.Mount("tmpfs", base, "tmpfs", 0, "size=4m"); err != nil {
			t.Skipf("this needs root, as `make test-unit` has: %v", err)
		}
		defer func() { _ = unix.Unmount(base, unix.MNT_DETACH) }()
		g := newGuestIn(t, base, roomy)
		g.put("dir/file", "inside")
		g.put("file", "inside")
		g.check(os.Symlink(g.canary, g.dir+"/link"))
		g.put("dir/kept", "inside")
		g.put("sealed/file", "inside")
		g.check(os.Link(g.dir+"/sealed/file", g.dir+"/alias"))
		g.repository(".git", "")
		g.putSecret("dir/.env", "vault/key", "covered/key", "masked")
		g.onHost(os.Link, "vault/key", "twin")
		g.fs.exports[0].Root = root
		g.fs.exports[0].covers = newCovers([]share.Cover{{Path: "covered"}, {Path: "masked"}})
		for _, name := range []string{
			"file", "dir", "link", "dir/kept", "sealed/file", ".git/config", ".git/hooks", "dir/.env", "vault/key", "twin", "covered", "masked",
		} {
			g.node(name)
		}
		g.check(g.fs.configure(nil, share.Rules{
			Protect: []string{"git", "/w/dir/kept", "/w/sealed", "/w/later/file"}, Hide: []string{"/w/**/.env*", "/w/vault"},
		}))
		g.age()
		kept := []string{"dir/kept", "sealed", "later/file", "dir/.env", ".env", "vault", "twin", "covered", "masked"}
		if !root { // The entry "git" is about binds.
			kept = append(kept, ".git/config", ".git/hooks", "dir/.git")
		}
		defer g.unchanged(kept...)()
		before, _ := statAt(unix.AT_FDCWD, g.canary)
		sent := &secretDetector{input: input}
		_ = g.fs.connect(struct {
			io.Reader
			io.Writer
		}{bytes.NewReader(slices.Concat(extendedHello, input)), sent}, new(tally.Counter)).serve()
		if sent.found.Load() || g.hasSecretOutside(kept) && !bytes.Contains(input, []byte(secret)) {
			t.Error("the content of a hidden file was sent or copied")
		}
		// Reading it would have changed its access time.
		after, _ := statAt(unix.AT_FDCWD, g.canary)
		if entries, _ := os.ReadDir(base); *after != *before || len(entries) != 2 {
			t.Errorf("beside the share there is now %v, and the canary is %+v", entries, after)
		}
	})
}

// secretDetector takes what the server sends. A guest may read back what it has written itself.
type secretDetector struct {
	input []byte
	found atomic.Bool
}

func (d *secretDetector) Write(messages []byte) (int, error) {
	if bytes.Contains(messages, []byte(secret)) && !bytes.Contains(d.input, []byte(secret)) {
		d.found.Store(true)
	}
	return len(messages), nil
}

func (g *guest) hasSecretOutside(names []string) (found bool) {
	_ = fs.WalkDir(os.DirFS(g.dir), ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.Type().IsRegular() || slices.Contains(names, name) || slices.Contains(names, path.Dir(name)) {
			return nil
		}
		if file, err := os.Open(g.dir + "/" + name); err == nil {
			start, _ := io.ReadAll(io.LimitReader(file, 8<<10)) // A random request may have made it any size.
			found, _ = found || bytes.Contains(start, []byte(secret)), file.Close()
		}
		return nil
	})
	return found
}

func TestWithdrawnShareIsOutOfReachAndCostsNothing(t *testing.T) {
	g := newGuest(t, roomy)
	open := func() int { entries, _ := os.ReadDir("/proc/self/fd"); return len(entries) }
	descriptors, nodes, watches := open(), len(g.fs.byID), len(g.fs.watcher.nodes)
	other := g.through(share.Share{Source: t.TempDir(), Target: "/other"})
	other.put("dir/file", "content")
	file, name := other.node("dir/file"), g.fs.exports[1].Name
	g.want("write before", g.write(file, "x"), 0)
	g.fs.withdraw(name)
	g.want("write after", g.write(file, "y"), unix.ESTALE)
	g.want("create after", other.create("new"), unix.ESTALE)
	g.want("look up after", g.fs.Lookup(nil, new(at(fuse.FUSE_ROOT_ID)), name, &fuse.EntryOut{}), unix.ENOENT)
	if open() != descriptors || len(g.fs.byID) != nodes || len(g.fs.watcher.nodes) != watches {
		t.Errorf("%d descriptors, %d nodes and %d watches are left", open()-descriptors, len(g.fs.byID)-nodes, len(g.fs.watcher.nodes)-watches)
	}
}
