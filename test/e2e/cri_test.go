//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/agentvm/agentvm/internal/sandbox/inventory"
)

func TestCRIPodOfSeveralContainers(t *testing.T) {
	needsCRI(t)
	likeRunc(t, func(r *rig) {
		dir := r.TempDir()
		p := r.runPod(object{"port_mappings": []object{{"container_port": 80, "host_port": 8080}}})
		first := p.run("printf page >/shared/index.html; echo out; echo err >&2; exit 3", dir)
		r.equal("the first container's status", first.exitCode(), 3)
		r.equal("its log", r.try("crictl", "logs", first.id), outcome{"out\n", "err\n", 0})

		server := p.run("echo memory >/dev/shm/note; touch /dev/mqueue/queue /own; exec httpd -f -h /shared", dir)
		peer := p.run("exec sleep 1000")
		r.serves("http://127.0.0.1:8080/", "page")
		r.equal("what the peer sees",
			peer.sh("wget -qO- http://127.0.0.1/; echo; cat /dev/shm/note; ls /dev/mqueue; hostname; cat /proc/1/comm; pidof httpd || ls /own 2>/dev/null || echo apart"),
			"page\nmemory\nqueue\n"+p.name+"\nsleep\napart")
		if r.runtime == agentvm {
			r.equal("the number of VMs", r.countVMs(), 1)
			r.equal("the VM's ID", r.sandbox(p.name).ID, p.id)
		}

		r.must("crictl", "stop", "--timeout", "0", server.id)
		r.equal("the server's status", server.exitCode(), 137)
		r.must("crictl", "rm", server.id)
		r.equal("whether the peer has the host's kernel",
			peer.sh("cat /proc/sys/kernel/random/boot_id")+"\n" == read("/proc/sys/kernel/random/boot_id"), r.runtime == runc)
	})
}

func TestCRIContainerThatCannotStartLeavesThePodUsable(t *testing.T) {
	needsCRI(t)
	likeRunc(t, func(r *rig) {
		p := r.runPod(nil)
		r.contains("the error", r.try("crictl", "start", p.create(object{"command": []string{"missing"}}).id).stderr, "missing", "not found")
		r.equal("the next container's status", p.run("exit 4").exitCode(), 4)
	})
}

func TestCRIPodIsSizedByItsResources(t *testing.T) {
	needsCRI(t)
	r := onAgentvm(t)
	small := r.runPod(object{"linux": object{"resources": object{"cpu_period": 100000, "cpu_quota": 100000, "memory_limit_in_bytes": 300 << 20}}})
	unlimited := r.runPod(nil)
	r.equal("the number of VMs", r.countVMs(), 2)
	size := func(vm inventory.Record) string { return fmt.Sprint(vm.VCPUs, " vCPUs, ", vm.Memory>>20, " MiB") }
	r.equal("the VM of a pod with limits", size(r.sandbox(small.id)), "1 vCPUs, 512 MiB")
	r.equal("the VM of a pod without", size(r.sandbox(unlimited.id)), "2 vCPUs, 2048 MiB")
	r.equal("the CPUs that a container sees", small.run("exit $(nproc)").exitCode(), 1)
}

// runc needs a running systemd for this.
func TestCRIPodGoesInTheSliceOfTheSystemdDriver(t *testing.T) {
	needsCRI(t)
	r := onAgentvm(t)
	const parent = "/e2e.slice/e2e-pod1.slice"
	// The kubelet removes the slices, which works only if they are empty.
	r.Cleanup(func() {
		for _, pattern := range []string{parent, "/*" + parent, "/e2e.slice", "/*/e2e.slice"} {
			paths, _ := filepath.Glob("/sys/fs/cgroup" + pattern)
			for _, path := range paths {
				_ = os.Remove(path) // The leak check reports a slice that remains.
			}
		}
	})
	p := r.runPod(object{"linux": object{"cgroup_parent": parent}})
	r.equal("an exec's output", p.run("exec sleep 1000").sh("echo works"), "works")
	r.contains("the VMM's cgroups", read(proc(r.sandbox(p.id).VMMPID, "cgroup")), ":"+parent+"/cri-containerd-"+p.id+".scope")
}

// killPod kills one of a pod's host processes, and returns the statuses of its two containers. The leak check is the main
// assertion.
func (r *rig) killPod(victim func(inventory.Record) int) string {
	p := r.runPod(nil)
	one, two := p.run("exec sleep 1000", r.TempDir()), p.run("exec sleep 1000")
	pid := victim(r.sandbox(p.id))
	if pid == 0 {
		r.Fatal("there is no process to kill")
	}
	r.check(syscall.Kill(pid, syscall.SIGKILL))
	statuses := fmt.Sprint(one.exitCode(), two.exitCode())
	r.within(10*time.Second, "the pod is not ready", func() bool { return p.status("state") == "SANDBOX_NOTREADY" })
	r.must("crictl", "stopp", p.id)
	r.must("crictl", "rmp", p.id)
	return statuses
}

// CRI reports status 255 when it loses a shim. It does the same under runc, whose shim leaves its socket behind.
func TestCRIPodWhoseShimIsKilledLeavesNothing(t *testing.T) {
	needsCRI(t)
	r := onAgentvm(t)
	r.equal("the statuses", r.killPod(func(vm inventory.Record) int { return vm.ShimPID }), "255 255")
}

func TestCRIPodWhoseVMMIsKilledLeavesNothing(t *testing.T) {
	needsCRI(t)
	r := onAgentvm(t)
	r.equal("the statuses", r.killPod(func(vm inventory.Record) int { return vm.VMMPID }), "137 137")
}

func TestCRIPodOutlivesContainerd(t *testing.T) {
	needsCRI(t)
	likeRunc(t, func(r *rig) {
		dir := r.TempDir()
		p := r.runPod(nil)
		c := p.run("echo before; until [ -e /shared/go ]; do sleep 0.2; done; echo after; exit 5", dir)
		r.within(10*time.Second, "the first line is logged", func() bool { return r.must("crictl", "logs", c.id) == "before" })
		r.must("restart-containerd")
		r.within(10*time.Second, "CRI answers", func() bool { return r.try("crictl", "pods").status == 0 })
		r.equal("the pod's state", p.status("state"), "SANDBOX_READY")
		r.equal("an exec's output", c.sh("hostname"), p.name)
		r.equal("a new container's status", p.run("touch /shared/go", dir).exitCode(), 0)
		r.equal("the old container's status", c.exitCode(), 5)
		r.equal("its log", r.must("crictl", "logs", c.id), "before\nafter")
	})
}
