//go:build e2e

package e2e

import (
	"strings"
	"testing"
)

func TestDockerBlockRootVolumeAndClone(t *testing.T) {
	r := onAgentvm(needsDocker(t))
	const images = "/var/lib/agentvm/images/*/image.erofs"
	original := r.newDockerContainer([]string{"create", "--runtime", "agentvm"}, blockRoot, "-w", "/made", "-p", "8080:80", busybox, "sh", "-c", counter)
	r.docker("cp", r.write(r.TempDir()+"/copied", "before the start"), original.name+":/copied")
	r.docker("start", original.name)
	secret, built := r.firstCount(8080), len(glob(images))
	r.equal("its root", original.sh("pwd; ls /.dockerenv; cat /copied"), "/made\n/.dockerenv\nbefore the start")
	r.suspend(original.name)
	r.equal("Docker's status", original.inspect("{{.State.Status}}"), "running")
	template := r.saveTemplate(original.name)
	r.equal("the status after a save", r.sandbox(original.name).Status, "suspended")

	network, volume := r.dockerNetwork("172.30.6.0/24"), r.volume("16Mi")
	r.dockerPeer(network, "peer", "172.30.6.9")
	clone := r.dockerDetach(annotation("template", template), annotation("volumes", volume+":/data"), "--network", network, "-h", "own", "-p", "8081:80", busybox, "sleep", "100000")
	r.equal("the clone's count", r.fetchOnce(counterAt(8081)), secret+" 2")
	r.equal("what it has", clone.sh("hostname; echo kept >/data/note; wget -qO- http://peer/"), "own\npeer")
	r.docker("restart", "-t", "0", clone.name)
	r.equal("what was copied into the original, after a restart", clone.sh("cat /copied"), "before the start")
	r.docker("rm", "-f", clone.name)
	r.equal("the volume", r.must(r.dockerRun(blockRoot, annotation("volumes", volume+":/v"), busybox, "cat", "/v/note")...), "kept")
	r.equal("the number of images after more containers", len(glob(images)), built)

	r.detach(annotation("template", template), "-p", "8082:80", busybox)
	r.equal("the count of a clone under nerdctl", r.fetchOnce(counterAt(8082)), secret+" 2")
	original.sh("echo kept >/note")
	r.docker("restart", "-t", "0", original.name)
	r.equal("the file after a restart", original.sh("cat /note"), "kept")
}

func TestDockerCheckpointOutlastsTheDaemons(t *testing.T) {
	r := onAgentvm(needsDocker(t))
	c := r.dockerDetach("--init", namedHost, "-p", "8080:80", busybox, "sh", "-c", counter)
	secret := r.firstCount(8080)
	r.docker("checkpoint", "create", c.name, "first")
	r.docker("kill", c.name) // Docker asks only runc to exit after a checkpoint.
	r.must("restart-containerd")
	r.must("restart-dockerd")
	r.docker("start", "--checkpoint", "first", c.name)
	r.equal("the count", r.fetchOnce(counterAt(8080)), secret+" 2")
	r.equal("its address in its hosts file", c.sh("hostname -i"), c.inspect("{{.NetworkSettings.Networks.bridge.IPAddress}}"))
	r.equal("its log", strings.Join(strings.Fields(r.docker("logs", c.name)), " "), "started asked 1 asked 2")
}
