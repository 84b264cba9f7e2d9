package fileserver

import (
	"os"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/rootfs/share"
)

// repository makes a git directory on the host.
func (g *guest) repository(dir, config string) {
	for _, name := range []string{"HEAD", "objects/pack/keep", "refs/heads/main", "hooks/pre-commit"} {
		g.put(dir+"/"+name, "kept")
	}
	g.put(dir+"/config", config)
}

func TestGitPresetCoversEveryKindOfRepository(t *testing.T) {
	dirs := []string{".git", "a/b/.git", "bare.git", "apart", ".git/modules/lib/x", ".git/modules/lib/x/modules/y"}
	for name, before := range map[string]bool{"made before": true, "made by the host later": false} {
		t.Run(name, func(t *testing.T) {
			g := newGuest(t, roomy)
			g.protect("git")
			g.free(".")
			for _, dir := range dirs {
				g.repository(dir, "")
			}
			g.put("sub/.git", "gitdir: ../apart\n")
			g.put(".git/worktrees/w/HEAD", "")
			g.put(".git/worktrees/w/commondir", "../..\n")
			g.put(".git/worktrees/w/gitdir", "/elsewhere/.git\n")
			if before {
				g.protect("git")
			}
			for _, dir := range dirs {
				g.protected(dir+"/config", dir+"/hooks/pre-commit")
				g.reserved(dir+"/hooks/post-merge", dir+"/commondir", dir+"/config.worktree", dir+"/config.lock")
				g.fixed(dir)
				g.fixed(dir + "/hooks")
				g.want("unlink HEAD", g.unlink(dir+"/HEAD"), unix.EPERM)
				g.want("move objects", g.rename(dir+"/objects", "moved", 0), unix.EPERM)
				g.want("lock HEAD", g.create(dir+"/HEAD.lock"), 0)
				g.want("replace HEAD", g.rename(dir+"/HEAD.lock", dir+"/HEAD", 0), 0)
				g.free(dir + "/refs/heads")
			}
			g.protected("sub/.git", ".git/worktrees/w/commondir", ".git/worktrees/w/gitdir")
			g.reserved(".git/worktrees/w/config.worktree", ".git/worktrees/new", ".git/modules/new", ".git/modules/lib/new", "bare.git/modules")
			g.free(".git/worktrees/w")
			g.fixed("a")
		})
	}
}

func TestGitPresetCoversWhatTheSettingsName(t *testing.T) {
	g := newGuest(t, roomy)
	g.repository("repo/.git", "[core]\nhooksPath = .husky/_\nfsmonitor = tools/watch\n[include]\npath = ../shared\n")
	g.put("repo/shared", "[includeIf \"onbranch:x\"]\npath = missing\n[core]\nhooksPath = "+g.dir+"/beside\n")
	g.repository("repo/.git/modules/m", "[core]\nworktree = ../../../m\nhooksPath = own\n")
	g.put("repo/.git/worktrees/w/HEAD", "")
	g.put("repo/.git/worktrees/w/commondir", "../..\n")
	g.put("repo/.git/worktrees/w/gitdir", g.dir+"/linked/.git\n")
	files := []string{
		"beside/pre-push", "linked/.husky/pre-commit", "repo/.husky/_/h", "repo/.husky/pre-commit", "repo/tools/watch", "repo/script",
		"repo/m/own/pre-commit",
	}
	for _, name := range files {
		g.put(name, "kept")
	}
	g.check(os.Symlink("../../script", g.dir+"/repo/.git/hooks/pre-push"))
	g.protect("git")
	g.protected(append(files, "repo/shared")...)
	g.reserved("repo/missing")
	g.free("repo/tools")

	g.put("repo/shared", "[core]\nhooksPath = tools\n")
	g.reserved("repo/tools/pre-commit")
	g.free("beside")
}

