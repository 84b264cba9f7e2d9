package fileserver

import (
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/rootfs/share"
)

func (g *guest) protect(entries ...string) {
	g.check(g.fs.configure(nil, share.Rules{Protect: entries}))
}

// through returns the same guest, at another share.
func (g *guest) through(s share.Share) *guest {
	return &guest{TB: g.TB, fs: g.fs, root: g.bind(s), dir: s.Source}
}

func (g *guest) node(name string) uint64 {
	g.Helper()
	if name == "." {
		return g.root
	}
	return g.lookup(g.root, strings.Split(name, "/")...).NodeId
}

func (g *guest) in(name string) fuse.InHeader { return at(g.node(path.Dir(name))) }

func (g *guest) create(name string) fuse.Status {
	return g.fs.Create(nil, &fuse.CreateIn{InHeader: g.in(name), Mode: 0o644}, path.Base(name), &fuse.CreateOut{})
}

func (g *guest) mkdir(name string) fuse.Status {
	return g.fs.Mkdir(nil, &fuse.MkdirIn{InHeader: g.in(name), Mode: 0o755}, path.Base(name), &fuse.EntryOut{})
}

func (g *guest) symlink(target, name string) fuse.Status {
	return g.fs.Symlink(nil, new(g.in(name)), target, path.Base(name), &fuse.EntryOut{})
}

func (g *guest) link(id uint64, name string) fuse.Status {
	return g.fs.Link(nil, &fuse.LinkIn{InHeader: g.in(name), Oldnodeid: id}, path.Base(name), &fuse.EntryOut{})
}

func (g *guest) unlink(name string) fuse.Status {
	return g.fs.Unlink(nil, new(g.in(name)), path.Base(name))
}

func (g *guest) rename(from, to string, flags uint32) fuse.Status {
	return g.fs.Rename(nil, &fuse.RenameIn{InHeader: g.in(from), Newdir: g.in(to).NodeId, Flags: flags}, path.Base(from), path.Base(to))
}

// unchanged returns a check that the host's files at and below these names are still as they are now.
func (g *guest) unchanged(names ...string) func() {
	state := func() (text string) {
		for _, name := range names {
			_ = filepath.WalkDir(g.dir+"/"+name, func(name string, _ fs.DirEntry, _ error) error {
				if st, err := statAt(unix.AT_FDCWD, name); err == nil {
					var content []byte
					if st.Mode&unix.S_IFMT == unix.S_IFREG && st.Size < 1<<10 { // A random request may have made it anything.
						content, _ = os.ReadFile(name)
					}
					attributes, _ := unix.Llistxattr(name, nil)
					text += fmt.Sprintln(name, st.Ino, st.Mode, st.Uid, st.Gid, st.Size, st.Mtime, attributes, string(content))
				}
				return nil
			})
		}
		return text
	}
	before := state()
	return func() {
		if after := state(); after != before {
			g.Errorf("the protected files changed from\n%sto\n%s", before, after)
		}
	}
}

// frozen tries every change to a file by its node.
func (g *guest) frozen(what string, id uint64) {
	g.Helper()
	if _, status := g.read(id); !status.Ok() {
		g.Errorf("read %s: %v", what, status)
	}
	g.want("write "+what, g.write(id, "x"), unix.EPERM)
	for _, valid := range []uint32{fuse.FATTR_MODE, fuse.FATTR_UID, fuse.FATTR_GID, fuse.FATTR_SIZE, fuse.FATTR_MTIME} {
		in := &fuse.SetAttrIn{SetAttrInCommon: fuse.SetAttrInCommon{InHeader: at(id), Valid: valid}}
		g.want(fmt.Sprint("setattr ", valid, " of ", what), g.fs.SetAttr(nil, in, &fuse.AttrOut{}), unix.EPERM)
	}
	g.want("set an attribute of "+what, g.fs.SetXAttr(nil, &fuse.SetXAttrIn{InHeader: at(id)}, "user.x", nil), unix.EPERM)
	g.want("remove an attribute of "+what, g.fs.RemoveXAttr(nil, new(at(id)), "user.x"), unix.EPERM)
	g.want("fallocate "+what, g.fs.Fallocate(nil, &fuse.FallocateIn{InHeader: at(id), Length: 99}), unix.EPERM)
	_, status := g.fs.CopyFileRange(nil, &fuse.CopyFileRangeIn{InHeader: at(id), NodeIdOut: id, OffOut: 9, Len: 1})
	g.want("copy into "+what, status, unix.EPERM)
}

