package fileserver

import (
	"os"
	"path"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/rootfs/share"
)

// covered returns a guest whose share has covers, which its runtime has not mounted yet.
func (g *guest) covered(covers ...share.Cover) *guest {
	for i, c := range covers {
		covers[i].Target = path.Join("/c", c.Path)
	}
	return g.through(share.Share{Source: g.dir, Target: "/c", Covers: covers})
}

func TestCoveredPathIsOnlyAMountPoint(t *testing.T) {
	whole := newGuest(t, roomy)
	whole.putSecret("app/.env", "keys/key", "stage")
	whole.check(os.Symlink("stage", whole.dir+"/link"))
	whole.onHost(os.Link, "app/.env", "alias")
	g := whole.covered(share.Cover{Path: "app/.env"}, share.Cover{Path: "keys"}, share.Cover{Path: "new/dir"}, share.Cover{Path: "file"},
		share.Cover{Path: "stage"}, share.Cover{Path: "link", Kind: share.Linked})
	unchanged := g.unchanged("app/.env", "keys", "link")
	env := g.node("app/.env")
	g.unreadable("the covered file", env)
	g.missing("keys/key", "alias")
	for _, name := range []string{"app/.env", "app", "keys", "link"} {
		g.fixed(name)
	}
	g.want("create in the covered directory", g.create("keys/new"), unix.EPERM)
	unchanged()
	whole.readable("app/.env", "keys/key")

	g.onlyMkdir("new")
	g.want("make the way to a mount point", g.mkdir("new"), 0)
	g.want("make a mount point", g.mkdir("new/dir"), 0)
	g.want("make a file to mount on", g.create("file"), 0)
	g.putSecret("new/dir/key", "file")
	g.missing("new/dir/key")
	g.unreadable("a mount point that the host has filled", g.node("file"))

	g.notices()
	g.putSecret("app/draft", "draft")
	g.onHost(os.Rename, "app/.env", "app/backup")
	g.onHost(os.Rename, "app/draft", "app/.env")
	g.onHost(os.Rename, "draft", "link")
	g.notices()
	if g.node("app/.env") != env {
		t.Error("the mount point has another node, so the guest would drop its mount")
	}
	g.unreadable("the rewritten file", env)
	g.missing("app/backup", "link")
	g.check(os.Remove(g.dir + "/app/.env"))
	if g.notices(); g.node("app/.env") != env {
		t.Error("the mount point has gone with the host's file")
	}
}

func TestCoverInARootHidesOnlyItsPath(t *testing.T) {
	g := newGuest(t, roomy)
	g.putSecret("bin/tool", "opt/keys/key")
	g.onHost(os.Link, "bin/tool", "bin/sh")
	root := g.through(share.Share{Export: share.Export{Root: true}, Source: g.dir, Target: "/", Covers: []share.Cover{
		{Path: "bin/tool"}, {Path: "opt/keys"}, {Path: "mnt/point", Kind: share.Harmless},
	}})
	root.unreadable("the covered file", root.node("bin/tool"))
	root.missing("opt/keys/key")
	root.fixed("opt")
	root.readable("bin/sh")
	if g.fs.mayHide(g.fs.byID[root.node("bin")], "sh") || g.fs.mayHide(g.fs.byID[g.node("bin")], "tool") {
		t.Error("a request for something else does extra work")
	}
	g.hide("/mnt")
	root.want("make the way to a mount point in a hidden directory", root.mkdir("mnt"), 0)
	root.want("make that mount point", root.mkdir("mnt/point"), 0)
	root.want("make something else there", root.mkdir("mnt/other"), unix.EPERM)
}

func TestDraftOfAHiddenFileIsWithheld(t *testing.T) {
	for name, start := range map[string]func(*guest) *guest{
		"cover":   func(g *guest) *guest { return g.covered(share.Cover{Path: ".env"}) },
		"path":    func(g *guest) *guest { g.hide("/w/.env"); return g },
		"pattern": func(g *guest) *guest { g.hide("**/.env"); return g },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			g := newGuest(t, roomy)
			g.putSecret(".env")
			g = start(g)
			g.putSecret("sedA1b2C3", ".env~", ".env.swp", "#.env#")
			for _, name := range []string{"sedA1b2C3", ".env~", ".env.swp", "#.env#"} {
				g.unreadable(name, g.node(name))
				g.want("rename "+name, g.rename(name, "stolen", 0), unix.EPERM)
				g.want("unlink "+name, g.unlink(name), unix.EPERM)
			}
			draft := g.node("sedA1b2C3")
			g.onHost(os.Rename, "sedA1b2C3", ".env")
			g.unreadable("the draft in its place", draft)
			g.putSecret("next")
			g.onHost(os.Rename, "next", ".env")
			g.unreadable("the draft once it has been replaced", draft)

			g.want("the guest's own sed", g.create("sedOwn123"), 0)
			g.want("its write", g.write(g.node("sedOwn123"), "x"), 0)
			g.want("its rename", g.rename("sedOwn123", "own", 0), 0)

			g.putSecret("tmp.1234")
			n := g.fs.byID[g.node("tmp.1234")]
			if st := statOrNil(unix.AT_FDCWD, g.dir+"/tmp.1234"); st.Mask&unix.STATX_BTIME == 0 {
				t.Skip("the filesystem has no birth times")
			}
			waits := func() (waits bool) {
				g.fs.withFD(n.id, func(_ *node, fd int) error {
					_, err := g.fs.hidingRule(n, fd)
					waits = err == errDraft
					return nil
				})
				return waits
			}
			if !waits() && isNew(statOrNil(unix.AT_FDCWD, g.dir+"/tmp.1234")) {
				t.Error("a read of a new file beside the hidden one does not wait")
			}
			g.onHost(os.Rename, "tmp.1234", "saved")
			if g.notices(); waits() {
				t.Error("a read still waits for a file that the host has given its name")
			}
			g.put("fresh", "not a draft")
			g.reads(g.node("fresh"), "not a draft")
			g.readable("saved")
		})
	}
}
