//go:build e2e

package e2e

import (
	"flag"
	"path/filepath"
	"strings"
	"testing"
)

var oldRelease = flag.String("old-release", "", "a `directory` with the bin and lib of an earlier release, to upgrade from")

func TestUpgradeFromAnEarlierRelease(t *testing.T) {
	if *oldRelease == "" {
		t.Skip("this needs an earlier release's build: name it with -old-release")
	}
	r := onAgentvm(t)
	r.bareNode()
	r.must(*oldRelease+"/bin/agentvm", "install", "--no-doctor")

	volume := annotation("volumes", r.volume("64Mi")+":/data")
	r.must(r.ctrRun([]string{volume}, "sh", "-c", "echo on-volume >/data/note")...)
	const notes = "cat /dev/shm/note /note"
	start := func(flags ...string) string {
		name := r.detach(append(flags, "--network=none", busybox, "sleep", "100000")...)
		r.in(name, "echo in-memory >/dev/shm/note; echo on-root >/note")
		return name
	}
	running, checkpointed, stopped := start(blockRoot), start(), start()
	r.must("nerdctl", "stop", "-t", "0", stopped)
	template := r.saveTemplate(running)
	r.must("nerdctl", "checkpoint", "create", checkpointed, checkpointed+"-old")
	r.must("nerdctl", "stop", "-t", "0", checkpointed)

	r.must(inCheckout("build/bin/agentvm"), "install", "--no-doctor")
	r.must("restart-containerd")

	r.equal("the volume", r.must(r.ctrRun([]string{volume}, "cat", "/data/note")...), "on-volume")
	r.must("nerdctl", "start", stopped)
	r.equal("the root of a container that was stopped", r.in(stopped, "cat /note"), "on-root")
	r.must("nerdctl", "rm", "-f", stopped)
	clone := r.detach(annotation("template", template), "--network=none", busybox, "sleep", "100000")
	r.must("nerdctl", "start", "--checkpoint", checkpointed+"-old", checkpointed)
	for _, name := range []string{clone, checkpointed} {
		r.suspend(name)
		r.equal("the notes of a restored container", r.in(name, notes), "in-memory\non-root")
		r.must("nerdctl", "rm", "-f", name)
	}

	// CHANGELOG.md tells users to suspend such a container with the command that the refusal names.
	record := r.sandbox(running)
	r.equal("the status of the old container", record.Status, "running")
	oldCommand := filepath.Join(link(proc(record.ShimPID, "exe")), "../agentvm")
	if refusal := r.try("agentvm", "suspend", running); refusal.status != 0 {
		r.equal("the command that is named", strings.HasSuffix(strings.TrimSpace(refusal.stderr), oldCommand), true)
		r.must(oldCommand, "suspend", running)
	}
	r.equal("its status after a suspend", r.sandbox(running).Status, "suspended")
	r.equal("its notes", r.in(running, notes), "in-memory\non-root")
	r.must("nerdctl", "restart", "-t", "0", running)
	r.suspend(running)
	r.equal("its root under the new release", r.in(running, "cat /note"), "on-root")
	r.equal("the copy out of that root", r.nerdctl().container(running).copyOut("/note"), "on-root\n")
}