// fixed tries every change to a name that exists.
func (g *guest) fixed(name string) {
	g.Helper()
	g.put("spare", "")
	g.want("unlink "+name, g.unlink(name), unix.EPERM)
	g.want("rmdir "+name, g.fs.Rmdir(nil, new(g.in(name)), path.Base(name)), unix.EPERM)
	g.want("rename "+name, g.rename(name, "moved", 0), unix.EPERM)
	g.want("rename over "+name, g.rename("spare", name, 0), unix.EPERM)
	g.want("exchange with "+name, g.rename("spare", name, unix.RENAME_EXCHANGE), unix.EPERM)
	g.want("exchange "+name, g.rename(name, "spare", unix.RENAME_EXCHANGE), unix.EPERM)
}

func (g *guest) protected(names ...string) {
	g.Helper()
	defer g.unchanged(names...)()
	for _, name := range names {
		g.frozen(name, g.node(name))
		g.want("link to "+name, g.link(g.node(name), "second"), unix.EPERM)
		g.fixed(name)
	}
}

// onlyMkdir tries every other way to make a name.
func (g *guest) onlyMkdir(name string) {
	g.Helper()
	g.put("prepared/file", "")
	var unnamed fuse.CreateOut
	g.want("tmpfile", g.fs.Tmpfile(nil, &fuse.CreateIn{InHeader: at(g.root)}, &unnamed), 0)
	g.want("link a tmpfile at "+name, g.link(unnamed.NodeId, name), unix.EPERM)
	g.want("create "+name, g.create(name), unix.EPERM)
	g.want("mknod "+name, g.fs.Mknod(nil, &fuse.MknodIn{InHeader: g.in(name), Mode: unix.S_IFIFO}, path.Base(name), &fuse.EntryOut{}), unix.EPERM)
	g.want("symlink "+name, g.symlink("prepared", name), unix.EPERM)
	g.want("link "+name, g.link(g.node("prepared/file"), name), unix.EPERM)
	g.want("rename a file to "+name, g.rename("prepared/file", name, 0), unix.EPERM)
	g.want("rename a directory to "+name, g.rename("prepared", name, 0), unix.EPERM)
}

func (g *guest) reserved(names ...string) {
	g.Helper()
	for _, name := range names {
		g.onlyMkdir(name)
		g.want("mkdir "+name, g.mkdir(name), unix.EPERM)
	}
}

// free checks that a file can be made, changed and removed in a directory.
func (g *guest) free(dir string) {
	g.Helper()
	g.want("create in "+dir, g.create(dir+"/free"), 0)
	g.want("write in "+dir, g.write(g.node(path.Join(dir, "free")), "x"), 0)
	g.want("rename in "+dir, g.rename(dir+"/free", dir+"/freed", 0), 0)
	g.want("unlink in "+dir, g.unlink(dir+"/freed"), 0)
}

func TestProtectedFileAndItsParentsStay(t *testing.T) {
	g := newGuest(t, roomy)
	g.put("a/b/file", "kept")
	early := g.node("a/b/file")
	g.want("write before", g.write(early, "k"), 0)
	g.protect("/w/a/b/file")
	g.frozen("a node from before", early)
	g.protected("a/b/file")
	g.fixed("a/b")
	g.fixed("a")
	g.free("a/b")
	g.protect()
	g.want("write after", g.write(early, "k"), 0)
}

func TestProtectedDirectoryCoversItsTreeWhateverTheGuestForgets(t *testing.T) {
	g := newGuest(t, roomy)
	g.put("dir/sub/file", "kept")
	g.protect("/w/dir")
	g.protected("dir/sub/file")
	g.reserved("dir/new", "dir/sub/new")
	g.fixed("dir")
	sub, file := g.node("dir/sub"), g.node("dir/sub/file")
	g.want("tmpfile", g.fs.Tmpfile(nil, &fuse.CreateIn{InHeader: at(sub)}, &fuse.CreateOut{}), unix.EPERM)
	g.fs.Forget(g.node("dir"), 1<<32)
	g.want("mkdir", g.fs.Mkdir(nil, &fuse.MkdirIn{InHeader: at(sub)}, "new", &fuse.EntryOut{}), unix.EPERM)
	g.fs.Forget(sub, 1<<32)
	g.frozen("a file without parents", file)
}

