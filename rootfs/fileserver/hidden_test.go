package fileserver

import (
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/rootfs/share"
)

// secret is the content of each file that the guest must not read.
const secret = "s3cr3t"

func (g *guest) hide(entries ...string) { g.check(g.fs.configure(nil, share.Rules{Hide: entries})) }

// reach looks up a path, and returns 0 if some name in it is missing.
func (g *guest) reach(name string) (id uint64) {
	g.Helper()
	id = g.root
	for part := range strings.SplitSeq(name, "/") {
		if id = g.lookup(id, part).NodeId; id == 0 {
			break
		}
	}
	return id
}

func (g *guest) listed(dir string) (names []string) {
	g.Helper()
	g.want("list "+dir, g.fs.readDir(&fuse.ReadIn{InHeader: at(g.node(dir))}, func(_ *node, _ int, e fuse.DirEntry) bool {
		if validName(e.Name) {
			names = append(names, e.Name)
		}
		return true
	}), 0)
	slices.Sort(names)
	return names
}

func (g *guest) missing(names ...string) {
	g.Helper()
	for _, name := range names {
		dir := path.Dir(name)
		if g.reach(name) != 0 || (dir == "." || g.reach(dir) != 0) && slices.Contains(g.listed(dir), path.Base(name)) {
			g.Errorf("the guest finds %s", name)
		}
	}
}

func (g *guest) readable(names ...string) {
	g.Helper()
	g.age()
	for _, name := range names {
		want, err := os.ReadFile(g.dir + "/" + name)
		g.check(err)
		if got, status := g.read(g.reach(name)); got != string(want) || !status.Ok() {
			g.Errorf("read %s: got %q and %v, want %q", name, got, status, want)
		}
	}
}

// unreadable tries each way to get at a file's content by its node.
func (g *guest) unreadable(what string, id uint64) {
	g.Helper()
	_, status := g.read(id)
	g.want("read "+what, status, unix.EPERM)
	g.want("write "+what, g.write(id, "x"), unix.EPERM)
	g.want("seek in "+what, g.fs.Lseek(nil, &fuse.LseekIn{InHeader: at(id), Whence: unix.SEEK_HOLE}, &fuse.LseekOut{}), unix.EPERM)
	_, status = g.fs.CopyFileRange(nil, &fuse.CopyFileRangeIn{InHeader: at(id), NodeIdOut: id, OffOut: 9, Len: 1})
	g.want("copy from "+what, status, unix.EPERM)
	if status := g.link(id, "stolen"); status != fuse.EPERM {
		g.Errorf("link %s: %v", what, status)
	}
	_, status = g.fs.GetXAttr(nil, new(at(id)), "user.note", make([]byte, 100))
	g.want("get an attribute of "+what, status, unix.ENODATA)
	if size, _ := g.fs.ListXAttr(nil, new(at(id)), nil); size != 0 {
		g.Errorf("%s lists attributes", what)
	}
}

func (g *guest) putSecret(names ...string) {
	for _, name := range names {
		g.put(name, secret)
		_ = unix.Setxattr(g.dir+"/"+name, "user.note", []byte(secret), 0) // Not every filesystem has these.
	}
}

// age keeps the files that a test has just created from being treated as drafts.
func (g *guest) age() {
	g.check(filepath.WalkDir(g.dir, func(name string, _ fs.DirEntry, err error) error {
		if st := statOrNil(unix.AT_FDCWD, name); st != nil {
			g.fs.draftReleases[inodeOf(st)] = draftRelease{birthTime: nanos(st.Btime)}
		}
		return err
	}))
}

func (g *guest) onHost(op func(from, to string) error, from, to string) {
	g.Helper()
	g.check(op(g.dir+"/"+from, g.dir+"/"+to))
}

