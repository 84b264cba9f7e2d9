//go:build e2e

package e2e

import (
	"testing"
	"time"
)

func podAnnotations(pairs ...string) object {
	annotations := object{}
	for i := 0; i < len(pairs); i += 2 {
		annotations["io.agentvm."+pairs[i]] = pairs[i+1]
	}
	return annotations
}

func publishing(port int) []object { return []object{{"container_port": 80, "host_port": port}} }

func TestCRIPodWithBlockRootsAndAVolumeSleeps(t *testing.T) {
	needsCRI(t)
	r := onAgentvm(t)
	volume, elsewhere := r.volume("16Mi", "--namespace", "default"), r.volume("16Mi")
	p := r.runPod(object{"annotations": podAnnotations("rootfs", "block", "volumes", volume+":/data", "idle-suspend", limit(time.Second).String()), "port_mappings": publishing(8080)})
	// Run more containers than the VM has disk slots.
	for range 7 {
		r.fails([]string{"crictl", "start", p.create(object{"command": []string{"missing"}}).id}, "not found")
	}
	for range 8 {
		c := p.run("[ ! -e /own ]; touch /own; echo -n x >>/data/index.html")
		r.equal("the status", c.exitCode(), 0)
	}
	server, peer := p.run("dd if=/dev/zero of=/own bs=1M count=8 conv=fsync; exec httpd -f -h /data"), p.run("exec sleep 100000")
	r.serves("http://127.0.0.1:8080/", "xxxxxxxx")
	r.equal("the peer's root", peer.sh("[ ! -e /own ]; grep ' / ' /proc/mounts | cut -d' ' -f3"), "overlay")
	r.equal("the number of disks that kubelet counts", len(glob("/var/lib/containerd/*/snapshots/*/fs/.agentvm-disk")), 17)

	r.awaitStatus(p.id, "suspended", 10*time.Second)
	r.must("crictl", "stats", "--output", "json", server.id)
	r.equal("the status after statistics", r.sandbox(p.id).Status, "suspended")
	r.equal("the first request", r.fetchOnce("http://127.0.0.1:8080/"), "xxxxxxxx")
	r.fails([]string{"agentvm", "template", "save", p.id, "refused"}, "2 containers")
	r.fails([]string{"crictl", "runp", "--runtime", "agentvm", r.podConfig(newID(), object{"annotations": podAnnotations("volumes", elsewhere+":/data")})}, elsewhere, "namespace")
}

func TestCRIPodIsClonedInItsOwnNamespace(t *testing.T) {
	needsCRI(t)
	r := onAgentvm(t)
	original := r.runPod(object{"annotations": podAnnotations("rootfs", "block"), "port_mappings": publishing(8080)})
	original.run(counter, r.TempDir())
	secret := r.firstCount(8080)
	template := r.saveTemplate(original.id)
	r.must("crictl", "rmp", "--force", original.id)

	dir := r.TempDir()
	r.write(dir+"/note", "own")
	p := r.runPod(object{"annotations": podAnnotations("template", template), "port_mappings": publishing(8081)})
	c := p.run("false", dir)
	r.equal("the count", r.fetchOnce(counterAt(8081)), secret+" 2")
	r.equal("what it has", c.sh("hostname; ip -4 -o addr show eth0 | awk '{print $4}' | cut -d/ -f1; cat /shared/note"), p.name+"\n"+p.status("network.ip")+"\nown")
	r.equal("its log", r.must("crictl", "logs", c.id), "asked 2")
	r.fails([]string{"crictl", "start", p.create(object{"command": []string{"true"}}).id}, "has one container")
	r.equal("the count after that", r.fetchOnce(counterAt(8081)), secret+" 3")
	r.must("crictl", "stop", "--timeout", "0", c.id)
	r.equal("the status", c.exitCode(), 137)
	r.within(10*time.Second, "the pod ends with its container", func() bool { return p.status("state") == "SANDBOX_NOTREADY" })

	r.fails([]string{"crictl", "runp", "--runtime", "agentvm", r.podConfig(newID(), object{
		"metadata": object{"name": "other", "namespace": "other", "uid": "other"}, "annotations": podAnnotations("template", template),
	})}, template, "saved for the Kubernetes namespace other")
	r.fails(r.ctrRun([]string{annotation("template", template)}), "outside Kubernetes")
}

func TestCRIPodEndsAtItsMaxLifetime(t *testing.T) {
	needsCRI(t)
	r := onAgentvm(t)
	p := r.runPod(object{"annotations": podAnnotations("max-lifetime", limit(time.Second).String())})
	r.equal("the status", p.run("trap 'exit 3' TERM; sleep 100000 & wait").exitCode(), 3)
	r.within(15*time.Second, "the pod ends", func() bool { return p.status("state") == "SANDBOX_NOTREADY" })
}