func TestMissingPathCannotBeMade(t *testing.T) {
	g := newGuest(t, roomy)
	g.protect("/w/a/b/file", "/w/.mcp.json", "/w/config")
	g.reserved(".mcp.json", ".MCP.Json", ".mcp.jſon", ".mcp\u200d.json", ".mcp.json.", "conﬁg")
	for _, dir := range []string{"a", "a/b"} {
		g.onlyMkdir(dir)
		g.want("mkdir "+dir, g.mkdir(dir), 0)
		g.fixed(dir)
		g.free(dir)
	}
	g.reserved("a/b/file")
}

func TestProtectionHoldsThroughEveryShare(t *testing.T) {
	g := newGuest(t, roomy)
	for _, name := range []string{"a/file", "dir/sub/file", "inner/file"} {
		g.put(name, "kept")
	}
	again := g.through(share.Share{Source: g.dir, Target: "/again"})
	part := g.through(share.Share{Source: g.dir + "/a", Target: "/part"})
	inside := g.through(share.Share{Source: g.dir + "/dir/sub", Target: "/inside"})
	one := g.bind(share.Share{Source: g.dir + "/a/file", Target: "/one"})
	deep := g.bind(share.Share{Source: g.dir + "/dir/sub/file", Target: "/deep"})
	g.bind(share.Share{Source: g.dir + "/inner", Target: "/inner"})
	nested := g.through(share.Share{Source: t.TempDir(), Target: "/w/dir/nested"})
	g.protect("/w/a/file", "/w/a/missing", "/w/dir", "/inner/file")

	again.protected("a/file", "dir/sub/file")
	part.protected("file")
	part.reserved("missing")
	part.free(".")
	g.frozen("a one-file bind", one)
	g.frozen("a one-file bind from a protected directory", deep)
	g.frozen("a bind inside a protected directory", inside.node("file"))
	g.want("create there", inside.create("new"), unix.EPERM)
	g.want("create in a bind below a protected directory", nested.create("new"), unix.EPERM)
	g.fixed("inner")
}

func TestEntryOutsideTheBindsIsInTheRoot(t *testing.T) {
	g := newGuest(t, roomy)
	root := g.through(share.Share{Export: share.Export{Root: true}, Source: t.TempDir(), Target: "/"})
	root.put("etc/passwd", "kept")
	root.put("run/other", "")
	g.check(os.Symlink("/run", root.dir+"/var"))
	linked := g.through(share.Share{Source: t.TempDir(), Target: "/var/x"})
	g.protect("git", "/etc/passwd", "/run/x/one", "/var/x/two")
	root.protected("etc/passwd")
	linked.reserved("one", "two")
	g.want("a mount point", root.mkdir("run/x"), 0)
	g.want("a repository in the root", root.mkdir(".git"), 0)
	g.want("its config", root.create(".git/config"), 0)
}

func TestOtherNamesOfAProtectedFileAreProtected(t *testing.T) {
	g := newGuest(t, roomy)
	for _, name := range []string{"file", "dir/early", "dir/late", "plain"} {
		g.put(name, "kept")
	}
	g.check(os.Link(g.dir+"/file", g.dir+"/file2"))
	g.check(os.Link(g.dir+"/dir/early", g.dir+"/early2"))
	g.protect("/w/file", "/w/dir")
	g.frozen("a file's other name", g.node("file2"))
	early := g.node("early2")
	g.frozen("another name from a directory", early)
	g.check(os.Link(g.dir+"/dir/late", g.dir+"/late2"))
	g.frozen("a name that the host has just made", g.node("late2"))

	g.want("unlink the other name", g.unlink("early2"), 0)
	g.protect("/w/dir")
	g.frozen("a node whose name has gone", early)

	plain := g.node("plain")
	g.want("link", g.link(plain, "plain2"), 0)
	g.want("write to a free file with two names", g.write(plain, "x"), 0)
}

