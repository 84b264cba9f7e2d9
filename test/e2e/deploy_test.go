//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
	"time"
)

// TestKubeDeploy starts from a node without agentvm, and exercises everything that the DaemonSet does.
func TestKubeDeploy(t *testing.T) {
	needsCluster(t)
	// The kubelet creates a permanent parent cgroup for its first pod with a resource request, so create that before the leak
	// check.
	warm := &rig{T: t, ctx: t.Context(), runtime: runc}
	warm.must("kubectl", "delete", "pod", warm.pod("containers: [{name: main, resources: {requests: {cpu: 1m}}}]").ready().name)
	lastClean = nil
	r := onAgentvm(t)
	// This test waits for the kubelet, and so needs longer than the usual deadline.
	r.ctx = t.Context()
	kubectl := func(args ...string) string {
		t.Helper()
		return r.must(append([]string{"kubectl", "--namespace", "agentvm-system"}, args...)...)
	}
	await := func(what string, met func() bool) {
		t.Helper()
		r.within(30*time.Second, what, func() bool { time.Sleep(500 * time.Millisecond); return met() })
	}
	ofNode := func(path string) string {
		return kubectl("get", "node", "node", "--output", "jsonpath={.metadata."+path+"}")
	}
	const label, status = `labels.io\.agentvm\.ready`, `annotations.io\.agentvm\.status`
	logs := func() string {
		return r.try("kubectl", "--namespace", "agentvm-system", "logs", "--selector", "app.kubernetes.io/name=agentvm", "--tail=-1").stdout
	}
	file := func(name, content string) string { return r.write(r.TempDir()+"/"+name, content) }

	// A real node has a default route, through which its connections reach the rules for Services.
	r.must("ip", "route", "add", "10.96.0.1", "dev", "lo", "src", "10.250.0.1")
	r.undo("ip", "route", "delete", "10.96.0.1")
	kubectl("label", "node", "node", "io.agentvm.ready-")
	r.undo("kubectl", "label", "--overwrite", "node", "node", "io.agentvm.ready=true")
	r.bareNode()
	config := regexp.MustCompile(`(?m)^\[.*runtimes\.agentvm\]\n(\w.*\n)*`).ReplaceAllString(read(containerdConfig), "")
	r.write(containerdConfig, config)
	r.must("sed", "-i", "/^cluster_cidrs/d", "/etc/agentvm/config.toml")
	r.must("restart-containerd")
	// The environment has no systemd. A stand-in records the requested restarts, and the test performs them.
	asked := r.TempDir() + "/asked"
	r.write("/usr/local/sbin/systemctl", fmt.Sprintf("#!/bin/sh\necho \"$*\" >%s\nwhile [ -e %[1]s ]; do sleep 0.2; done\n", asked))
	restartWhenAsked := func() {
		t.Helper()
		await("a restart is asked for", func() bool { return read(asked) == "try-restart containerd.service\n" })
		r.must("restart-containerd")
		r.check(os.Remove(asked))
	}

	r.must("ctr", "--namespace", "k8s.io", "images", "import", "--local", r.dist("image"))
	class := r.parse(r.must("kubectl", "get", "runtimeclass", "agentvm", "--output", "yaml"))
	class["metadata"] = object{"name": "agentvm"}
	r.undo("kubectl", "create", "--validate=false", "--filename", r.jsonFile(class))
	r.undo("kubectl", "delete", "--timeout", limit(30*time.Second).String(), "--kustomize", inCheckout("deploy"))
	r.must("kubectl", "apply", "--kustomize", inCheckout("deploy"))
	t.Cleanup(func() {
		if t.Failed() {
			output, _ := exec.Command("sh", "-c", "kubectl -n agentvm-system events; kubectl -n agentvm-system logs daemonset/agentvm").CombinedOutput()
			t.Logf("%s", output)
		}
	})
	const policy = "version: 1\nallow: [a.test]\nnamespaces: [default]\n"
	kubectl("create", "configmap", "agentvm-policies", "--from-file", file("team.yaml", policy))
	kubectl("create", "secret", "generic", "agentvm-secrets", "--from-file", file("key", "real"))
	await("the RuntimeClass is in force", func() bool {
		return strings.Contains(r.must("kubectl", "run", "trial", "--image", busybox, "--dry-run=server", "--output", "yaml",
			"--overrides", `{"spec": {"runtimeClassName": "agentvm"}}`), "io.agentvm.ready")
	})
	p := r.pod(idlePod, "io.agentvm.policy=team")
	await("the pod waits for a node", func() bool { return p.field(".status.conditions[0].reason") == "Unschedulable" })

	restartWhenAsked()
	await("the node is labelled", func() bool { return ofNode(label) == "true" })
	r.contains("the list of nodes", kubectl("get", "nodes", "-L", "io.agentvm.ready"), " true")
	r.contains("the settings", read("/etc/agentvm/config.toml"), "cluster_cidrs = ['10.96.0.0/16', '10.244.0.0/24']")
	await("the files arrive", func() bool {
		return read("/etc/agentvm/policies/team.yaml") == policy && read("/etc/agentvm/secrets/key") == "real"
	})
	await("the pod runs", func() bool { return p.field(".status.phase") == "Running" })
	r.contains("the pod's overhead", p.field(".spec.overhead"), "memory")
	r.contains("the pod's shim", link(proc(findProcess("serve"), "exe")), "/usr/local/lib/agentvm/releases/")
	p.sh("main", "nslookup -type=a denied.test. || true")
	await("the denial is printed", func() bool { return strings.Contains(logs(), `"target":"denied.test","verdict":"deny"`) })

	kubectl("patch", "configmap", "agentvm-policies", "--patch", `{"data": {"team.yaml": "version: 1\nalow: []\n"}}`)
	await("the bad policy is reported", func() bool { return strings.Contains(ofNode(status), "team.yaml") })
	r.equal("the policy", read("/etc/agentvm/policies/team.yaml"), policy)

	// No pod is scheduled on this node, because it has no operating system label.
	r.apply(object{"kind": "Node", "metadata": object{"name": "other"}})
	token := kubectl("create", "token", "agentvm", "--bound-object-kind", "Pod", "--bound-object-name",
		kubectl("get", "pods", "--output", "jsonpath={.items[0].metadata.name}"))
	for _, c := range []struct{ node, patch, want string }{
		{"node", `{"metadata": {"labels": {"io.agentvm.ready": "no"}}}`, "patched"},
		{"other", `{"metadata": {"labels": {"io.agentvm.ready": "no"}}}`, "only the node that its pod is on"},
		{"node", `{"metadata": {"labels": {"zone": "a"}}}`, "only its own label"},
		{"node", `{"metadata": {"labels": {"kubernetes.io/os": null}}}`, "only its own label"},
		{"node", `{"metadata": {"annotations": {"note": "a"}}}`, "only its own label"},
		{"node", `{"spec": {"unschedulable": true}}`, "only its own label"},
	} {
		got := r.try("kubectl", "--token", token, "patch", "node", c.node, "--dry-run=server", "--type", "merge", "--patch", c.patch)
		r.contains(c.patch, got.stdout+got.stderr, c.want)
	}

	r.contains("reading the Secret", r.try("kubectl", "--token", token, "--namespace", "agentvm-system", "get", "secrets").stderr, "Forbidden")

	kubectl("set", "env", "daemonset/agentvm", "UNINSTALL=true")
	await("the uninstall waits for the pod", func() bool { return strings.Contains(logs(), "sandboxes are running") })
	r.equal("the label", ofNode(label), "")
	r.must("kubectl", "delete", "pod", p.name)
	restartWhenAsked()
	await("the uninstall ends", func() bool { return ofNode(status) == "" })
	r.equal("containerd's configuration", read(containerdConfig), config)
	r.equal("what is left of the files", read("/etc/agentvm/secrets/key")+link("/usr/local/bin/agentvm"), "")
}
