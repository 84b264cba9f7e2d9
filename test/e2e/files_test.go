//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"
)

// sees waits until a script in the guest prints want, since the guest's cache learns of a change asynchronously.
func (t *task) sees(text, want string) {
	t.r.Helper()
	t.r.within(2*time.Second, fmt.Sprintf("%s prints %q", text, want), func() bool {
		return strings.TrimSpace(t.try("sh", "-c", text).stdout) == want
	})
}

func TestBindMountIsLiveBothWays(t *testing.T) {
	likeRunc(t, func(r *rig) {
		dir := r.TempDir()
		r.write(dir+"/sub/file", "one")
		r.check(os.Symlink("sub/file", dir+"/link"))
		c := r.start(bind(dir, "/w"), oci.WithProcessCwd("/w"))
		// The guest reads before each change, so that its cache holds entries that can become stale.
		const look = `cat sub/file link new 2>/dev/null; echo ""; ls . sub | xargs; stat -c %a sub/file`
		c.sees(look, "oneone\n.: link sub sub: file\n755")
		r.write(dir+"/sub/file", "two")
		r.write(dir+"/new", "new")
		c.sees(look, "twotwonew\n.: link new sub sub: file\n755")

		time.Sleep(1100 * time.Millisecond) // Past the short timeouts that follow a change.
		c.sh(look)
		r.check(os.Rename(dir+"/new", dir+"/sub/file"))
		r.check(os.Chmod(dir+"/sub/file", 0o600))
		r.check(os.Remove(dir + "/link"))
		r.check(os.Symlink("missing", dir+"/link"))
		c.sees(look, "new\n.: link sub sub: file\n600")

		r.check(os.RemoveAll(dir + "/sub"))
		r.write(dir+"/sub/other", "")
		c.sees("ls sub", "other")

		c.sh("echo guest >made; mkdir d; mv made d/; chown 12:34 d/made; ln d/made hard; rm -r sub; touch -d @1000000000 hard")
		r.equal("the guest's file", read(dir+"/d/made"), "guest\n")
		r.equal("its metadata", r.must("stat", "-c", "%u:%g %h %Y", dir+"/d/made"), "12:34 2 1000000000")
		r.equal("whether the removed directory exists", exists(dir+"/sub"), false)

		c.sh("printf '#!/bin/sh\necho built' >program; chmod +x program; ./program")
		r.equal("the host's run of the guest's program", r.must(dir+"/program"), "built")
	})
}

func TestHostChangeKeepsMountsBelowIt(t *testing.T) {
	likeRunc(t, func(r *rig) {
		outer, inner := r.TempDir(), r.TempDir()
		r.write(inner+"/file", "inner")
		c := r.start(bind(outer, "/w"), bind(inner, "/w/a/b"))
		r.check(os.Chmod(outer+"/a", 0o750))
		r.write(outer+"/a/new", "new")
		c.sees("stat -c %a /w/a; cat /w/a/new /w/a/b/file", "750\nnewinner")
	})
}

func TestOneFileBindShowsNoSibling(t *testing.T) {
	likeRunc(t, func(r *rig) {
		dir := r.TempDir()
		r.write(dir+"/sibling", "secret")
		c := r.start(bind(r.write(dir+"/file", "one"), "/in/file"))
		r.equal("the directory", c.sh("ls /in; cat /in/file"), "file\none")
		r.write(dir+"/file", "two")
		c.sees("cat /in/file", "two")
		c.sh("printf ' three' >>/in/file")
		r.equal("the host's file", read(dir+"/file"), "two three")
	})
}

