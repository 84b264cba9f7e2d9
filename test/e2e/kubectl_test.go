//go:build e2e

package e2e

import (
	"cmp"
	"encoding/json"
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"go.yaml.in/yaml/v3"
)

const idlePod = "containers: [{name: main}]"

var firstKubePod sync.Once

// needsCluster lets the first pods create permanent state, such as the cgroups of their QoS classes, before the leak check.
func needsCluster(t *testing.T) {
	if kubeMode != "kube" {
		t.Skip("this needs a cluster: run it under `test/with-env --kube`")
	}
	firstKubePod.Do(func() {
		r := &rig{T: t, ctx: t.Context(), runtime: runc}
		bestEffort, burstable := r.pod(idlePod), r.pod("containers: [{name: main, resources: {requests: {cpu: 1m}}}]")
		r.must("kubectl", "delete", "pod", bestEffort.ready().name, burstable.ready().name)
		lastClean = nil
	})
}

// parse reads YAML that is nested with spaces, ignoring the tabs that indent it in the Go source.
func (r *rig) parse(text string) (document object) {
	r.Helper()
	r.check(yaml.Unmarshal([]byte(strings.ReplaceAll(text, "\t", "")), &document))
	return document
}

// apply makes or replaces objects of the core group until the test ends.
func (r *rig) apply(documents ...object) {
	r.Helper()
	for _, document := range documents {
		document["apiVersion"] = "v1"
	}
	file := r.jsonFile(object{"apiVersion": "v1", "kind": "List", "items": documents})
	r.undo("kubectl", "delete", "--timeout", limit(20*time.Second).String(), "--filename", file)
	r.must("kubectl", "apply", "--validate=false", "--filename", file)
}

// pod is a pod that the cluster runs.
type pod struct {
	r    *rig
	name string
}

// pod submits a pod's spec, with annotations as KEY=VALUE. Its label "app" is its name. A container's image is
// busybox unless it names another. In place of a command it has a "script" for sh, or else it sleeps.
func (r *rig) pod(text string, annotations ...string) *pod {
	r.Helper()
	p, spec, notes := &pod{r, newID()}, r.parse(text), object{}
	for _, annotation := range annotations {
		key, value, _ := strings.Cut(annotation, "=")
		notes[key] = value
	}
	spec["terminationGracePeriodSeconds"] = 1
	if r.runtime == agentvm {
		spec["runtimeClassName"] = "agentvm"
	}
	for _, kind := range []string{"initContainers", "containers"} {
		containers, _ := spec[kind].([]any)
		for _, each := range containers {
			c := each.(object)
			image, _ := c["image"].(string)
			text, _ := c["script"].(string)
			delete(c, "script")
			c["image"], c["imagePullPolicy"] = cmp.Or(image, busybox), "Never"
			// The kubelet turns $$ into $.
			c["command"] = []string{"sh", "-ec", strings.ReplaceAll(cmp.Or(text, "exec sleep 10000"), "$", "$$")}
		}
	}
	r.apply(object{"kind": "Pod", "metadata": object{"name": p.name, "labels": object{"app": p.name}, "annotations": notes}, "spec": spec})
	r.Cleanup(func() {
		if r.Failed() {
			output, _ := exec.Command("sh", "-c", `kubectl events --for pod/$0; kubectl logs --all-containers --prefix --tail 10 $0`, p.name).CombinedOutput()
			r.Logf("%s", output)
		}
	})
	return p
}

// ready waits until every container runs and has passed its probes.
func (p *pod) ready() *pod {
	p.r.Helper()
	p.r.must("kubectl", "wait", "--for", "condition=Ready", "--timeout", limit(20*time.Second).String(), "pod/"+p.name)
	return p
}

// until polls slowly for a condition that is costly to check, and that the kubelet takes a while to meet.
func (p *pod) until(what string, met func() bool) {
	p.r.Helper()
	p.r.within(20*time.Second, what, func() bool {
		if met() {
			return true
		}
		time.Sleep(300 * time.Millisecond)
		return false
	})
}

func (p *pod) field(path string) string {
	p.r.Helper()
	return p.r.must("kubectl", "get", "pod", p.name, "--output", "jsonpath={"+path+"}")
}

type containerStatus struct {
	Name             string
	Ready            bool
	RestartCount     int
	State, LastState struct {
		Running    *struct{}
		Terminated *termination
	}
}

type termination struct {
	ExitCode        int
	Reason, Message string
}

// ended returns the container's last termination, or nil.
func (s containerStatus) ended() *termination {
	return cmp.Or(s.State.Terminated, s.LastState.Terminated)
}

func (p *pod) status(container string) containerStatus {
	p.r.Helper()
	var all struct{ InitContainerStatuses, ContainerStatuses, EphemeralContainerStatuses []containerStatus }
	p.r.check(json.Unmarshal([]byte(p.field(".status")), &all))
	for _, status := range slices.Concat(all.InitContainerStatuses, all.ContainerStatuses, all.EphemeralContainerStatuses) {
		if status.Name == container {
			return status
		}
	}
	return containerStatus{}
}

func (p *pod) sh(container, text string) string {
	p.r.Helper()
	return p.r.must("kubectl", "exec", p.name, "--container", container, "--", "sh", "-ec", text)
}

func (p *pod) log(container string) string {
	p.r.Helper()
	return p.r.must("kubectl", "logs", p.name, "--container", container)
}

// onNode returns the path on the node of one of the pod's volumes.
func (p *pod) onNode(kind, volume string) string {
	p.r.Helper()
	return fmt.Sprintf("/var/lib/kubelet/pods/%s/volumes/kubernetes.io~%s/%s", p.field(".metadata.uid"), kind, volume)
}

// refused waits until the pod's events say why it has no sandbox.
func (p *pod) refused(reason string) {
	p.r.Helper()
	p.until("an event says "+reason, func() bool { return strings.Contains(p.r.must("kubectl", "events", "--for", "pod/"+p.name), reason) })
	p.r.equal("the pod's phase", p.field(".status.phase"), "Pending")
}
