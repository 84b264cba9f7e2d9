//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/core/mount"
	"github.com/containerd/containerd/v2/pkg/cio"
)

func TestRootSurvivesAKillDuringAWriteBack(t *testing.T) { killDuringWriteBacks(t, []string{""}, 1) }

func TestLongRootSurvivesAKillDuringAWriteBack(t *testing.T) {
	takesMinutes(t)
	killDuringWriteBacks(t, writtenBack, scaled(5))
}

// churnedFiles is the number of files that the probe's command "churn" replaces in turn.
const churnedFiles = 6

// churner is a container that keeps replacing the files in /work/whole, and is killed meanwhile.
type churner struct {
	*rig
	container containerd.Container
	task      *task
	size      int
	// layer is the host's writable layer. receipt is a file in a bind mount, with the last version that the guest has synced.
	layer, receipt string
}

func killDuringWriteBacks(t *testing.T, roots []string, rounds int) {
	onRoots(t, roots, func(r *rig) {
		c := &churner{rig: r, size: max(scaled(2<<20)&^7, 256<<10), receipt: r.write(r.TempDir()+"/receipt", "")}
		c.container = r.container(busybox, withFileprobe(), bind(c.receipt, "/receipt"))
		c.layer = r.snapshotDir(c.container) + "/fs"
		c.task = r.started(c.container, cio.NullIO)
		r.equal("the type of the root", c.task.sh(typeOf("/")), "overlay")
		for i, victim := range slices.Repeat([]string{"VMM", "file server", "shim"}, rounds) {
			c.loseAndRecover(victim, (i+1)*1000*churnedFiles)
		}
	})
}

// versions reads the version of each file in a directory on the host. A file that is not whole fails the test.
func (c *churner) versions(dir string) (versions [churnedFiles]int) {
	c.Helper()
	for i := range versions {
		content, err := os.ReadFile(fmt.Sprint(dir, "/", i))
		if os.IsNotExist(err) {
			continue
		}
		c.check(err)
		versions[i], _ = strconv.Atoi(string(content[:min(len(content), 7)]))
		if string(content) != filled(c.size, versions[i]) {
			c.Fatalf("%s/%d is partial: it has %d of %d bytes, and begins with %.16q", dir, i, len(content), c.size, content)
		}
	}
	return versions
}

// hasAll checks that the files have every version up to the last, or a later version in its place.
func (c *churner) hasAll(what, dir string, last int) {
	c.Helper()
	if versions := c.versions(dir); slices.Min(versions[:]) <= last-churnedFiles {
		c.Errorf("%s has the versions %d, and should have all up to %d", what, versions, last)
	}
}

func (c *churner) loseAndRecover(victim string, first int) {
	c.task.sh("echo guest >/copied")
	outside := c.namesOutsideWork()
	record := c.sandbox(c.task.ID())
	pid := map[string]int{"VMM": record.VMMPID, "file server": findProcess("/agentvm-fs"), "shim": record.ShimPID}[victim]

	// The probe's output after each round keeps the write-back busy. The kill comes just as a file has changed in the layer.
	var output buffer
	churn := fmt.Sprint("churn /work ", churnedFiles, " ", c.size, " ", first, " /receipt")
	c.check(c.task.add(into(&output, &output), false, "/fileprobe", churn).Start(c.ctx))
	whole := c.layer + "/work/whole"
	c.within(30*time.Second, "a round is written", func() bool { c.versions(whole); return strings.Contains(output.String(), "\n") })
	for before := c.versions(whole); c.versions(whole) == before; time.Sleep(time.Millisecond) {
		c.check(c.ctx.Err())
	}
	printed := strings.Fields(output.String())
	c.sigkill(pid)
	if victim == "shim" {
		c.within(10*time.Second, "the task is gone", func() bool {
			_, err := c.container.Task(c.ctx, nil)
			return err != nil && !exists(bundle(c.container.ID())) && findProcess("/containerd-shim-agentvm-v2") == 0
		})
	} else {
		c.equal("the status after the death of the "+victim, c.wait(c.task), 137)
		_, err := c.task.Delete(c.ctx, containerd.WithProcessKill)
		c.check(err)
	}

	c.hasAll("the layer after the death of the "+victim, whole, c.number(printed[len(printed)-1]))
	c.equal("the number of files there", countEntries(whole), churnedFiles)
	c.sameLines("the rest of that layer", c.namesOutsideWork(), outside)
	mounts, err := client.SnapshotService("").Mounts(c.ctx, c.container.ID())
	c.check(err)
	c.check(mount.WithTempMount(c.ctx, mounts, func(root string) error {
		return os.WriteFile(root+"/copied", []byte(victim), 0o644)
	}))

	c.task = c.started(c.container, cio.NullIO)
	inGuest := c.task.fileprobe("describe /work")
	c.sameLines("the host's tree after the next start", c.describe(c.task.rootOf()+"/work"), inGuest)
	c.hasAll("the root after the death of the "+victim, c.task.rootOf()+"/work/whole", c.number(read(c.receipt)))
	c.equal("a file that was copied in before that start", c.task.sh("cat /copied"), victim)
}

// namesOutsideWork lists the layer without the files that the probe makes. A temporary file of the write-back would show here.
func (c *churner) namesOutsideWork() string {
	const made = `.*/work\(/draft\|/\(whole\|marks\)\(/[0-9]+\)?\)?`
	return lines(strings.Split(c.must("find", c.layer, "!", "-regex", made), "\n")...)
}