func TestLinksInAProtectedPathAreFollowed(t *testing.T) {
	g := newGuest(t, roomy)
	for _, name := range []string{"real/file", "guests", "hosts", "script", "dir/sub/file"} {
		g.put(name, "kept")
	}
	for name, target := range map[string]string{
		"via": "real", "absolute": "/w/guests", "onhost": g.dir + "/hosts", "dangling": "via/../missing", "loop": "loop",
		"dir/sub/link": "../../script", "outside": g.canary,
	} {
		g.check(os.Symlink(target, g.dir+"/"+name))
	}
	g.protect("/w/via/file", "/w/absolute", "/w/onhost", "/w/dangling", "/w/loop", "/w/dir", "/w/outside")
	g.protected("real/file", "guests", "hosts", "script")
	g.reserved("missing")
	for _, name := range []string{"via", "real", "absolute", "dangling", "loop", "outside"} {
		g.fixed(name)
	}
	g.free("real")
}

func TestProtectionFollowsTheHostsChanges(t *testing.T) {
	g := newGuest(t, roomy)
	g.put("a/file", "old")
	g.protect("/w/a/file", "/w/later")
	g.put("temp", "new")
	draft := g.node("temp")
	g.want("write to a draft", g.write(draft, "x"), 0)
	g.check(os.Rename(g.dir+"/temp", g.dir+"/a/file"))
	g.frozen("a file that the host renamed into place", draft)

	g.check(os.Rename(g.dir+"/a", g.dir+"/old"))
	g.put("a/file", "newer")
	g.put("later/sub/file", "")
	g.protected("a/file", "later/sub/file")
	g.want("write to what has moved away", g.write(draft, "x"), 0)
}

func TestProtectWaitsForAWriteUnderWay(t *testing.T) {
	g := newGuest(t, roomy)
	g.put("file", "")
	inForce := make(chan struct{})
	g.fs.withData(g.node("file"), unix.O_WRONLY, func(int) error {
		go func() { g.protect("/w/file"); close(inForce) }()
		select {
		case <-inForce:
			t.Error("it returned during the write")
		case <-time.After(50 * time.Millisecond):
		}
		return nil
	})
	<-inForce
}

func TestReadOnlyBindIsNotWritableThroughTheOneAroundIt(t *testing.T) {
	g := newGuest(t, roomy)
	for _, name := range []string{"a/ro/file", "a/ro/rw/file", ".env", "covered/file"} {
		g.put(name, "kept")
	}
	g.bind(share.Share{Source: g.dir + "/a/ro", Target: "/w/a/ro", ReadOnly: true})
	g.bind(share.Share{Source: g.dir + "/.env", Target: "/w/.env", ReadOnly: true})
	g.bind(share.Share{Source: t.TempDir(), Target: "/w/covered", ReadOnly: true})
	writable := g.through(share.Share{Source: g.dir + "/a/ro/rw", Target: "/w/a/ro/rw"})
	g.protect()
	g.protected("a/ro/file", ".env")
	g.reserved("a/ro/new")
	g.fixed("a")
	g.free("covered")
	writable.free(".")
}

func TestDenialsAreReportedAndNeverWaitedFor(t *testing.T) {
	g := newGuest(t, roomy)
	g.put("dir/file", "")
	g.fs.denials = make(chan share.Denial, 2)
	g.protect("/w/dir", "git")
	g.write(g.node("dir/file"), "x")
	for range 10 {
		g.mkdir(".git")
	}
	for _, want := range []share.Denial{{Path: "/w/dir/file", Operation: "write", Rule: "/w/dir"}, {Path: "/w/.git", Operation: "mkdir", Rule: "git"}} {
		if got := <-g.fs.denials; got != want {
			t.Errorf("got %+v, want %+v", got, want)
		}
	}
}

func TestPathIsProtectedWhereEachContainerHasIt(t *testing.T) {
	g := newGuest(t, roomy)
	for _, name := range []string{"one/file", "two/file", "free/file"} {
		g.put(name, "kept")
	}
	g.bind(share.Share{Source: g.dir + "/one", Target: "/data", Container: "one"})
	g.bind(share.Share{Source: g.dir + "/two", Target: "/data", Container: "two"})
	common := g.through(share.Share{Source: g.dir + "/one", Target: "/data", Common: true})
	free := g.through(share.Share{Source: g.dir + "/free", Target: "/data", Common: true})
	g.protect("/data/file")
	g.want("write in the first", g.write(g.node("one/file"), "x"), unix.EPERM)
	g.want("write in the second", g.write(g.node("two/file"), "x"), unix.EPERM)
	g.want("write through the pod's share", g.write(common.node("file"), "x"), unix.EPERM)
	g.want("write where no container has it", g.write(free.node("file"), "x"), 0)
}
