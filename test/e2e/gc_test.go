//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/containerd/containerd/v2/pkg/cio"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/host/cgroup"
	"github.com/agentvm/agentvm/internal/host/nft"
	"github.com/agentvm/agentvm/internal/ops/gc"
	"github.com/agentvm/agentvm/internal/sandbox/inventory"
	"github.com/agentvm/agentvm/internal/usage"
	"github.com/agentvm/agentvm/test/e2e/world"
)

// gc runs `agentvm gc`, and returns the names of the abandoned sandboxes that it lists, without their hashes.
func (r *rig) gc(flags ...string) string {
	r.Helper()
	var names []string
	for _, l := range listing[gc.Leftover](r, append([]string{"gc"}, flags...)...) {
		if name := filepath.Base(l.Path); l.Kind == gc.Sandbox {
			names = append(names, name[:strings.LastIndex(name, "-")])
		}
	}
	return lines(names...)
}

// cutPower simulates a power loss. It drops all unsynced writes to the state directory, which must be the ext4 in image. Then it
// removes what a reboot would: the processes, their cgroups and mounts, and /run.
func (r *rig) cutPower(image string) {
	const shutDown, withoutFlush = 0x8004587d, 2 // EXT4_IOC_SHUTDOWN and EXT4_GOING_FLAGS_NOLOGFLUSH
	records := listing[inventory.Record](r, "ls")
	device := r.must("findmnt", "--noheadings", "--first-only", "--direction", "backward", "--output", "SOURCE", stateDir)
	if backing := r.must("losetup", "--noheadings", "--output", "BACK-FILE", device); !strings.HasSuffix(backing, image) {
		r.Fatalf("the state directory is on %s, and not on %s", backing, image)
	}
	dir, err := os.Open(stateDir)
	r.check(err)
	r.check(unix.IoctlSetPointerInt(int(dir.Fd()), shutDown, withoutFlush))
	r.check(dir.Close())

	r.killContainerd()
	for _, record := range records {
		r.sigkill(record.ShimPID)
		group, err := cgroup.Open("/default/" + record.ID)
		r.check(err)
		r.check(group.Remove())
		r.must("sh", "-ec", `umount $0/rootfs; rm -r $0`, bundle(record.ID))
	}
	r.must("sh", "-ec", "rm -r /run/agentvm /run/containerd/s/*")
	r.within(10*time.Second, "the disk is let go", func() bool { return unix.Unmount(stateDir, 0) == nil })
	r.within(10*time.Second, "the loop device is let go", func() bool { return r.must("losetup", "--associated", image) == "" })
	r.must("mount", "-o", "loop", image, stateDir)
	r.reviveContainerd()
}

func TestPowerLossKeepsWhatWasStoredAndGCTakesTheRest(t *testing.T) {
	onAgentvm(t).losePower(func() {}, func() {})
}

// Usage is synced only once a sandbox has run for most of a minute.
func TestLongPowerLossKeepsTheUsage(t *testing.T) {
	takesMinutes(t)
	r := onAgentvm(t)
	r.losePower(func() {
		r.within(time.Minute, "both sandboxes have synced their usage", func() bool { return len(glob(stateDir+"/usage/open/*.json")) == 2 })
		time.Sleep(limit(200 * time.Millisecond)) // The directory is synced after the file has its name.
	}, func() {
		var seconds float64
		for _, u := range listing[usage.Record](r, "usage", "--records") {
			seconds += u.RunningSeconds + u.SuspendedSeconds
		}
		if seconds < 2*49 {
			r.Errorf("the records have %.0f seconds", seconds)
		}
	})
}

