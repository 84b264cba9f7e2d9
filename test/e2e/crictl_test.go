//go:build e2e

package e2e

import (
	"encoding/json"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/agentvm/agentvm/internal/sandbox/inventory"
)

// object is a part of a JSON or YAML document.
type object = map[string]any

var (
	kubeMode = os.Getenv("AGENTVM_KUBE")
	firstPod sync.Once
)

// needsCRI starts a test that makes pods without a kubelet.
func needsCRI(t *testing.T) {
	if kubeMode == "" {
		t.Skip("this needs containerd's CRI plugin: run it under `test/with-env --cri`")
	}
	r := &rig{T: t, ctx: t.Context(), runtime: runc}
	if kubeMode == "kube" {
		r.holdKubelet()
	}
	// The first pod creates permanent state, such as the bridge, which must not count as any test's leak.
	firstPod.Do(func() {
		p := r.runPod(object{"port_mappings": []object{{"container_port": 80, "host_port": 8080}}})
		r.must("crictl", "rmp", "--force", p.id)
		r.within(10*time.Second, "the first pod's shim ends", func() bool { return findProcess(p.id) == 0 })
		lastClean = nil
	})
}

// holdKubelet stops the kubelet until the test ends, because the kubelet removes pods that it does not know. It waits until the
// kubelet has no child process, which would remain as a zombie.
func (r *rig) holdKubelet() {
	kubelet := r.number(read(envDir + "/kubelet.pid"))
	resume := func() { r.check(syscall.Kill(kubelet, syscall.SIGCONT)) }
	r.Cleanup(resume)
	r.within(10*time.Second, "the kubelet has no child", func() bool {
		r.check(syscall.Kill(kubelet, syscall.SIGSTOP))
		r.within(10*time.Second, "the kubelet stops", func() bool { return statusField(kubelet, "State") == "T" })
		busy := slices.ContainsFunc(processes(), func(pid string) bool { return statusField(r.number(pid), "PPid") == strconv.Itoa(kubelet) })
		if busy {
			resume()
		}
		return !busy
	})
}

func (r *rig) jsonFile(value any) string {
	r.Helper()
	content, err := json.Marshal(value)
	r.check(err)
	return r.write(r.TempDir()+"/config.json", string(content))
}

func (r *rig) countVMs() int {
	r.Helper()
	return len(listing[inventory.Record](r, "ls"))
}

// criPod is a pod that crictl has made.
type criPod struct {
	r                *rig
	id, name, config string
}

// podConfig writes a CRI PodSandboxConfig with the given fields, and returns the file's path.
func (r *rig) podConfig(name string, fields object) string {
	config := object{
		"metadata": object{"name": name, "namespace": "default", "uid": name},
		"hostname": name, "log_directory": r.TempDir(), "dns_config": object{"servers": []string{"192.0.2.53"}},
		"linux": object{},
	}
	maps.Copy(config, fields)
	return r.jsonFile(config)
}

func (r *rig) runPod(fields object) *criPod {
	r.Helper()
	p := &criPod{r: r, name: newID()}
	p.config = r.podConfig(p.name, fields)
	p.id = r.must("crictl", "runp", "--runtime", map[string]string{runc: "runc", agentvm: "agentvm"}[r.runtime], p.config)
	r.undo("crictl", "rmp", "--force", p.id)
	return p
}

func (p *criPod) status(field string) string {
	p.r.Helper()
	return p.r.must("crictl", "inspectp", "--output", "go-template", "--template", "{{.status."+field+"}}", p.id)
}

type criContainer struct {
	r  *rig
	id string
}

// create creates a container from fields of CRI's ContainerConfig. Like a kubelet, it gives the container a private PID
// namespace.
func (p *criPod) create(fields object) *criContainer {
	p.r.Helper()
	const containerMode = 1
	name := newID()
	config := object{
		"metadata": object{"name": name}, "image": object{"image": busybox}, "log_path": name + ".log",
		"linux": object{"security_context": object{"namespace_options": object{"pid": containerMode}}},
	}
	maps.Copy(config, fields)
	return &criContainer{p.r, p.r.must("crictl", "create", p.id, p.r.jsonFile(config), p.config)}
}

// run starts a script in a new container, with each given host directory mounted at /shared.
func (p *criPod) run(text string, shared ...string) *criContainer {
	p.r.Helper()
	var mounts []object
	for _, dir := range shared {
		mounts = append(mounts, object{"host_path": dir, "container_path": "/shared"})
	}
	c := p.create(object{"command": []string{"sh", "-ec", text}, "mounts": mounts})
	p.r.must("crictl", "start", c.id)
	return c
}

func (c *criContainer) sh(text string) string {
	c.r.Helper()
	return c.r.must("crictl", "exec", c.id, "sh", "-ec", text)
}

func (c *criContainer) exitCode() int {
	c.r.Helper()
	var code string
	c.r.within(10*time.Second, "the container exits", func() (exited bool) {
		code, exited = strings.CutPrefix(c.r.must("crictl", "inspect", "--output", "go-template", "--template", "{{.status.state}} {{.status.exitCode}}", c.id), "CONTAINER_EXITED ")
		return exited
	})
	return c.r.number(code)
}
