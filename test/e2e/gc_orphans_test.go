//go:build e2e

package e2e

import (
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/agentvm/agentvm/internal/ops/gc"
)

// gcKinds lists the kinds of leftover that gc finds, apart from usage records.
func (r *rig) gcKinds(flags ...string) string {
	r.Helper()
	var kinds []string
	for _, l := range listing[gc.Leftover](r, append([]string{"gc"}, flags...)...) {
		if l.Kind != gc.Usage {
			kinds = append(kinds, l.Kind)
		}
	}
	slices.Sort(kinds)
	return strings.Join(kinds, " ")
}

// loseBundle removes a container's bundle without containerd's knowledge.
func (r *rig) loseBundle(id string) {
	r.must("sh", "-ec", `umount --lazy $0/rootfs; rm -r $0`, bundle(id))
}

func TestGCEndsAShimThatContainerdHasForgotten(t *testing.T) {
	r := onAgentvm(t)
	r.gc()
	r.undo("nerdctl", "rm", "-f", "bystander")
	r.must("nerdctl", "run", "-d", "--name", "bystander", busybox, "sleep", "100000")
	kept, lost := r.detach(busybox, "sleep", "100000"), r.sandbox(r.detach("-p", "8080:80", busybox, "sleep", "100000"))
	leases := len(glob("/var/lib/cni/networks/*/[0-9]*"))

	r.killContainerd()
	r.equal("what gc finds while containerd is away", r.gcKinds(), "")
	r.loseBundle(lost.ID)
	r.reviveContainerd()
	r.equal("what gc would remove", r.gcKinds("--dry-run"), "lease link shim")
	r.equal("the status after the dry run", r.sandbox(lost.ID).Status, "running")
	r.equal("what gc removes", r.gcKinds(), "lease link sandbox shim")
	r.equal("what is left for gc", r.gcKinds(), "")
	r.equal("the number of leases", len(glob("/var/lib/cni/networks/*/[0-9]*")), leases-1)
	for _, name := range []string{kept, "bystander"} {
		r.equal("the answer of "+name, r.in(name, "echo here"), "here")
	}
}

// A reboot removes the shim and the bundle, but leaves the address lease.
func TestGCReleasesTheAddressOfALostTask(t *testing.T) {
	r := onAgentvm(t)
	r.gc()
	lost := r.sandbox(r.detach(busybox, "sleep", "100000"))
	r.killContainerd()
	r.sigkill(lost.ShimPID)
	r.check(os.Remove(strings.TrimPrefix(read(bundle(lost.ID)+"/address"), "unix://")))
	r.loseBundle(lost.ID)
	r.reviveContainerd()
	r.equal("what gc removes", r.gcKinds(), "lease sandbox")
}

func TestLongGCEndsATaskWhoseContainerIsDeleted(t *testing.T) {
	takesMinutes(t)
	r := onAgentvm(t)
	id := r.ctrDetach([]string{busybox}, "sleep", "100000")
	r.undo("ctr", "snapshots", "rm", id)
	r.check(client.ContainerService().Delete(r.ctx, id))
	r.contains("what gc removes", r.gcKinds(), gc.Shim)
	r.within(10*time.Second, "the task is gone", func() bool { return !strings.Contains(r.must("ctr", "task", "ls"), id) })
}
