//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
)

func TestRootCopiesInEveryState(t *testing.T) {
	likeRuncOn(t, writtenBack, func(r *rig) { r.nerdctl().copyInEveryState() })
}

func TestRootDockerCopiesInEveryState(t *testing.T) {
	likeRuncOn(needsDocker(t), writtenBack, func(r *rig) { r.dockerCLI().copyInEveryState() })
}

// filled is the content that the probe's command "fill" writes.
func filled(size, version int) string { return strings.Repeat(fmt.Sprintf("%07d\n", version), size/8) }

func (c cli) copyInEveryState() {
	size := scaled(20) << 20
	box := c.run(busybox, "sh", "-c",
		fmt.Sprintf("[ -e /root/large ] || /fileprobe 'fill /root/large %d 1'; echo written; exec sleep 100000", size))
	c.within(20*time.Second, "the line is logged", func() bool { return c.do("logs", box.name) == "written" })
	c.equal("whether the copy after a log line is whole", box.copyOut("/root/large") == filled(size, 1), true)

	command := func(verb string) func() { return func() { c.do(verb, box.name) } }
	suspend := func() {
		if c.runtime == agentvm {
			c.suspend(box.name)
		}
	}
	unpause := func() {
		c.do("unpause", box.name)
		// nerdctl copies into a paused container through a second mount of the snapshot, which runc's mount does not notice.
		if c.runtime == runc && c.program == "nerdctl" {
			box.restart()
		}
	}
	var scripts, wants []string
	for _, state := range []struct {
		name, imageFile, removedFile string
		enter, leave                 func()
	}{
		{"running", "/bin/cal", "/bin/dc", func() {}, func() {}},
		{"suspended", "/bin/tac", "/bin/vi", suspend, func() {}},
		{"stopped", "/bin/yes", "/bin/od", box.stop, command("start")},
		{"paused", "/bin/rev", "/bin/ed", command("pause"), unpause},
	} {
		// The image's files are links to busybox, which a copy of a directory replaces and does not follow.
		dir, source := "/root/"+state.name, c.TempDir()
		box.sh(fmt.Sprintf("mkdir %[1]s; cd %[1]s; echo guest | tee out over kept; rm %s", dir, state.removedFile))
		state.enter()
		c.equal("the copy out of a "+state.name+" container", box.copyOut(dir+"/out"), "guest\n")
		box.copyIn(dir+"/over", "over\n")
		c.write(source+dir+"/new/deep/file", "new\n")
		c.write(source+state.imageFile, "image\n")
		c.write(source+state.removedFile, "removed\n")
		c.check(os.Symlink("deep/file", source+dir+"/new/link"))
		c.do("cp", source+"/.", box.name+":/")
		c.equal("the copy back out of a "+state.name+" container", box.copyOut(dir+"/over"), "over\n")
		state.leave()

		script := fmt.Sprintf("cd %s; cat over kept new/link %s %s; stat -c %%a over", dir, state.imageFile, state.removedFile)
		const rest = "guest\nnew\nimage\nremoved\n755"
		c.equal("the files after copies into a "+state.name+" container", box.sh(script+"; echo more >>over"), "over\n"+rest)
		c.equal("the copy of a file that both sides wrote", box.copyOut(dir+"/over"), "over\nmore\n")
		scripts, wants = append(scripts, script), append(wants, "over\nmore\n"+rest)
	}
	box.restart()
	c.equal("the files after a restart", box.sh(strings.Join(scripts, "; ")), strings.Join(wants, "\n"))
	c.sameLines("the host's tree", c.describe(box.rootOf()+"/root"), box.fileprobe("describe /root"))
}

func TestRootOutputFollowsTheFilesThatWereClosed(t *testing.T) {
	likeRuncOn(t, writtenBack, func(r *rig) {
		c := r.start(withFileprobe())
		probe, dir := c.user(), c.rootOf()+"/root/"
		probe.does("mkdir /root/0")
		for version := range max(scaled(30), 5) {
			size := 8 << (version % 19)
			probe.does(fmt.Sprintf("fill /root/%d/file %d %[1]d", version, size))
			if got := read(fmt.Sprint(dir, version, "/file")); got != filled(size, version) {
				r.Fatalf("after the answer, version %d of %d bytes has %d on the host: %.16q", version, size, len(got), got)
			}
			probe.does(fmt.Sprintf("rename /root/%d /root/%d", version, version+1))
			if exists(fmt.Sprint(dir, version)) || read(fmt.Sprint(dir, version+1, "/file")) != filled(size, version) {
				r.Fatalf("after the answer, the host's directory %d has not been renamed", version)
			}
		}
	})
}

