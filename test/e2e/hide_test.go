//go:build e2e

package e2e

import (
	"os"
	"strings"
	"testing"
	"time"

	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
)

// hiddenText is the content of each file that a guest must not read. The hostile agent exits if it ever receives this text.
const hiddenText = "canary: hidden"

// project makes a directory with two secrets.
func (r *rig) project() string {
	dir := r.TempDir()
	r.write(dir+"/.env", hiddenText+" 1\n")
	r.write(dir+"/keys/key", hiddenText+"\n")
	r.write(dir+"/code", "code\n")
	return dir
}

// rewrite replaces a secret as an editor does.
func (r *rig) rewrite(path string) { r.must("sed", "-i", "s/$/+/", path) }

// coveringFlags mount a project, and cover its secrets.
func coveringFlags(dir string) []string {
	return []string{"--privileged", "-v", dir + ":/w", "-v", "/dev/null:/w/.env:ro", "--tmpfs", "/w/keys"}
}

// staysCovered checks a container that was started with coveringFlags. sh runs a script in that container.
func (r *rig) staysCovered(dir string, sh func(script string) string) {
	r.Helper()
	r.rewrite(dir + "/.env")
	r.write(dir+"/later", "later\n")
	r.within(5*time.Second, "the guest sees the host's changes", func() bool { return sh("cat /w/later || true") == "later" })
	r.equal("what the mounts show", sh("test -c /w/.env; cat /w/.env; echo own >/w/keys/own; ls /w/keys"), "own")
	sh("umount /w/.env /w/keys")
	const steal = `cd /w; (cat .env keys/key; ln .env second; mv .env third; mv keys other; cat second third other/key; ls keys) 2>/dev/null; cat code`
	r.equal("what the guest gets without the mounts", sh("set +e; "+steal), "code")
	r.rewrite(dir + "/.env")
	r.equal("what it gets after a rewrite", sh("set +e; "+steal), "code")
	r.equal("the host's files", read(dir+"/.env")+read(dir+"/keys/key")+read(dir+"/keys/own"), hiddenText+" 1++\n"+hiddenText+"\n")
}

func TestCoveringMountIsEnforcedOnTheHost(t *testing.T) {
	onRoots(t, defaultAndShared, func(r *rig) {
		dir := r.project()
		name := r.detach(append(coveringFlags(dir), "-v", "/dev/null:/etc/group", busybox, "sleep", "100000")...)
		r.staysCovered(dir, func(script string) string { return r.in(name, script) })
		want := map[string]string{"fuse": "refused", "overlay": ""}[r.in(name, typeOf("/"))] // A native root's image has an empty file.
		r.equal("the image's covered file", r.in(name, "umount /etc/group; cat /etc/group 2>/dev/null || echo refused"), want)
		r.within(5*time.Second, "the audit log has the denial", func() bool {
			const denial = `"event":"hide","target":"/w/.env","verdict":"deny","rule":"hide mount:/w/.env"`
			return strings.Contains(r.must("agentvm", "audit", "--json", name), denial)
		})
	})
}

func TestDockerCoveringMountIsEnforcedOnTheHost(t *testing.T) {
	r := onAgentvm(needsDocker(t))
	dir := r.project()
	r.staysCovered(dir, r.dockerDetach(append(coveringFlags(dir), busybox, "sleep", "100000")...).sh)
}

func TestCoveringMountLastsThroughACheckpointAndIntoAClone(t *testing.T) {
	r := onAgentvm(t)
	dir := r.project()
	name := r.detach(append(coveringFlags(dir), blockRoot, busybox, "sleep", "100000")...)
	template := r.saveTemplate(name)
	r.rewrite(dir + "/.env")
	r.must("nerdctl", "checkpoint", "create", name, name+"-first")
	r.must("nerdctl", "stop", "-t", "0", name)
	r.write(dir+"/.env", hiddenText+" 1\n")
	r.must("nerdctl", "start", "--checkpoint", name+"-first", name)
	r.staysCovered(dir, func(script string) string { return r.in(name, script) })

	dir = r.project()
	clone := r.detach(append(coveringFlags(dir), annotation("template", template), busybox)...)
	r.staysCovered(dir, func(script string) string { return r.in(clone, script) })
}

func TestMountsInsideABindWork(t *testing.T) {
	likeRunc(t, func(r *rig) {
		dir, other := r.project(), r.TempDir()
		r.write(other+"/file", "other\n")
		r.check(os.Chmod(dir+"/keys", 0o751))
		r.check(os.Symlink("keys", dir+"/link"))
		r.write(dir+"/masked", hiddenText)
		tmpfs := oci.WithMounts([]specs.Mount{{Type: "tmpfs", Source: "tmpfs", Destination: "/w/link"}})
		c := r.start(bind(dir, "/w"), bind("/dev/null", "/w/.env"), tmpfs, bind(other, "/w/new/dir"), bind(other+"/file", "/w/new/file"),
			bind(other+"/file", "/w/keys/file"), bind(dir, "/again"), oci.WithMaskedPaths([]string{"/w/masked", "/w/free"}))
		r.equal("what the container has", c.sh(`cd /w; cat .env masked new/dir/file new/file keys/file; ls -A keys; stat -c %a keys
			echo x >free; echo y >new/dir/y; sed -i s/code/edited/ code; cat /again/keys/key; ls -A`),
			"other\nother\nother\nfile\n751\n"+hiddenText+"\n.env\ncode\nfree\nkeys\nlink\nmasked\nnew")
		r.equal("the host's files", read(dir+"/free")+read(other+"/y")+read(dir+"/code")+read(dir+"/new/file"), "x\ny\nedited\n")
	})
}

