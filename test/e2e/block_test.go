//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/agentvm/agentvm/rootfs/disk"
)

var (
	blockRoot     = annotation("rootfs", "block")
	withBlockRoot = annotate("rootfs", "block")
)

func glob(pattern string) []string {
	paths, _ := filepath.Glob(pattern)
	return paths
}

func (r *rig) commit(container string) (image string) {
	r.Helper()
	image = "agentvm.test/" + newID() + ":latest"
	r.undo("ctr", "images", "rm", "--sync", image)
	r.must("nerdctl", "commit", container, image)
	return image
}

func TestBlockRootIsBuiltOnceAndKeepsAllOfTheImage(t *testing.T) {
	r := onAgentvm(t)
	maker := r.detach("--runtime", runc, "--network=none", busybox, "sleep", "1000")
	r.in(maker, `mkdir /made; cp /bin/busybox /made/grep; echo data >/made/one; ln /made/one /made/two; chown 12:34 /made/one
		rm /bin/vi; rm -r /home; mkdir /home; touch /home/new`)
	root := proc(r.number(r.must("nerdctl", "inspect", "-f", "{{.State.Pid}}", maker)), "root")
	const bindService = "\x01\x00\x00\x02\x00\x04\x00\x00" + "\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00"
	r.check(syscall.Setxattr(root+"/made/grep", "security.capability", []byte(bindService), 0))
	image := r.commit(maker)

	const images = "/var/lib/agentvm/images/*/image.erofs"
	before := len(glob(images))
	var tasks [3]*task
	var starting sync.WaitGroup
	for i := range tasks {
		c := r.container(image, withBlockRoot, oci.WithUserID(65534), edit(func(s *specs.Spec) { s.Process.NoNewPrivileges = false }))
		starting.Go(func() { tasks[i] = r.create(c, cio.NullIO) })
	}
	starting.Wait()
	r.equal("the number of images that were built", len(glob(images))-before, 1)
	disks := map[uint64]bool{}
	for _, path := range glob("/var/lib/agentvm/jails/*/layers/*/*") {
		var st syscall.Stat_t
		r.check(syscall.Stat(path, &st))
		disks[st.Ino] = true
	}
	r.equal("the number of files that the three VMs read it from", len(disks), 1)

	c := tasks[0]
	r.check(c.Start(r.ctx))
	r.equal("what the image has", c.sh(`grep ' / ' /proc/mounts | cut -d' ' -f3; stat -c '%h %u:%g' /made/one; [ /made/one -ef /made/two ]
		[ ! -e /bin/vi ]; ls /home; /made/grep CapEff /proc/self/status`), "overlay\n2 12:34\nnew\nCapEff:\t0000000000000400")
}

func TestBlockRootLastsAsLongAsItsContainer(t *testing.T) {
	r := onAgentvm(t)
	const disks = "/var/lib/containerd/*/snapshots/*/*agentvm-disk*"
	dir := r.TempDir()
	name := r.detach(blockRoot, annotation("disk-size", "32Mi"), "-v", dir+":/shared", busybox, "sleep", "100000")
	r.contains("the error of a full disk", r.try("nerdctl", "exec", name, "dd", "if=/dev/zero", "of=/full", "bs=1M", "count=64").stderr, "No space left")
	r.in(name, "rm /full /bin/vi; echo kept >/note; echo live >/shared/note")
	r.equal("the file in the bind", read(dir+"/note"), "live\n")
	info, err := os.Stat(glob(disks)[0])
	r.check(err)
	r.equal("the size of the disk's file", info.Size(), int64(32<<20))

	r.must("nerdctl", "restart", "-t", "0", name)
	r.equal("the files after a restart", r.in(name, "cat /note; [ ! -e /bin/vi ]"), "kept")
	r.equal("a new container of its commit", r.try(r.nerdctlRun(blockRoot, "--network=none", r.commit(name), "ls", "/note", "/bin/vi")...).stdout, "/note\n")
	r.must("nerdctl", "rm", "-f", name)
	r.within(10*time.Second, "the disk is gone", func() bool { return len(glob(disks)) == 0 })
}

func TestBlockRootUsesTheEROFSSnapshottersLayers(t *testing.T) {
	r := onAgentvm(t)
	if !strings.Contains(strings.Join(strings.Fields(r.must("ctr", "plugins", "ls", "id==erofs")), " "), "snapshotter.v1 erofs linux/") {
		t.Skip("this containerd has no EROFS snapshotter")
	}
	before := len(glob("/var/lib/agentvm/images/*/image.erofs"))
	id := r.ctrDetach([]string{"--snapshotter", "erofs", blockRoot, busybox}, "sleep", "100000")
	r.equal("the output", r.ctrExec(id, "echo written >/note; cat /note"), "written")
	r.equal("the number of images that were built", len(glob("/var/lib/agentvm/images/*/image.erofs"))-before, 0)
	layer, err := os.Stat(glob("/var/lib/containerd/*.erofs/snapshots/*/layer.erofs")[0])
	r.check(err)
	for _, fd := range glob(proc(r.sandbox(id).VMMPID, "fd/*")) {
		if open, err := os.Stat(fd); err == nil && os.SameFile(open, layer) {
			return
		}
	}
	r.Error("the VMM does not have the snapshotter's file open")
}