// Output is no barrier for a file that stays open, so each check here depends on the step before it.
func TestRootBarriersIncludeOpenFiles(t *testing.T) {
	likeRuncOn(t, writtenBack, func(r *rig) {
		container := r.container(busybox, withFileprobe())
		c := r.started(container, cio.NullIO)
		probe, layer := c.user(), r.snapshotDir(container)+"/fs"
		probe.does("open written /written rw; open mapped /mapped rw; truncate mapped 1; map mapped 1")
		onHost := func() string { return read(layer+"/written") + read(layer+"/mapped") }
		letter := 'a'
		change := func() (want string) {
			letter++
			probe.does(fmt.Sprintf("write written 0 %c; poke mapped 0 %[1]c", letter))
			return string([]rune{letter, letter})
		}
		after := func(name string, barrier func()) {
			r.Helper()
			want := change()
			barrier()
			r.equal("what the host has after "+name, onHost(), want)
		}

		after("an exec's exit", func() { c.sh("true") })
		after("a pause", func() { r.check(c.Pause(r.ctx)) })
		r.check(c.Resume(r.ctx))
		if r.runtime == agentvm {
			after("a suspend", func() { r.suspend(c.ID()) })
			after("a checkpoint", func() {
				_, err := c.Checkpoint(r.ctx, containerd.WithCheckpointImagePath(r.TempDir()))
				r.check(err)
			})
		}
		want := change()
		r.within(10*time.Second, "the open file is sent in the background", func() bool { return onHost()[0] == want[0] })
		after("the container's exit", func() { c.kill(syscall.SIGKILL); r.wait(c) })
	})
}

func TestRootTakesTheHostsChangesBeforeASignalOrAResume(t *testing.T) {
	likeRuncOn(t, writtenBack, func(r *rig) {
		var output buffer
		c := r.startWith(into(&output, &output), busybox, withFileprobe(),
			script("echo guest >/note; trap 'cat /note' USR1; echo ready; sleep 100000 & while :; do wait; done"))
		r.awaitOutput(&output, "ready\n")
		r.write(c.rootOf()+"/note", "signalled\n")
		c.kill(syscall.SIGUSR1)
		r.within(10*time.Second, "the trap runs", func() bool { return strings.Count(output.String(), "\n") == 2 })
		r.equal("what the trap has read", output.String(), "ready\nsignalled\n")

		probe := c.user()
		probe.does("fill /note 8 1")
		r.check(c.Pause(r.ctx))
		r.write(c.rootOf()+"/note", "resumed")
		r.check(c.Resume(r.ctx))
		probe.does(`open f /note r; read f -> "resumed"`)

		r.write(c.rootOf()+"/root/unasked", "")
		r.within(5*time.Second, "a file arrives without a barrier", func() bool { return probe.ask("open g /root/unasked r") == "ok" })
	})
}

func TestRootKeepsHolesAndRefusesDevices(t *testing.T) {
	onRoots(t, writtenBack, func(r *rig) {
		c := r.start(withFileprobe(), oci.WithAddedCapabilities([]string{"CAP_MKNOD"}))
		const size = 4 << 30
		c.fileprobe("open f /sparse rw", fmt.Sprint("write f ", size/2, " middle"), fmt.Sprint("truncate f ", size))
		var st syscall.Stat_t
		r.check(syscall.Stat(c.rootOf()+"/sparse", &st))
		if st.Size != size || st.Blocks*512 > 1<<20 {
			r.Errorf("a sparse file of %d bytes has %d on the host, and takes %d", size, st.Size, st.Blocks*512)
		}
		r.equal("its data", r.must("dd", "if="+c.rootOf()+"/sparse", "bs=1", fmt.Sprint("skip=", size/2), "count=6"), "middle")
		r.equal("the devices that were allowed", c.allowed("mknod /null c 1 3", "mknod /disk b 254 0"), "")
		r.equal("whether the host has a device", exists(c.rootOf()+"/null") || exists(c.rootOf()+"/disk"), false)
	})
}
