//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"
)

// ext4Image creates a disk image with no blocks reserved for root. A state disk that fills under a running guest must be ext4,
// because the guest would stall on a tmpfs: see docs/settings.md.
func (r *rig) ext4Image(size string) string {
	image := r.TempDir() + "/state.ext4"
	r.must("mkfs.ext4", "-q", "-m", "0", "-E", "lazy_journal_init=1,nodiscard", image, size)
	return image
}

func (r *rig) mountImage(image string) (dir string) {
	dir = r.TempDir()
	r.must("mount", "-o", "loop,noinit_itable", image, dir)
	return dir
}

func (r *rig) stateDisk(size string) (dir string) {
	dir = r.mountImage(r.ext4Image(size))
	r.Cleanup(func() { r.check(syscall.Unmount(dir, 0)) })
	return dir
}

// onOwnDisk starts a container whose state directory is a disk that the test can fill. It returns agentvm's command line.
func (r *rig) onOwnDisk(flags ...string) (id, dir string, agentvmCommand func(...string) []string) {
	r.Helper()
	dir = r.stateDisk("1G")
	settings := r.settings(fmt.Sprintf("state_dir = %q", dir))
	id = r.ctrDetach(append(flags, "--runtime-config-path", settings, busybox), "sleep", "100000")
	return id, dir, func(args ...string) []string { return append([]string{"agentvm", "--config", settings}, args...) }
}

// leaveFree fills a disk until only the given number of bytes is free.
func (r *rig) leaveFree(dir string, bytes int64) {
	r.Helper()
	filler, err := os.Create(dir + "/filler")
	r.check(err)
	defer func() { r.check(filler.Close()) }()
	// The usage meter writes to this disk too, so the free space may need measuring again.
	var disk syscall.Statfs_t
	for filled, slack := int64(0), int64(1<<20); ; slack = 0 {
		r.check(syscall.Statfs(dir, &disk))
		size := int64(disk.Bavail)*disk.Bsize - bytes - slack
		if size <= 0 && slack == 0 {
			return
		}
		size = max(size, disk.Bsize)
		if err := syscall.Fallocate(int(filler.Fd()), 0, filled, size); err != syscall.ENOSPC {
			r.check(err)
			filled += size
		}
	}
}

func TestGuestTakesNewMemoryWhileTheStateDiskIsFull(t *testing.T) {
	r := onAgentvm(t)
	id, dir, _ := r.onOwnDisk()
	r.leaveFree(dir, 0)
	r.equal("the bytes that the guest holds", r.ctrExec(id, "yes | head -c 30000000 >/dev/shm/new; wc -c </dev/shm/new"), "30000000")
	r.check(os.Remove(dir + "/filler"))
}

// Each amount of free space makes the disk fill at a later step.
func TestFullDiskDuringASuspendOrSaveLosesNothing(t *testing.T) {
	r := onAgentvm(t)
	id, dir, agentvm := r.onOwnDisk(blockRoot)
	r.ctrExec(id, "echo first >/dev/shm/note; yes | head -c 60000000 >/dev/shm/filler")
	r.must(agentvm("template", "save", id, "kept")...)
	r.ctrExec(id, "echo second >/dev/shm/note; yes | head -c 40000000 >/big")
	r.must(agentvm("suspend", id)...)
	var memory syscall.Stat_t
	r.check(syscall.Stat(glob(dir + "/jails/*/vm/suspended/memory")[0], &memory))
	r.leaveFree(dir, 0)
	if r.try(agentvm("resume", id)...).status != 0 { // QEMU needs no space for this.
		r.equal("the status after a wake that failed", r.sandbox(id).Status, "suspended")
	}
	r.check(os.Remove(dir + "/filler"))

	size := memory.Blocks * 512
	for i, step := range []struct {
		free    int64
		command []string
	}{
		{0, agentvm("suspend", id)},
		{size / 2, agentvm("suspend", id)},
		{size + 8<<20, agentvm("suspend", id)},
		{size + 50<<20, agentvm("template", "save", "--force", id, "kept")},
	} {
		if i == 2 { // These pages are new, so the disk fills as the VMM itself writes.
			r.ctrExec(id, "yes | head -c 30000000 >/dev/filler")
		}
		if i == 3 { // A template keeps the earlier memory on the disk, so this time the copy of the root does not fit.
			r.must(agentvm("template", "save", id, "other")...)
		}
		r.ctrExec(id, fmt.Sprint("echo ", i, " >/dev/shm/count"))
		r.leaveFree(dir, step.free)
		r.fails(step.command, "no space left")
		r.check(os.Remove(dir + "/filler"))
		r.equal("the container's memory", r.ctrExec(id, "cat /dev/shm/note /dev/shm/count"), fmt.Sprint("second\n", i))
	}
	r.must(agentvm("suspend", id)...)
	r.equal("what was written between the failures", r.ctrExec(id, "yes | head -c 30000000 | cmp - /dev/filler; cat /dev/shm/count"), "3")
	clone := r.ctrDetach([]string{annotation("template", "kept"), "--runtime-config-path", agentvm()[2], busybox})
	r.equal("the template of before", r.ctrExec(clone, "cat /dev/shm/note"), "first")
}