func (r *rig) losePower(before, after func()) {
	r.start(withBlockRoot).end() // This puts its boot template among those that are moved.
	image := r.ext4Image("4G")
	r.moveState(image)

	volume := r.volume("16Mi")
	original := r.start(withBlockRoot)
	original.sh("echo saved >/dev/shm/note")
	template := r.saveTemplate(original.ID())
	writer := r.container(busybox, withBlockRoot, annotate("volumes", volume+":/data"))
	first := r.create(writer, cio.NullIO)
	r.check(first.Start(r.ctx))
	r.suspend(first.ID())
	r.must("sync", "--file-system", stateDir) // The kernel would sync within seconds. Later writes must rely on the product's syncs.
	first.sh("echo volume >/data/note; echo root >/note; sync")
	r.suspend(first.ID())
	r.suspend(original.ID())
	late := r.volume("16Mi")
	before()
	r.cutPower(image)
	after()

	r.equal("the sandboxes", r.must("agentvm", "ls", "--json"), "[]")
	r.equal("what gc would remove", r.gc("--dry-run"), lines(original.ID(), writer.ID()))
	// A container that is started again finds the jail of its last run.
	second := r.create(writer, cio.NullIO)
	r.check(second.Start(r.ctx))
	r.suspend(second.ID())
	r.equal("what gc removes", r.gc(), original.ID())
	r.equal("what is left for gc", r.must("agentvm", "gc"), "no leftovers")
	r.equal("the number of jails", countEntries(stateDir+"/jails"), 1)

	r.equal("what was synced", second.sh("cat /data/note /note"), "volume\nroot")
	r.equal("the clone's memory", r.start(annotate("template", template)).sh("cat /dev/shm/note"), "saved")
	r.contains("the volumes", r.must("agentvm", "volume", "ls"), late)
	r.must("agentvm", "usage")
}

// If containerd dies too, nothing ends the VM of a dead shim. The VM's root is a disk, so it keeps running.
func TestVMWithoutItsShimHasNoEgressUntilGCEndsIt(t *testing.T) {
	r := onAgentvm(t)
	s := r.newScene(withBlockRoot)
	s.toRunning()
	r.check(s.task.add(cio.NullIO, false, "sh", "-c", "while :; do nc -w1 "+world.Good+" 80 </dev/null; ping -c1 -W1 "+world.Bad+"; sleep 0.1; done").Start(r.ctx))
	record := r.sandbox(s.container.ID())
	r.killContainerd()
	defer r.reviveContainerd()
	r.sigkill(record.ShimPID)
	r.within(5*time.Second, "the sandbox is lost", func() bool { return r.sandbox(record.ID).Status == "lost" && findProcess("/agentvm-gateway") == 0 })

	s.world.Arrivals()
	fromGuest := func() int {
		_, counters, _ := strings.Cut(read(proc(record.VMMPID, "net/dev")), nft.TapName+":")
		return r.number(strings.Fields(counters)[1])
	}
	before := fromGuest()
	r.within(20*time.Second, "the guest keeps trying", func() bool { return fromGuest() > before+5 })
	r.equal("what has got out", s.world.Arrivals(), "")

	r.equal("what gc would remove", r.gc("--dry-run"), record.ID)
	r.equal("whether the VMM runs", findVMM(), record.VMMPID)
	r.equal("what gc removes", r.gc(), record.ID)
	r.within(5*time.Second, "the VMM has ended", func() bool { return findVMM() == 0 })
	r.equal("the sandboxes", r.must("agentvm", "ls", "--json"), "[]")
}

// collectMeanwhile runs gc repeatedly until stop is called. stop returns anything that gc has removed from a sandbox.
func (r *rig) collectMeanwhile(pause time.Duration) (stop func() string) {
	done, result := make(chan struct{}), make(chan string, 1)
	go func() {
		var taken strings.Builder
		for {
			output, err := r.command("agentvm", "gc").CombinedOutput()
			if text := string(output); err != nil || strings.Contains(text, "\n"+gc.Sandbox) || strings.Contains(text, "\n"+gc.Usage) {
				fmt.Fprintln(&taken, text, err)
			}
			select {
			case <-done:
				result <- taken.String()
				return
			case <-time.After(pause):
			}
		}
	}()
	return func() string { close(done); return <-result }
}

func TestGCLeavesLiveSandboxesAlone(t *testing.T) {
	r := onAgentvm(t)
	r.gc()
	stop := r.collectMeanwhile(limit(20 * time.Millisecond))
	defer func() { r.equal("what gc has taken", stop(), "") }()
	c := r.start(withBlockRoot, annotate("volumes", r.volume("16Mi")+":/data"))
	c.sh("echo kept >/dev/shm/note")
	r.suspend(c.ID())
	r.equal("what gc finds beside a suspended sandbox", r.gc(), "")
	r.equal("the note", c.sh("cat /dev/shm/note"), "kept")
	c.end()
}
