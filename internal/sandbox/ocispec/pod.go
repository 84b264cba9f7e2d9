package ocispec

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/agentvm/agentvm/internal/sandbox/resources"
	"github.com/agentvm/agentvm/internal/usage"
)

const criPrefix = "io.kubernetes.cri."

// Pod identifies a container's Kubernetes pod. It is the zero value outside Kubernetes.
type Pod struct {
	// ID is the ID of the pod's pause container, for which the VM is started.
	ID, Name, Namespace string
	// Joins is true for every container but the pause container. Container is the container's name in the pod.
	Joins     bool
	Container string
}

// PodOf reads containerd's annotations.
func PodOf(annotations map[string]string) Pod {
	return Pod{
		ID: annotations[criPrefix+"sandbox-id"], Name: annotations[criPrefix+"sandbox-name"], Namespace: annotations[criPrefix+"sandbox-namespace"],
		Joins: annotations[criPrefix+"container-type"] == "container", Container: annotations[criPrefix+"container-name"],
	}
}

// PodOfBundle returns the pod of a bundle's container. An unreadable spec gives the zero Pod, and Create reports the error.
func PodOfBundle(bundle string) Pod {
	var spec struct{ Annotations map[string]string }
	if content, err := os.ReadFile(filepath.Join(bundle, "config.json")); err == nil {
		_ = json.Unmarshal(content, &spec)
	}
	return PodOf(spec.Annotations)
}

// PodLimits returns the summed limits of a pod's containers, from the pause container's annotations. The CPU quota is left out,
// because the pod's cgroup already enforces it.
func PodLimits(annotations map[string]string) resources.Limits {
	number := func(name string) int64 {
		n, _ := strconv.ParseInt(annotations[criPrefix+"sandbox-"+name], 10, 64) // Zero means no limit.
		return max(n, 0)
	}
	shares := uint64(number("cpu-shares"))
	return resources.Limits{
		Pod: true, Memory: number("memory"), CPU: &specs.LinuxCPU{Shares: unlessZero(&shares)},
		CPUs: quotaCPUs(&specs.LinuxCPU{Quota: new(number("cpu-quota")), Period: new(uint64(number("cpu-period")))}),
	}
}

// IsDockers reports whether a file is one that Docker keeps for a container.
func IsDockers(path, id string) bool { return strings.HasSuffix(filepath.Dir(path), "/containers/"+id) }

// Name returns what the client calls a container, or its pod.
func Name(id string, spec *specs.Spec) string {
	for _, key := range []string{"nerdctl/name", criPrefix + "sandbox-name"} {
		if name := spec.Annotations[key]; name != "" {
			return name
		}
	}
	// Docker stores the name only in its container record, next to the files that it bind-mounts.
	for _, m := range spec.Mounts {
		if IsDockers(m.Source, id) {
			var record struct{ Name string }
			content, _ := os.ReadFile(filepath.Join(filepath.Dir(m.Source), "config.v2.json"))
			_ = json.Unmarshal(content, &record) // Without a name, callers show the ID.
			return strings.TrimPrefix(record.Name, "/")
		}
	}
	return ""
}

// UsageLabels returns the labels for a container's usage records. Pods get none, so a pod's author cannot choose who is billed.
func UsageLabels(annotations map[string]string) (labels map[string]string) {
	for key, value := range annotations {
		if name, ok := strings.CutPrefix(key, usage.LabelPrefix); ok && PodOf(annotations).ID == "" {
			if labels == nil {
				labels = map[string]string{}
			}
			labels[name] = value
		}
	}
	return labels
}
