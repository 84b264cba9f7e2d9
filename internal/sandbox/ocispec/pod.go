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

// Pod is a container's place in Kubernetes. Outside it, all is empty.
type Pod struct {
	// ID is that of the pod's pause container, which founds its VM.
	ID, Name, Namespace string
	// Joins is true for each of the others, and Container is its name in the pod.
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

// PodOfBundle takes a spec that cannot be read for one of no pod. Create reports that.
func PodOfBundle(bundle string) Pod {
	var spec struct{ Annotations map[string]string }
	if content, err := os.ReadFile(filepath.Join(bundle, "config.json")); err == nil {
		_ = json.Unmarshal(content, &spec)
	}
	return PodOf(spec.Annotations)
}

// PodLimits returns the sums over a pod's containers, which come with its pause container. The quota is not applied
// again, because the pod's own cgroup has it.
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
	// Docker's is only in its own record, which lies beside the files that it binds.
	for _, m := range spec.Mounts {
		if IsDockers(m.Source, id) {
			var record struct{ Name string }
			content, _ := os.ReadFile(filepath.Join(filepath.Dir(m.Source), "config.v2.json"))
			_ = json.Unmarshal(content, &record) // Without a name, the ID serves.
			return strings.TrimPrefix(record.Name, "/")
		}
	}
	return ""
}

// UsageLabels returns what a client wants in a container's usage records. A pod's author may not say whose bill it is.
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
