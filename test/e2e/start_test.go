//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"syscall"
	"testing"

	"github.com/containerd/containerd/v2/pkg/cio"

	"github.com/agentvm/agentvm/internal/sandbox/control"
	"github.com/agentvm/agentvm/internal/sandbox/inventory"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/rpc"
)

func TestStartAndExecTakeFewRoundTrips(t *testing.T) {
	r := onAgentvm(t)
	r.must(r.nerdctlRun(busybox, "true")...) // The first container with a seccomp profile causes the profile to be compiled.
	id := r.detach(busybox, "sleep", "100000")
	node, err := settings.Load("")
	r.check(err)
	records, err := inventory.List(node)
	r.check(err)
	trips := func() int {
		count, err := control.Call(r.ctx, records[0], control.RoundTrips, rpc.Nothing{})
		r.check(err)
		return count
	}
	r.equal("the round trips of a start", trips(), 4)
	r.equal("the exec's output", r.in(id, "echo out"), "out")
	r.equal("those and an exec's", trips(), 6)
}

// The two profiles differ only in a part that the key of crun's cache ignores.
func TestCompiledSeccompFilterServesOnlyItsOwnProfile(t *testing.T) {
	r := onAgentvm(t)
	filters := func() int { return len(glob("/var/lib/agentvm/templates/*/seccomp-*")) }
	before := filters()
	for _, errno := range []syscall.Errno{syscall.EROFS, syscall.ENOSPC, syscall.EROFS, syscall.ENOSPC} {
		profile := r.write(r.TempDir()+"/profile.json", fmt.Sprintf(
			`{"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [{"names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO", "errnoRet": %d}]}`, errno))
		got := r.try(r.ctrRun([]string{"--seccomp", "--seccomp-profile", profile}, "mkdir", "/tmp/new")...)
		r.contains("the refusal", strings.ToLower(got.stderr), errno.Error())
	}
	r.equal("the count of new filters", filters()-before, 2)
}

func TestExecIDCanBeUsedAgainAtOnce(t *testing.T) {
	likeRunc(t, func(r *rig) {
		task := r.start()
		spec := *task.spec.Process
		spec.Args = []string{"sh", "-c", "exit 3"}
		for range max(scaled(10), 3) {
			p, err := task.Exec(r.ctx, "same", &spec, cio.NullIO)
			r.check(err)
			r.check(p.Start(r.ctx))
			r.equal("the status", r.wait(p), 3)
			_, err = p.Delete(r.ctx)
			r.check(err)
		}
	})
}

// The suite's first container has built a template.
func TestRehearsalSucceedsAndLeavesNothingToReport(t *testing.T) {
	r := onAgentvm(t)
	if logged := read(envDir + "/containerd.log"); strings.Contains(logged, "rehearsal failed") {
		r.Errorf("containerd's log is:\n%s", logged)
	}
	if vmm != "firecracker" {
		return
	}
	// Firecracker maps other memory over each part of the file that the guest reports as free.
	id := r.ctrDetach([]string{busybox}, "sleep", "100000")
	r.ctrExec(id, "sleep 7")
	var mapped int64
	for line := range strings.Lines(read(fmt.Sprintf("/proc/%d/maps", r.sandbox(id).VMMPID))) {
		var start, end int64
		if _, err := fmt.Sscanf(line, "%x-%x", &start, &end); err == nil && strings.HasSuffix(line, "/memory\n") {
			mapped += end - start
		}
	}
	if reported := r.sandbox(id).Memory - mapped; reported > 64<<20 {
		r.Errorf("the clone has reported %d MiB again", reported>>20)
	}
}