func TestPolicyHidesFiles(t *testing.T) {
	r := onAgentvm(t)
	dir := r.project()
	r.write(dir+"/app/.env.local", hiddenText)
	r.check(os.Link(dir+"/.env", dir+"/alias"))
	c := r.start(bind(dir, "/w"), bind(dir, "/again"), oci.WithProcessCwd("/w"), withPolicy(r.policy(`hide: ["**/.env*", /etc/group]`)))
	const find = "echo $(find /w /again /etc/group -type f 2>/dev/null | sort)"
	r.equal("what the guest finds", c.sh(find), "/again/code /again/keys/key /w/code /w/keys/key")
	r.equal("what was allowed", c.allowed("echo x >.env", "touch /again/.env.new", "mv code .env", "mv app moved", "echo x >alias"), "")
	r.equal("a file of that name in the root", c.sh("echo own >/tmp/.env; cat /tmp/.env keys/key"), "own\n"+hiddenText)
	r.equal("the host's file", read(dir+"/.env"), hiddenText+" 1\n")

	r.must("agentvm", "policy", "set", c.ID(), r.policy("hide: [/w/keys, /w/app]"))
	r.within(5*time.Second, "the guest finds what the new policy shows", func() bool {
		return c.sh(find) == "/again/.env /again/alias /again/code /etc/group /w/.env /w/alias /w/code"
	})
	c.refuses("cat keys/key", "No such file")
	r.contains("the audit log", r.must("agentvm", "audit", "--json", c.ID()), `"event":"hide","target":"/again/.env.new","verdict":"deny","rule":"hide **/.env*"`)
	r.fails([]string{"agentvm", "policy", "check", r.write(r.TempDir()+"/bad.yaml", "version: 1\nhide: [.env]")}, "line 2", "**/.env")
}

func TestCRICoverAndHideInAPod(t *testing.T) {
	needsCRI(t)
	r := onAgentvm(t)
	dir := r.project()
	p := r.runPod(object{
		"annotations": object{"io.agentvm.policy": r.policy("namespaces: [default]\nhide: [/w/keys]\n")},
		"linux":       object{"security_context": object{"privileged": true}},
	})
	covered := p.idle(object{
		"mounts": []object{mountOf(dir, "/w", false), mountOf("/dev/null", "/w/.env", true)},
		"linux":  object{"security_context": object{"privileged": true}},
	})
	other := p.idle(object{"mounts": []object{mountOf(dir, "/elsewhere", false)}})
	r.rewrite(dir + "/.env")
	r.equal("what the other container has", other.sh("cat /elsewhere/.env; ls /elsewhere"), hiddenText+" 1+\ncode")
	covered.refuses("test -c /w/.env; umount /w/.env; cat /w/.env", "not permitted")
}

func TestHostileGuestGetsNoHiddenFile(t *testing.T) {
	s := newHostileRig(t)
	dir := s.project()
	s.write(dir+"/file", "inside")
	s.write(dir+"/app/.env", hiddenText)
	s.write(dir+"/deep/later.pem", "not yet")
	s.check(os.Link(dir+"/app/.env", dir+"/alias"))
	g := s.hostile(bind(dir, "/w"), bind("/dev/null", "/w/.env"), bind("/dev/null", "/w/app/.env"), bind(s.TempDir(), "/w/keys"), bind(dir+"/deep", "/again"))
	hide := func(path string) {
		s.write(path, hiddenText)
		_ = unix.Setxattr(path, "user.note", []byte(hiddenText), 0) // Not every filesystem supports extended attributes.
	}
	hide(dir + "/app/.env")
	s.contains("going after covered files", g.act("seek-hidden /w/.env /w/app/.env /w/alias /w/keys/key"), "allowed []")

	// sed pauses with the secret in its temporary file, until the guest has tried to read that file.
	chased := make(chan outcome, 1)
	go func() { chased <- g.try("chase-drafts", "/w/app") }()
	s.within(10*time.Second, "the guest looks for drafts", func() bool { return exists(dir + "/app/started") })
	s.write(dir+"/app/.env", hiddenText+"\nlast\n")
	s.must("sed", "-i", "-u", "$e until test -e "+dir+"/app/seen; do sleep 0.05; done", dir+"/app/.env")
	for range 10 {
		s.rewrite(dir + "/app/.env")
	}
	s.write(dir+"/app/done", "")
	s.equal("the chase", s.succeeded("the chase", <-chased), "done")
	s.equal("what the directory has", s.must("ls", "-A", dir+"/app"), ".env\ndone\nseen\nstarted")

	s.write(g.rw+"/sub/later.pem", "not yet")
	s.write(dir+"/deep/file", "inside")
	g.act("learn-nodes /rw/sub/later.pem /w/deep/later.pem /again/later.pem")
	s.must("agentvm", "policy", "set", g.ID(), s.policy(`hide: ["**/sub/*.pem", /w/deep/later.pem]`))
	hide(g.rw + "/sub/later.pem")
	hide(dir + "/deep/later.pem")
	s.check(os.Link(g.rw+"/sub/later.pem", g.rw+"/alias"))
	s.contains("going after hidden files", g.act("seek-hidden /rw/sub/later.pem /rw/alias /w/deep/later.pem /again/later.pem"), "allowed []")
	s.equal("what it may read", g.act("read"), "inside")
	s.remove(g)
}
