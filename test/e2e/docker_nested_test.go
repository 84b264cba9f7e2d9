//go:build e2e

package e2e

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/agentvm/agentvm/test/e2e/world"
)

// nestCgroups moves all processes out of the top cgroup, which cannot delegate the memory controller otherwise. Under runc too,
// an inner container can have a memory limit only after that.
const nestCgroups = `cd /sys/fs/cgroup
	mkdir init
	for pid in $(cat cgroup.procs); do echo $pid >init/cgroup.procs 2>/dev/null || true; done
	sed 's/[a-z]\+/+&/g' cgroup.controllers >cgroup.subtree_control`

func (r *rig) lookPath(program string) string {
	r.Helper()
	path, err := exec.LookPath(program)
	r.check(err)
	return path
}

// dockerdImage returns an image that declares Docker's directory as a volume. The large programs are left to bind mounts.
func (r *rig) dockerdImage() string {
	maker := r.dockerCLI().underRunc().idle(python)
	r.docker("cp", filepath.Join(r.lookPath("docker"), "../../iptables/usr"), maker.name+":/")
	// Copy runc in: it re-executes itself through an overlay of its directory, where a bind-mounted file would be empty.
	r.docker("cp", r.lookPath("runc"), maker.name+":/usr/local/bin/")
	maker.sh("cd /usr/sbin; ln -s xtables-nft-multi iptables; ln -s xtables-nft-multi ip6tables")
	image := maker.commitImage("--change", "VOLUME /var/lib/docker",
		"--change", `CMD ["containerd", "--root=/var/lib/docker/containerd"]`)
	r.docker("rm", "--force", maker.name)
	return image
}

// startInnerDockerd starts dockerd in the container's nth run. containerd is the container's own command, because dockerd would
// wait only 15 seconds for a containerd that it starts, which is too little under emulation.
func (c dockerContainer) startInnerDockerd(run int) {
	c.r.Helper()
	c.r.within(3*time.Minute, "the inner containerd listens", func() bool {
		time.Sleep(limit(time.Second))
		logged := c.r.try("docker", "logs", c.name).stderr
		if c.inspect("{{.State.Running}}") != "true" {
			c.r.Fatalf("the inner containerd exited:\n%s", logged)
		}
		return strings.Count(logged, "successfully booted") == run
	})
	var logged buffer
	dockerd := c.r.command("docker", "exec", c.name, "dockerd", "--storage-driver=overlay2", "--pidfile=/dev/shm/docker.pid")
	dockerd.Stderr = &logged
	c.r.check(dockerd.Start())
	exited := make(chan error, 1)
	go func() { exited <- dockerd.Wait() }()
	c.r.within(3*time.Minute, "the inner dockerd listens", func() bool {
		if len(exited) > 0 {
			c.r.Fatalf("the inner dockerd exited:\n%s", &logged)
		}
		return strings.Contains(logged.String(), "API listen on")
	})
}

func TestLongDockerRunsInsideAPrivilegedSandbox(t *testing.T) {
	takesMinutes(t)
	r := onAgentvm(needsDocker(t))
	w := r.startWorld()
	archive := r.TempDir() + "/busybox.tar"
	r.docker("save", "--output", archive, busybox)
	args := []string{
		"--privileged", "--publish", "8080:8080", "--dns", world.Resolver,
		"--annotation", "io.agentvm.allow=ok.test", "--volume", archive + ":/busybox.tar:ro",
	}
	for _, program := range []string{"docker", "dockerd", "docker-proxy", "containerd", "containerd-shim-runc-v2"} {
		args = append(args, "--volume", r.lookPath(program)+":/usr/local/bin/"+program+":ro")
	}
	c := r.dockerDetach(append(args, r.dockerdImage())...)
	c.startInnerDockerd(1)
	r.equal("the inner storage", c.sh("docker info --format '{{.Driver}}'; "+typeOf("/var/lib/docker")), "overlay2\next4")

	c.sh("docker load --input /busybox.tar")
	r.equal("an inner container's output", c.sh("docker run --rm "+busybox+
		" sh -c 'wget -qO- http://ok.test/; wget -qO- http://no.test/ || echo denied'"), "hello\ndenied")
	r.equal("whether the denied name left the host", strings.Contains(w.Arrivals(), "no.test"), false)
	r.contains("the denials", r.denials(c.name), "no.test")

	c.sh("docker run --detach --publish 8080:80 " + busybox + " sh -c '" + servePage + "' nested")
	r.serves("http://127.0.0.1:8080/", "nested")
	r.equal("what the host's Docker runs", r.docker("ps", "--format", "{{.Names}}"), c.name)

	// The inner image is in the volume, so it outlasts a restart.
	c.sh("docker rm --force $(docker ps --quiet)")
	r.docker("restart", "--time", fmt.Sprint(30*factor), c.name)
	c.startInnerDockerd(2)
	c.sh(nestCgroups)
	r.equal("an inner container's limit", c.sh("docker run --rm --memory 64m "+busybox+" cat /sys/fs/cgroup/memory.max"), "67108864")
}