func TestHiddenFilesAreMissingAndStayAsTheyAre(t *testing.T) {
	for _, entries := range [][]string{
		{"/w/app/.env", "/w/app/keys", "/w/app/.env.new"}, {"**/.env*", "**/keys"}, {"/w/*/{.env*,keys}"}, {"/**/app/.e*", "/w/app/keys/**"},
	} {
		t.Run(entries[0], func(t *testing.T) {
			g := newGuest(t, roomy)
			g.putSecret("app/.env", "app/keys/deep/key")
			g.put("app/lib/main.py", "code")
			g.onHost(os.Link, "app/.env", "alias")
			g.onHost(os.Link, "app/keys/deep/key", "app/lib/alias")
			g.onHost(os.Link, "app/lib/main.py", "twin")
			before := map[string]uint64{}
			for _, name := range []string{"app/.env", "app/keys/deep/key", "alias", "app/lib/alias"} {
				before[name] = g.node(name)
			}
			deep := g.node("app/keys/deep")
			g.hide(entries...)
			defer g.unchanged("app/.env", "app/keys", "app/.env.new")()

			for name, id := range before {
				g.unreadable(name, id)
			}
			g.missing("app/.env", "app/keys", "alias", "app/lib/alias")
			g.readable("app/lib/main.py", "twin")
			if g.lookup(deep, "key").NodeId != 0 {
				t.Error("the guest finds a file through a directory that it knew before")
			}
			g.want("unlink in that directory", g.fs.Unlink(nil, new(at(deep)), "key"), unix.EPERM)
			g.fixed("app/.env")
			g.fixed("app/keys")
			g.onlyMkdir("app/.env.new")
			g.want("mkdir", g.mkdir("app/.env.new"), unix.EPERM)
			g.want("create over it", g.create("app/.env"), unix.EPERM)
			g.want("create in another case", g.create("app/.ENV.NEW"), unix.EPERM)
			g.want("rename its parent", g.rename("app", "moved", 0), unix.EPERM)
			g.want("exchange its parent", g.rename("prepared", "app", unix.RENAME_EXCHANGE), unix.EPERM)

			g.want("create beside it", g.create("app/new"), 0)
			g.want("write beside it", g.write(g.node("app/new"), "x"), 0)
			g.want("rename beside it", g.rename("app/lib", "app/src", 0), 0)
			g.hide()
			g.readable("app/.env", "alias", "app/keys/deep/key")
		})
	}
}

func TestHiddenFileIsHiddenThroughEveryBind(t *testing.T) {
	for _, entry := range []string{"/w/app/keys", "**/app/keys", "/w/*/keys"} {
		t.Run(entry, func(t *testing.T) {
			g := newGuest(t, roomy)
			g.putSecret("app/keys/deep/key")
			g.put("app/main.py", "code")
			outer := g.through(share.Share{Source: path.Dir(g.dir), Target: "/outer"})
			inner := g.through(share.Share{Source: g.dir + "/app", Target: "/inner", Container: "other"})
			common := g.through(share.Share{Source: g.dir, Target: "/common", Common: true})
			deep := g.through(share.Share{Source: g.dir + "/app/keys/deep", Target: "/deep"})
			file := g.through(share.Share{Source: g.dir + "/app/keys/deep/key", Target: "/file"})
			g.hide(entry)
			outer.missing("share/app/keys")
			inner.missing("keys")
			common.missing("app/keys")
			deep.missing("key")
			_, status := g.read(file.root)
			g.want("read a bind of the file", status, unix.EPERM)
			inner.readable("main.py")
			outer.want("rename the share", outer.rename("share", "moved", 0), unix.EPERM)
		})
	}
}

