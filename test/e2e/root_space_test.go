//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/containerd/containerd/api/services/tasks/v1"
	runcoptions "github.com/containerd/containerd/api/types/runc/options"
	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/containerd/typeurl/v2"
)

// The files are only allocated, so they take almost no room on the machine.
func TestRootGrowsAsFarAsTheHostsDisk(t *testing.T) {
	likeRunc(t, func(r *rig) {
		c := r.start(withFileprobe())
		var commands []string
		for i := range 12 {
			commands = append(commands, fmt.Sprint("allocate /root/", i, " ", 1<<30))
		}
		c.fileprobe(append(commands, "fill /root/last 8 1")...)
		r.equal("the size of the twelfth GiB on the host", size(c.rootOf()+"/root/11"), 1<<30)
		r.equal("the file that was written after it", read(c.rootOf()+"/root/last"), filled(8, 1))
	})
}

func TestRootIsCappedByItsDiskSize(t *testing.T) {
	r := onAgentvm(t)
	c := r.start(withFileprobe(), annotate("disk-size", "32Mi"))
	c.refuses(fmt.Sprintf("/fileprobe 'fill /large %d 1'", 40<<20), "no space left")
	c.sh(fmt.Sprintf("rm /large; sync; /fileprobe 'fill /small %d 2'", 8<<20))
	r.equal("whether the host has the removed file", exists(c.rootOf()+"/large"), false)
	r.equal("whether the host has the file that fits", read(c.rootOf()+"/small") == filled(8<<20, 2), true)
}

// onSmallHostDisk creates a container whose snapshot, with its layer and its disk, is on a filesystem that the test can fill.
func (r *rig) onSmallHostDisk(mib int, options ...oci.SpecOpts) (container containerd.Container, dir string) {
	r.Helper()
	container = r.container(busybox, append(options, withFileprobe())...)
	dir, image := r.snapshotDir(container), r.TempDir()+"/host.ext4"
	r.must("mkfs.ext4", "-q", "-m", "0", "-b", "4096", "-N", "512", "-O", "^has_journal", image, fmt.Sprint(mib, "M"))
	r.must("mount", "-o", "loop,noinit_itable", image, dir)
	r.Cleanup(func() { r.check(syscall.Unmount(dir, syscall.MNT_DETACH)) })
	r.check(errors.Join(os.Mkdir(dir+"/fs", 0o755), os.Mkdir(dir+"/work", 0o711)))
	return container, dir
}

func (r *rig) usedMiB(dir string) int {
	var disk syscall.Statfs_t
	r.check(syscall.Statfs(dir, &disk))
	return int(int64(disk.Blocks-disk.Bfree) * disk.Bsize >> 20)
}

func TestRootReusesTheSpaceThatTheGuestFrees(t *testing.T) {
	likeRunc(t, func(r *rig) {
		container, dir := r.onSmallHostDisk(1024)
		c := r.started(container, cio.NullIO)
		c.sh("sync")
		before := r.usedMiB(dir)
		// ext4 spreads new directories over the disk, so these files do not get the same blocks by chance.
		const rounds, mib = 10, 16
		const round = `/fileprobe "mkdir /$i" "fill /$i/file %d $i"; echo $i; rm /$i/file; sync`
		c.sh(fmt.Sprintf("for i in $(seq %d); do "+round+"; done", rounds, mib<<20))
		r.within(20*time.Second, "the host's disk holds less than half of what was written", func() bool {
			return r.usedMiB(dir)-before < rounds*mib/2
		})
	})
}