// A privileged workload can undo whatever its guest enforces, so the host must make these refusals.
func TestHostEnforcesTheRulesOfABind(t *testing.T) {
	r := onAgentvm(t)
	readOnly, writable := r.TempDir(), r.TempDir()
	r.write(readOnly+"/file", "kept")
	canary := r.write(filepath.Dir(writable)+"/canary", "secret")
	r.check(os.Chmod(r.write(writable+"/setuid", "old"), os.ModeSetuid|0o755))
	c := r.startWith(cio.NullIO, python, withSharedRoot, oci.WithPrivileged, oci.WithAllDevicesAllowed, oci.WithRootFSReadonly(),
		bind(readOnly, "/ro", "ro"), bind(writable, "/rw"))

	c.refuses("echo x >/ro/file", "Read-only file system")
	c.sh(fmt.Sprintf(`python3 -c 'import ctypes; exit(any(ctypes.CDLL(None).mount(0, d, 0, %d, 0) for d in (b"/ro", b"/")))'`, syscall.MS_REMOUNT|syscall.MS_BIND))
	for _, attempt := range []string{"echo x >/ro/file", "rm /ro/file", "mkdir /ro/dir", "chmod 777 /ro/file", "touch /file"} {
		c.refuses(attempt, "Read-only file system")
	}
	r.equal("the read-only file", read(readOnly+"/file"), "kept")

	c.refuses("ln -s "+canary+" /rw/link; cat /rw/link", "No such file")
	for _, attempt := range []string{
		"mknod /rw/disk b 254 0", "touch /rw/file; chmod u+s /rw/file", "chmod g+s /rw/file", "ln /rw/setuid /rw/again",
		`python3 -c 'import os; os.setxattr("/rw/file", "security.capability", b"\0\0\0\2" + bytes(16))'`,
	} {
		c.refuses(attempt, "not permitted")
	}
	c.sh("echo new >>/rw/setuid; mkdir /rw/team; chgrp 55 /rw/team; chmod 2775 /rw/team")
	r.equal("the modes", r.must("stat", "-c", "%a", writable+"/setuid", writable+"/team"), "755\n2775")
}

func TestFileServerIsConfined(t *testing.T) {
	r := onAgentvm(t)
	r.start()
	pid := findProcess("/agentvm-fs")
	r.equal("its seccomp mode", statusField(pid, "Seccomp"), "2")
	r.equal("its capabilities", statusField(pid, "CapPrm"), "00000000800000db")
	if statusField(pid, "Uid") == "0" || exists(proc(pid, "root/etc")) {
		r.Error("it is root, or sees the host's files")
	}
	r.equal("the entries of its root", countEntries(proc(pid, "root")), countEntries(proc(pid, "fd")))
}

func TestRootBehavesLikeAFilesystem(t *testing.T) {
	likeRuncOn(t, defaultAndShared, func(r *rig) {
		c := r.start()
		r.equal("a setgid program's mode", c.sh("cp /bin/busybox /root/b; chgrp 5 /root/b; chmod 6755 /root/b; stat -c %a /root/b"), "6755")
		r.equal("a FIFO", c.sh("mkfifo /root/f; echo through >/root/f & cat /root/f"), "through")
		r.equal("an open file without a name", c.sh("echo data >/root/o; exec 3</root/o; rm /root/o; cat <&3"), "data")
		r.equal("a file from the image, changed while open", c.sh("exec 3</etc/group; echo last >>/etc/group; tail -n1 <&3"), "last")
		// rm deletes entries between its reads of the directory, which is merged from two layers.
		r.equal("rm's output", c.sh(fmt.Sprintf("cd /bin; seq %d | xargs touch; cp busybox /root/; cd /; /root/busybox rm -r /bin", max(scaled(400), 100))), "")
		r.equal("whether the host still has /bin", exists(proc(int(c.Pid()), "root/bin")), false)
	})
}

func TestFilesBelongToTheUserWhoMadeThem(t *testing.T) {
	likeRuncOn(t, defaultAndShared, func(r *rig) {
		dir := r.TempDir()
		r.must("sh", "-c", "chown 1:3000 $0; chmod 2770 $0; echo secret >$0/private; chmod 600 $0/private", dir)
		c := r.start(bind(dir, "/w"), oci.WithUIDGID(1000, 2000), oci.WithCapabilities(nil), edit(func(s *oci.Spec) { s.Process.User.AdditionalGids = []uint32{3000} }))
		c.sh("cd /w; echo >file; mkdir dir; ln -s file link; echo >/tmp/own")
		r.equal("the owners", r.must("stat", "-c", "%u:%g %a", dir+"/file", dir+"/dir", dir+"/link", proc(int(c.Pid()), "root/tmp/own")),
			"1000:3000 644\n1000:3000 2755\n1000:3000 777\n1000:2000 644")
		c.refuses("cat /w/private", "Permission denied")
	})
}

func TestCopyDiffAndCommit(t *testing.T) {
	likeRuncOn(t, defaultAndShared, func(r *rig) {
		dir := r.TempDir()
		name := r.detach("--network", "none", busybox, "sleep", "100000")
		r.must("nerdctl", "exec", name, "sh", "-c", "cat /root/in; echo from-guest >/root/out")
		r.must("nerdctl", "cp", r.write(dir+"/in", "from-host"), name+":/root/in")
		r.equal("the copy in", r.must("nerdctl", "exec", name, "cat", "/root/in"), "from-host")
		r.must("nerdctl", "cp", name+":/root/out", dir+"/out")
		r.equal("the copy out", read(dir+"/out"), "from-guest\n")
		r.contains("the diff", r.must("nerdctl", "diff", name), "A /root/in", "A /root/out")

		image := "agentvm.test/" + name
		r.undo("nerdctl", "rmi", image)
		r.must("nerdctl", "commit", name, image)
		r.equal("the committed file", r.must(r.nerdctlRun("--network", "none", image, "cat", "/root/out")...), "from-guest")
	})
}

