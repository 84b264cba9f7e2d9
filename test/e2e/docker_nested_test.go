//go:build e2e

package e2e

import (
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/agentvm/agentvm/test/e2e/world"
)

// nestedDockerd first moves all processes out of the top cgroup, which cannot delegate controllers otherwise. It starts
// containerd itself, because dockerd would wait only 15 seconds for it, which is too little under emulation.
const nestedDockerd = `cd /sys/fs/cgroup
	mkdir init
	echo 0 >init/cgroup.procs
	sed 's/[a-z]\+/+&/g' cgroup.controllers >cgroup.subtree_control
	ln -s xtables-nft-multi /usr/sbin/iptables
	ln -s xtables-nft-multi /usr/sbin/ip6tables
	cd /
	containerd --root /var/lib/docker/containerd --log-level warn &
	until test -S /run/containerd/containerd.sock; do sleep 1; done
	exec dockerd --containerd /run/containerd/containerd.sock`

func TestLongDockerRunsInsideAPrivilegedSandbox(t *testing.T) {
	takesMinutes(t)
	r := onAgentvm(needsDocker(t))
	w := r.startWorld()
	find := func(program string) string {
		path, err := exec.LookPath(program)
		r.check(err)
		return path
	}
	archive := r.TempDir() + "/busybox.tar"
	r.docker("save", "--output", archive, busybox)
	args := []string{
		"--privileged", "--tmpfs", "/var/lib/docker:exec,suid,dev", "--publish", "8080:8080", "--dns", world.Resolver,
		"--annotation", "io.agentvm.allow=ok.test", "--volume", archive + ":/busybox.tar:ro",
	}
	for _, program := range []string{"docker", "dockerd", "docker-proxy", "containerd", "containerd-shim-runc-v2"} {
		args = append(args, "--volume", find(program)+":/usr/local/bin/"+program+":ro")
	}
	c := r.newDockerContainer([]string{"create", "--runtime", "agentvm"}, append(args, python, "sh", "-ec", nestedDockerd)...)
	r.docker("cp", filepath.Join(find("docker"), "../../iptables/usr"), c.name+":/")
	// Copy runc in: it re-executes itself through an overlay of its directory, where a bind-mounted file would be empty.
	r.docker("cp", find("runc"), c.name+":/usr/local/bin/")
	r.docker("start", c.name)
	r.within(3*time.Minute, "the inner dockerd listens", func() bool {
		time.Sleep(limit(time.Second))
		logs := r.try("docker", "logs", c.name)
		if c.inspect("{{.State.Running}}") != "true" {
			r.Fatalf("the inner dockerd exited:\n%s", logs.stderr)
		}
		return strings.Contains(logs.stderr, "API listen on")
	})

	c.sh("docker load --input /busybox.tar")
	r.equal("an inner container's output", c.sh("docker run --rm --memory 64m "+busybox+
		" sh -c 'cat /sys/fs/cgroup/memory.max; wget -qO- http://ok.test/; wget -qO- http://no.test/ || echo denied'"), "67108864\nhello\ndenied")
	r.equal("whether the denied name left the host", strings.Contains(w.Arrivals(), "no.test"), false)
	r.contains("the denials", r.denials(c.name), "no.test")

	c.sh("docker run --detach --publish 8080:80 " + busybox + " sh -c '" + servePage + "' nested")
	r.serves("http://127.0.0.1:8080/", "nested")
	r.equal("what the host's Docker runs", r.docker("ps", "--format", "{{.Names}}"), c.name)
}
