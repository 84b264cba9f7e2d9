//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/cio"
)

func TestCheckpointWithNerdctlOutlastsContainerd(t *testing.T) {
	for _, root := range []string{"native", "shared", "block"} {
		t.Run(root, func(t *testing.T) {
			r := onAgentvm(t)
			dir := r.TempDir()
			name := r.detach(annotation("rootfs", root), namedHost, "-p", "8080:80", "-v", dir+":/shared", busybox, "sh", "-c",
				"exec 3>>/shared/log 4>/deleted 5</deleted; rm /deleted; echo unnamed >&4; "+strings.Replace(counter, "echo asked $n", "echo $n >&3", 1))
			secret := r.firstCount(8080)
			r.must("nerdctl", "checkpoint", "create", name, name+"-first")
			r.equal("the count after the checkpoint", r.fetchOnce(counterAt(8080)), secret+" 2")
			r.must("nerdctl", "stop", "-t", "0", name)
			r.must("restart-containerd")

			r.must("nerdctl", "start", "--checkpoint", name+"-first", name)
			r.equal("the count after the restore", r.fetchOnce(counterAt(8080)), secret+" 2")
			r.equal("the files", r.in(name, "cat /file /proc/1/fd/5; grep -c $(hostname -i) /etc/hosts"), "on-disk\nunnamed\n1")
			r.within(5*time.Second, "the open file is written", func() bool { return strings.Count(read(dir+"/log"), "\n") == 3 })
			r.write(dir+"/log", "replaced")
			r.within(5*time.Second, "the guest sees the host's change", func() bool { return r.in(name, "cat /shared/log") == "replaced" })
			r.equal("how it started", r.sandbox(name).Boot, "restored")
			r.suspend(name)
			r.equal("the count after a suspend", r.fetchOnce(counterAt(8080)), secret+" 3")
		})
	}
}

func TestCheckpointWithCtr(t *testing.T) {
	r := onAgentvm(t)
	id, restored, image := r.ctrDetach([]string{busybox}, "sleep", "100000"), newID(), "agentvm.test/checkpoint:latest"
	r.undo("ctr", "container", "rm", restored)
	r.undo("ctr", "task", "rm", "-f", restored)
	r.undo("ctr", "images", "rm", "--sync", image)
	r.ctrExec(id, "echo memory >/dev/shm/note; echo disk >/note")
	r.must("ctr", "containers", "checkpoint", "--task", "--rw", "--image", id, image)

	dir := r.TempDir()
	r.must("ctr", "task", "checkpoint", "--exit", "--image-path", dir, id)
	r.within(5*time.Second, "the task exits", func() bool { return strings.Contains(r.must("ctr", "task", "ls"), "STOPPED") })
	file, err := os.Stat(dir + "/agentvm.checkpoint")
	if r.check(err); file.Size() > 256<<20 || file.Mode() != 0o600 {
		r.Errorf("the checkpoint of a VM of 2 GiB has %d MiB, and the mode %s", file.Size()>>20, file.Mode())
	}
	r.must("ctr", "task", "rm", id)
	r.must("ctr", "container", "rm", id)

	restore := r.command("ctr", "containers", "restore", "--live", "--rw", restored, image)
	var output buffer
	restore.Stderr = &output
	r.check(restore.Start())
	defer func() { _, _ = restore.Process.Kill(), restore.Wait() }()
	r.within(30*time.Second, "the task runs", func() bool { return output.String() != "" || strings.Contains(r.must("ctr", "task", "ls"), "RUNNING") })
	r.equal("ctr's errors", output.String(), "")
	r.equal("the notes", r.ctrExec(restored, "cat /dev/shm/note /note"), "memory\ndisk")

	r.check(os.Truncate(dir+"/agentvm.checkpoint", file.Size()/2))
	_, err = r.container(busybox).NewTask(r.ctx, cio.NullIO, containerd.WithRestoreImagePath(dir))
	r.contains("the error for half a checkpoint", fmt.Sprint(err), "damaged or incomplete")
}