func TestPatternForAnyBindLeavesTheRootAndProvidedFilesAlone(t *testing.T) {
	g := newGuest(t, roomy)
	root := g.through(share.Share{Export: share.Export{Root: true}, Source: t.TempDir(), Target: "/"})
	root.put("etc/ca.pem", "public")
	root.putSecret("opt/own.pem")
	g.putSecret("key.pem")
	g.put("bundle", "public")
	provided := g.through(share.Share{Source: g.dir + "/bundle", Target: "/etc/bundle.pem", Provided: true})
	renamed := g.through(share.Share{Source: t.TempDir(), Target: "/other"})
	renamed.putSecret("id.pem")
	file := g.through(share.Share{Source: renamed.dir + "/id.pem", Target: "/id"})
	g.fs.withdraw(g.fs.exports[3].Name)
	g.hide("**/*.pem")
	g.missing("key.pem")
	root.readable("etc/ca.pem", "opt/own.pem")
	_, status := g.read(provided.root)
	g.want("read the provided file", status, 0)
	_, status = g.read(file.root)
	g.want("read a bind whose source matches", status, unix.EPERM)
	if g.fs.mayHide(g.fs.byID[root.root], "opt") {
		t.Error("requests in the root do extra work")
	}
	g.hide("/opt/*.pem")
	root.missing("opt/own.pem")
	root.readable("etc/ca.pem")
}

func TestHidingFollowsLinksAndTheHostsChanges(t *testing.T) {
	for _, entries := range [][]string{{"/w/via/.env", "/w/later/.env", "/w/venv"}, {"**/.env", "**/venv"}} {
		t.Run(entries[0], func(t *testing.T) {
			g := newGuest(t, roomy)
			g.putSecret("stages/prod", "venv/key")
			g.put("real/python", "code")
			g.check(os.Symlink("real", g.dir+"/via"))
			g.check(os.Symlink("../stages/prod", g.dir+"/real/.env"))
			g.check(os.Symlink("../real/python", g.dir+"/venv/python"))
			g.hide(entries...)
			g.missing("real/.env", "stages/prod")
			g.readable("real/python")
			_, status := g.fs.Readlink(nil, new(at(g.reach("via"))))
			g.want("read the link on the way", status, 0)

			g.onHost(os.Rename, "stages/prod", "stages/backup")
			g.missing("stages/backup")

			g.put("elsewhere", "not yet")
			known := g.node("elsewhere")
			g.reads(known, "not yet")
			g.check(os.Mkdir(g.dir+"/later", 0o755))
			g.onHost(os.Rename, "elsewhere", "later/.env")
			g.unreadable("a file that the host has moved there", known)
			g.onHost(os.Link, "later/.env", "alias")
			g.missing("later/.env", "alias")
		})
	}
}

func TestDirectoryDoesNotMoveToWhereItsFilesWouldMatch(t *testing.T) {
	g := newGuest(t, roomy)
	g.put("new/planted.key", "the guest's")
	g.hide("**/config/*.key")
	g.want("rename", g.rename("new", "config", 0), unix.EPERM)
	g.readable("new/planted.key")
	g.want("rename elsewhere", g.rename("new", "other", 0), 0)
}

func TestHiddenNamesAreReportedAndNeverAnnounced(t *testing.T) {
	g := newGuest(t, roomy)
	g.fs.denials, g.fs.initRequest = make(chan share.Denial, 10), hello
	told := make(chan []byte, 1)
	g.fs.sendNotices = func(batch []byte) { told <- batch }
	g.putSecret("app/.env")
	id := g.node("app/.env")
	g.hide("**/.env*")
	select {
	case batch := <-told:
		nodes := map[uint64]bool{}
		if names := parseNotices(batch, nodes); !slices.Contains(names, ".env") || !nodes[id] {
			t.Errorf("the guest is told to distrust only %v and %v", names, nodes)
		}
	case <-time.After(time.Minute):
		t.Fatal("the guest goes on trusting its cache")
	}
	g.read(id)
	g.reach("app/.env")
	g.create(".envrc")
	close(g.fs.denials)
	for _, want := range []string{"/w/app/.env read", "/w/app/.env lookup", "/w/.envrc create"} {
		if d := <-g.fs.denials; fmt.Sprint(d.Path, " ", d.Operation) != want || d.Rule != "**/.env*" || !d.Hidden {
			t.Errorf("got %+v, want %s", d, want)
		}
	}
	g.notices()
	g.putSecret("app/.env.production")
	if names, _ := g.notices(); len(names) > 0 {
		t.Errorf("the guest hears of %v", names)
	}
	outside := g.TempDir() + "/app"
	g.check(os.Rename(g.dir+"/app", outside))
	g.notices()
	g.check(os.WriteFile(outside+"/.env.staging", nil, 0o600))
	if names, _ := g.notices(); len(names) > 0 {
		t.Errorf("the guest hears of %v in a directory that has left the share", names)
	}
}