func TestGitPresetFailsClosedOnAConfigThatItCannotFollow(t *testing.T) {
	const hooks = "\n[core]\nhooksPath = tools\n"
	for name, c := range map[string]struct{ config, reason string }{
		"a large config":    {strings.Repeat("#", maxGitFile) + hooks, "config is over 4 MiB"},
		"a user's hooks":    {"[core]\nhooksPath = ~alice/repo/tools\n", "cannot resolve ~alice/repo/tools"},
		"a user's include":  {"[include]\npath = ~alice/repo/shared\n", "cannot resolve ~alice/repo/shared"},
		"too many includes": {"[include]\n" + strings.Repeat("path = missing\n", maxExplored), "beyond the search limit"},
	} {
		for when, before := range map[string]bool{"made before": true, "made by the host later": false} {
			t.Run(name+", "+when, func(t *testing.T) {
				g := newGuest(t, roomy)
				other := g.through(share.Share{Source: t.TempDir(), Target: "/other"})
				g.protect("git")
				g.repository("repo/.git", c.config)
				g.put("repo/tools/pre-commit", "kept")
				if before {
					g.protect("git")
				}
				g.fs.denials = make(chan share.Denial, 1)
				g.want("create a hook", g.create("repo/tools/pre-push"), unix.EPERM)
				if len(g.fs.denials) == 0 {
					t.Fatal("no denial is reported")
				}
				if d := <-g.fs.denials; !strings.Contains(d.Rule, c.reason) {
					t.Errorf("the rule is %q, want %q", d.Rule, c.reason)
				}
				g.protected("repo/tools/pre-commit")
				other.want("create in another bind mount", other.create("file"), unix.EPERM)

				g.put("repo/.git/config", strings.Repeat("#", maxGitFile-len(hooks))+hooks)
				g.free("repo")
				other.free(".")
				g.protected("repo/tools/pre-commit")
			})
		}
	}
}

func TestGuestCannotPlantARepository(t *testing.T) {
	g := newGuest(t, roomy)
	g.put("dir/file", "")
	g.protect("git")
	g.reserved(".git", "dir/.git", "dir/.GIT", "dir/.g\u200cit", "dir/GIT~1")
	for dir, names := range map[string][]string{
		"a": {"objects", "refs", "HEAD"}, "b": {"HEAD", "refs", "objects"}, "c": {"HEAD", "objects", "refs"},
		"d": {"HEAD", "commondir"}, "e": {"commondir", "HEAD"},
	} {
		g.want("mkdir", g.mkdir(dir), 0)
		last := len(names) - 1
		for _, name := range append(slices.Clone(names[:last]), "config", "hooks") {
			g.want("mkdir "+name, g.mkdir(dir+"/"+name), 0)
		}
		g.reserved(dir + "/" + names[last])
	}
}

func TestGuestCannotLeadTheHostsGitThroughALink(t *testing.T) {
	g := newGuest(t, roomy)
	g.repository("bare", "")
	g.put("bare/main/.git", "gitdir: ..\n")
	g.protect("git")
	g.want("symlink", g.symlink("config", "bare/COMMIT_EDITMSG"), unix.EPERM)
	g.want("mkdir", g.mkdir("logs"), 0)
	g.want("symlink outside", g.symlink("../config", "logs/HEAD"), 0)
	g.want("move it in", g.rename("logs/HEAD", "bare/refs/x", 0), unix.EPERM)
	g.want("link it in", g.link(g.node("logs/HEAD"), "bare/refs/x"), unix.EPERM)
	g.want("move its directory in", g.rename("logs", "bare/logs", 0), unix.EPERM)
	g.want("exchange it in", g.rename("bare/refs/heads", "logs", unix.RENAME_EXCHANGE), unix.EPERM)
	g.want("move a directory within", g.rename("bare/refs/heads", "bare/refs/tags", 0), 0)
	g.want("symlink in a work tree", g.symlink("x", "bare/main/link"), 0)
}

func TestGitPresetHoldsThroughBindsOfARepositorysParts(t *testing.T) {
	g := newGuest(t, roomy)
	g.repository(".git", "")
	gitDir := g.through(share.Share{Source: g.dir + "/.git", Target: "/g"})
	hooks := g.through(share.Share{Source: g.dir + "/.git/hooks", Target: "/h"})
	config := g.bind(share.Share{Source: g.dir + "/.git/config", Target: "/c"})
	g.protect("git")
	g.frozen("the config", config)
	g.want("create a hook", hooks.create("post-merge"), unix.EPERM)
	gitDir.protected("config")

	g.check(os.Rename(g.dir+"/.git", g.dir+"/old"))
	g.repository(".git", "")
	g.protected(".git/config", ".git/hooks/pre-commit")
	gitDir.protected("config")
}

func TestGitConfigIsReadAsGitReadsIt(t *testing.T) {
	got := parseGitConfig("\ufeff# a = b\r\n[Core] HooksPath = \"a #\"b\\\n c  ; note\n\tbare\n[includeIf \"x]\\\"\"]path=d\\\\e # f=g\n[x.y]\nz = 1")
	want := []setting{{"core.hookspath", "a #b c"}, {"includeif.path", `d\e`}, {"x.y.z", "1"}}
	if !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}
