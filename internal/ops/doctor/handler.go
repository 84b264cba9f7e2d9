package doctor

import (
	"context"
	"fmt"
	"os"
	"strings"

	"github.com/agentvm/agentvm/internal/ops/install"
	"github.com/agentvm/agentvm/internal/settings"
)

// HandlerCheck names the check that the runtime is registered with the node's daemons.
const HandlerCheck = "handler"

func checkHandler(context.Context, settings.Node) Result {
	self, _ := os.Executable() // If the path is unknown, the usual prefixes are searched.
	handlers, err := install.FindHandlers(install.Options{Prefix: install.PrefixOf(self)})
	if err != nil {
		return failure(err, "correct that file")
	}
	return judgeHandlers(handlers)
}

// judgeHandlers fails only on a Kubernetes node. Elsewhere a missing handler is a warning, as clients can name the shim directly.
func judgeHandlers(h install.Handlers) Result {
	daemons, missing := h.CRI, fail
	switch {
	case h.OtherRuntime != "":
		return fail("the kubelet uses "+h.OtherRuntime+", and agentvm runs only under containerd", "give the kubelet containerd")
	case h.Kubernetes && len(daemons) == 0:
		return fail("a kubelet runs, but no containerd that serves CRI", "give the kubelet a containerd, with cri taken out of its disabled_plugins")
	case !h.Kubernetes && !h.Containerd && len(h.Docker) == 0:
		return warn("neither containerd nor Docker is running", "start one of them")
	case !h.Kubernetes:
		daemons, missing = append(daemons, h.Docker...), warn
	}
	result := ok("containerd's clients name the shim, and need no handler")
	var configs []string
	for _, d := range daemons {
		if !d.Registered {
			return missing(fmt.Sprintf("%s reads %s, which lacks the runtime agentvm", d.Name, d.Config),
				"run `agentvm install`, with --containerd-config or --docker-config if that file is in an unusual place")
		}
		configs = append(configs, d.Config)
		if d.Restart != "" {
			result = warn(d.Name+" has not restarted since the runtime was registered", "run `"+d.Restart+"`")
		}
	}
	if result.Status == OK && len(configs) > 0 {
		return ok("registered in " + strings.Join(configs, ", "))
	}
	return result
}