func TestRootOnAFullHostDiskGivesTheGuestAnError(t *testing.T) {
	likeRunc(t, func(r *rig) {
		const mib = 320
		container, dir := r.onSmallHostDisk(mib)
		c := r.started(container, cio.NullIO)
		overfill := fmt.Sprintf("/fileprobe 'fill /large %d 1'", (mib+1)<<20)
		c.fileprobe("fill /kept 4096 1")
		// The error is printed after the removal, so that no barrier has to send the large file.
		got := c.try("sh", "-c", overfill+" 2>/dev/shm/error; rm /large; sync; cat /dev/shm/error")
		r.contains("the error at the host's limit", got.stdout, "no space left")
		r.within(20*time.Second, "there is room again", func() bool { return c.try("/fileprobe", "fill /later 4096 2").status == 0 })
		r.equal("the file that was written then", read(dir+"/fs/later"), filled(4096, 2))

		// This time another program takes the space, which the guest had been promised.
		r.leaveFree(dir, 0)
		if got := c.try("sh", "-c", overfill); got.status != 1 || !strings.Contains(got.stderr, "fill /large") {
			r.Errorf("a write to a full disk gives %+v", got)
		}
		r.check(os.Remove(dir + "/filler"))
		c.end()
		c = r.started(container, cio.NullIO)
		r.equal("the files after a restart", c.sh("rm -f /large; uniq /kept; uniq /later"), "0000001\n0000002")
	})
}

// useAllInodes leaves a filesystem without room for a new file, while the guest's disk on it can still grow.
func (r *rig) useAllInodes(dir string) (free func()) {
	r.Helper()
	dir += "/inodes"
	err := os.Mkdir(dir, 0o700)
	for i := 0; err == nil; i++ {
		err = os.WriteFile(fmt.Sprint(dir, "/", i), nil, 0o600)
	}
	if !errors.Is(err, syscall.ENOSPC) {
		r.Fatal(err)
	}
	return func() { r.check(os.RemoveAll(dir)) }
}

func TestRootBarrierThatCannotCompleteSaysWhy(t *testing.T) {
	const reason = "no space left"
	onRoots(t, writtenBack, func(r *rig) {
		container, dir := r.onSmallHostDisk(1024, script("trap 'echo last >/last; exit 0' TERM; echo ready; sleep 100000 & wait"))
		var stdout, stderr buffer
		c := r.started(container, into(&stdout, &stderr))
		r.awaitOutput(&stdout, "ready")

		free := r.useAllInodes(dir)
		got := c.try("sh", "-ec", "echo kept >/note; echo written")
		r.equal("the exec's output and status", fmt.Sprint(got.stdout, got.status), "written\n125")
		r.contains("the exec's stderr", got.stderr, "agentvm: ", reason)
		r.equal("the status of an exec that fails by itself", c.try("sh", "-c", "exit 3").status, 3)
		r.contains("the error of a pause", fmt.Sprint(c.Pause(r.ctx)), reason)
		r.fails([]string{"agentvm", "suspend", c.ID()}, reason)
		// containerd's client would pause the task first, and fail there.
		options, err := typeurl.MarshalAnyToProto(&runcoptions.CheckpointOptions{ImagePath: r.TempDir()})
		r.check(err)
		_, err = client.TaskService().Checkpoint(r.ctx, &tasks.CheckpointTaskRequest{ContainerID: c.ID(), Options: options})
		r.contains("the error of a checkpoint", fmt.Sprint(err), reason)
		r.equal("the states after those", fmt.Sprint(c.status(), " ", r.sandbox(c.ID()).Status), "running running")

		free()
		r.check(c.Pause(r.ctx))
		r.equal("the file, once there is room", read(dir+"/fs/note"), "kept\n")
		r.check(c.Resume(r.ctx))

		free = r.useAllInodes(dir)
		c.kill(syscall.SIGTERM)
		r.equal("the container's status", r.wait(c), 125)
		c.remove()
		r.contains("the container's stderr", stderr.String(), "agentvm: ", reason)
		free()
		r.equal("the files after the next start", r.started(container, cio.NullIO).sh("cat /note /last"), "kept\nlast")
		r.equal("the last file on the host", read(dir+"/fs/last"), "last\n")
	})
}