func TestProtectedPathOnADiskIsRefusedByName(t *testing.T) {
	r := onAgentvm(t)
	dir, volume := r.TempDir(), r.volume("16Mi")
	r.write(dir+"/settings.json", "{}")
	onRoot := r.policy("protect: [/etc/passwd]")
	r.fails(r.ctrRun([]string{blockRoot, annotation("policy", onRoot)}, "true"), "/etc/passwd", "the block root")
	r.fails(r.ctrRun([]string{annotation("volumes", volume+":/data"), annotation("policy", r.policy("protect: [/data/x]"))}, "true"), "/data/x", "the volume "+volume)

	c := r.start(withBlockRoot, bind(dir, "/work"), withPolicy(r.policy("protect: [git, /work/settings.json]")))
	c.refuses("echo x >/work/settings.json", "ermi")
	r.fails([]string{"agentvm", "policy", "set", c.ID(), onRoot}, "/etc/passwd", "the block root")
	c.refuses("rm /work/settings.json", "ermi")
}

func (r *rig) volume(size string, flags ...string) (name string) {
	r.Helper()
	name = newID()
	r.must(append([]string{"agentvm", "volume", "create", name, "--size", size}, flags...)...)
	r.undo(append([]string{"agentvm", "volume", "rm", name}, flags...)...)
	return name
}

func TestVolumeHasOneWriterAndSurvivesAKilledVMM(t *testing.T) {
	r := onAgentvm(t)
	volume := r.volume("64Mi")
	at := annotation("volumes", volume+":/data")
	c := r.start(annotate("volumes", volume+":/data"), oci.WithUserID(65534))
	c.sh("[ -z $(ls /data) ]; seq 100000 | dd of=/data/synced conv=fsync 2>/dev/null; sync /data")
	r.fails(r.ctrRun([]string{at}, "true"), volume, c.ID())
	r.fails([]string{"agentvm", "volume", "rm", volume}, c.ID())
	r.equal("the holder", listing[disk.Volume](r, "volume", "ls")[0].Holder, c.ID())
	r.equal("whether the host has mounted it", strings.Contains(read("/proc/self/mountinfo"), volume), false)

	r.must("agentvm", "suspend", c.ID())
	r.fails(r.ctrRun([]string{at}, "true"), volume, c.ID())
	c.sh("echo after | dd of=/data/later conv=fsync 2>/dev/null; sync /data")
	r.check(syscall.Kill(r.sandbox(c.ID()).VMMPID, syscall.SIGKILL))
	r.equal("the status", r.wait(c), 137)

	r.equal("what was synced", r.must(r.ctrRun([]string{at, blockRoot}, "sh", "-c", "tail -1 /data/synced; cat /data/later; echo exit >/data/unsynced")...), "100000\nafter")
	r.equal("what was written before an exit", r.must(r.ctrRun([]string{at}, "cat", "/data/unsynced")...), "exit")
	r.fails(r.ctrRun([]string{annotation("volumes", "absent:/data")}, "true"), "io.agentvm.volumes", "agentvm volume create")
}

// The test checks only a lower bound on the time, so it does not depend on the machine's speed.
func TestDiskRateIsLimited(t *testing.T) {
	r := onAgentvm(t)
	const mebibytes = 5
	text := fmt.Sprintf("a=$(date +%%s); dd if=/dev/zero of=/file bs=64k count=%d oflag=direct 2>/dev/null; echo $(($(date +%%s) - a))", mebibytes*16)
	took, err := strconv.Atoi(r.must(r.ctrRun([]string{blockRoot, "--runtime-config-path", r.settings(`disk_bandwidth = "1Mi"`)}, "sh", "-ec", text)...))
	if r.check(err); took < mebibytes-1 {
		r.Errorf("%d MiB took %d s at 1 MiB a second", mebibytes, took)
	}
}

func TestBlockRootOutlastsTheNodesDefault(t *testing.T) {
	r := onAgentvm(t)
	settings := r.settings(`rootfs = "block"`)
	id := r.ctrDetach([]string{"--runtime-config-path", settings, busybox}, "sleep", "100000")
	r.ctrExec(id, "echo kept >/note")
	r.must("ctr", "task", "rm", "-f", id)
	r.write(settings, read(r.settings(`rootfs = "shared"`)))
	r.must("ctr", "task", "start", "-d", "--null-io", id)
	r.equal("the file, and its filesystem", r.ctrExec(id, "cat /note; grep ' / ' /proc/mounts | cut -d' ' -f3"), "kept\noverlay")
}