func TestWritesThroughAMappingSurviveTheExit(t *testing.T) {
	likeRunc(t, func(r *rig) {
		dir, size := r.TempDir(), max(scaled(16<<20), 1<<20)
		r.check(os.WriteFile(dir+"/file", make([]byte, size), 0o600))
		// Python's mmap module keeps the file open, and closing the file would flush it.
		r.equal("the status", r.wait(r.startWith(cio.NullIO, python, bind(dir, "/w"), oci.WithProcessArgs("python3", "-c", fmt.Sprintf(`
import ctypes, os
libc, fd = ctypes.CDLL(None), os.open("/w/file", os.O_RDWR)
libc.mmap.restype = ctypes.c_void_p
address = libc.mmap(None, %[1]d, 3, 1, fd, 0)
os.close(fd)
ctypes.memset(address, ord("x"), %[1]d)
os._exit(0)`, size)))), 0)
		r.equal("the bytes that arrived", strings.Count(read(dir+"/file"), "x"), size)
	})
}

func TestGitWorksInABindMount(t *testing.T) {
	r := onAgentvm(t)
	dir := r.TempDir()
	c := r.startWith(cio.NullIO, python, bind(dir, "/w"), oci.WithProcessCwd("/w"))
	c.sh("git init -q; echo one >file; git add file; git -c user.name=test -c user.email=test@example.test commit -qm first")
	r.write(dir+"/file", "two\n")
	c.sees("git status --short", "M file")
	c.sh("git fsck")
}

func TestLongGuestCanWalkMoreDirectoriesThanTheServerHasDescriptors(t *testing.T) {
	takesMinutes(t)
	r := onAgentvm(t)
	dir, count := r.TempDir(), scaled(18_000)
	for i := range count {
		r.write(fmt.Sprintf("%s/%d/%d/file", dir, i%100, i), "")
	}
	c := r.start(bind(dir, "/w"))
	r.equal("the count", c.sh("find /w -type f | wc -l"), fmt.Sprint(count))
	if open := countEntries(proc(findProcess("/agentvm-fs"), "fd")); open > 17_000 {
		r.Errorf("the file server holds %d descriptors", open)
	}
}

func TestPOSIXSuite(t *testing.T) {
	// That case expects a process to be refused its own lock, which POSIX grants, as runc shows.
	runPOSIX(t, "-test.skip", 29, "[FcntlFlockLocksFile]")
}

func TestLongPOSIXSymlinkRace(t *testing.T) {
	takesMinutes(t)
	runPOSIX(t, "-test.run", 1, "[]")
}

// runPOSIX runs go-fuse's suite. flag either selects or skips the suite's one slow case.
func runPOSIX(t *testing.T, flag string, passes int, failures string) {
	likeRuncOn(t, defaultAndShared, func(r *rig) {
		// OpenSymlinkRace needs an /etc/passwd that is on another device than the files under test.
		c := r.start(bind(beside("posix.test"), "/posix.test", "ro"), bind(r.TempDir(), "/bind"),
			oci.WithMounts([]specs.Mount{{Type: "tmpfs", Source: "tmpfs", Destination: "/etc"}}))
		c.sh("echo root:x:0:0::/root:/bin/sh >/etc/passwd")
		for _, dir := range []string{"/root", "/bind"} {
			output := c.try("/posix.test", "-test.v", flag, "TestPOSIX/OpenSymlinkRace", "-dir", dir).stdout
			cases := map[string][]string{}
			for _, match := range regexp.MustCompile(`--- (\w+): TestPOSIX/(\w+)`).FindAllStringSubmatch(output, -1) {
				cases[match[1]] = append(cases[match[1]], match[2])
			}
			r.Logf("in %s, %d cases passed, %s failed and %s were skipped", dir, len(cases["PASS"]), cases["FAIL"], cases["SKIP"])
			if len(cases["PASS"]) < passes || fmt.Sprint(cases["FAIL"]) != failures {
				r.Error(output)
			}
		}
	})
}