func TestRestoredGuestKeepsItsMountPointsAndGetsNothingHidden(t *testing.T) {
	g := newGuest(t, roomy)
	g.putSecret("app/.env", "keys/key", "later.pem", "deleted.pem")
	covers := []share.Cover{{Path: "app/.env"}, {Path: "keys"}}
	c := g.covered(covers...)
	env, keys, later, deleted := c.node("app/.env"), c.node("keys"), c.node("later.pem"), g.node("deleted.pem")
	g.reads(deleted, secret)
	g.hide("**/deleted.pem")
	g.check(os.Remove(g.dir + "/deleted.pem"))
	g.putSecret("draft")
	g.onHost(os.Rename, "draft", "app/.env")
	g.notices()

	state, next := g.save(), g.successor()
	if saved, _ := os.ReadFile(state.Name()); strings.Contains(string(saved), secret) {
		t.Error("the saved state has a hidden file's content")
	}
	next.fs.withdraw(next.fs.exports[1].Name)
	restored := next.covered(covers...)
	next.hide("**/*.pem")
	next.load(state)
	restored.root = c.root
	if restored.node("app/.env") != env || restored.node("keys") != keys {
		t.Error("a mount point has another node, so the guest would drop its mount")
	}
	restored.unreadable("the covered file", env)
	restored.missing("keys/key", "later.pem")
	for _, id := range []uint64{later, deleted} {
		_, status := restored.read(id)
		g.want("read a file that is hidden now", status, unix.ESTALE)
	}
}

func TestGuestCannotPrepareTheBackupOfAHiddenFile(t *testing.T) {
	g := newGuest(t, roomy)
	g.putSecret(".env")
	g.want("a backup from before the policy", g.create(".env~"), 0)
	earlier := g.node(".env~")
	g.hide("/w/.env")
	g.putSecret(".env~")
	g.unreadable("the backup that the host has filled", earlier)
	g.want("an ordinary file", g.create("mine"), 0)
	g.want("another file's backup", g.create("mine~"), 0)
	for _, name := range []string{"#.env#", ".env.swp"} {
		g.want("create "+name, g.create(name), unix.EPERM)
		g.want("link "+name, g.link(g.node("mine"), name), unix.EPERM)
		g.want("a symbolic link at "+name, g.symlink("mine", name), unix.EPERM)
		g.want("rename to "+name, g.rename("mine", name, 0), unix.EPERM)
	}
}

func TestDraftOfAProtectedFileCannotBeChanged(t *testing.T) {
	g := newGuest(t, roomy)
	g.put("app/settings", "kept")
	g.protect("/w/app/settings")
	g.put("app/sedA1b2C3", "edited")
	g.frozen("the draft", g.node("app/sedA1b2C3"))
	g.fixed("app/sedA1b2C3")
	g.want("the guest's own sed", g.create("app/sedOwn123"), 0)
	g.want("its write", g.write(g.node("app/sedOwn123"), "x"), 0)
}

func TestNameInAnotherNormalizationCannotBeMade(t *testing.T) {
	g := newGuest(t, roomy)
	g.check(g.fs.configure(nil, share.Rules{Protect: []string{"/w/caf\u00e9"}, Hide: []string{"**/cl\u00e9*"}}))
	g.want("create the protected name", g.create("cafe\u0301"), unix.EPERM)
	g.want("create a hidden name", g.create("cle\u0301s"), unix.EPERM)
}

func TestKernelsFileWithoutASizeIsRefused(t *testing.T) {
	g := newGuest(t, roomy)
	proc := g.through(share.Share{Source: "/proc", Target: "/host"})
	g.want("look it up", g.fs.Lookup(nil, new(at(proc.root)), "version", &fuse.EntryOut{}), unix.EOPNOTSUPP)
	g.put("empty", "")
	g.readable("empty")
}