func TestKillDuringASaveLeavesAWholeTemplate(t *testing.T) {
	const snapshot, gathered = "/var/lib/agentvm/jails/*/vm/suspended/memory", "/var/lib/agentvm/jails/*/template"
	for _, c := range []struct{ victim, once string }{{"command", snapshot}, {"VMM", snapshot}, {"shim", snapshot}, {"shim", gathered}} {
		t.Run(c.victim, func(t *testing.T) {
			r := onAgentvm(t)
			original := r.start(withBlockRoot)
			original.sh("echo old | tee /note >/dev/shm/note")
			template := r.saveTemplate(original.ID())
			original.sh("echo new | tee /note >/dev/shm/note")
			record := r.sandbox(original.ID())
			save := r.command("agentvm", "template", "save", "--force", original.ID(), template)
			r.check(save.Start())
			for end := time.Now().Add(limit(10 * time.Second)); len(glob(c.once)) == 0 && time.Now().Before(end); {
				time.Sleep(time.Millisecond)
			}
			_ = syscall.Kill(map[string]int{"command": save.Process.Pid, "VMM": record.VMMPID, "shim": record.ShimPID}[c.victim], syscall.SIGKILL)
			acknowledged := save.Wait() == nil
			if c.victim == "command" {
				r.equal("the original's note", original.sh("cat /note"), "new")
			}
			r.within(10*time.Second, "the save has ended", func() bool { return len(glob(gathered))+len(glob(snapshot)) == 0 })

			got := r.start(annotate("template", template)).sh("cat /note /dev/shm/note")
			if got != "new\nnew" && (acknowledged || got != "old\nold") {
				r.Errorf("the clone has %q, and the save's success was %t", got, acknowledged)
			}
		})
	}
}

func TestKillDuringASuspendKeepsWhatWasWritten(t *testing.T) {
	r := onAgentvm(t)
	volume := r.volume("16Mi")
	c := r.start(annotate("volumes", volume+":/data"))
	c.sh("echo acknowledged >/data/note")
	r.suspend(c.ID())
	killShim(r, c.ID())
	r.within(10*time.Second, "the clean-up has ended", func() bool { return !strings.Contains(r.must("agentvm", "ls"), c.ID()) })
	r.equal("the note", r.must(r.ctrRun([]string{annotation("volumes", volume+":/data")}, "cat", "/data/note")...), "acknowledged")
}

// Firecracker reads only its own snapshots.
func TestTemplateOutlastsTheVMMThatMadeIt(t *testing.T) {
	if vmm != "firecracker" {
		t.Skip("QEMU is the system's, and is not kept")
	}
	r := onAgentvm(t)
	original := r.start(withBlockRoot)
	original.sh("echo kept >/dev/shm/note")
	template := r.saveTemplate(original.ID())
	upgraded := r.settings(fmt.Sprintf("firecracker = %q", r.write(r.TempDir()+"/firecracker", "another build")))
	clone := r.ctrDetach([]string{annotation("template", template), "--runtime-config-path", upgraded, busybox})
	r.suspend(clone)
	r.equal("the note", r.ctrExec(clone, "cat /dev/shm/note"), "kept")
}
