package containerd

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/containerd/containerd/v2/core/containers"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/containerd/typeurl/v2"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/agentvm/agentvm/cni-plugin/subnet"
	"github.com/agentvm/agentvm/internal/api/toolbox"
	"github.com/agentvm/agentvm/internal/policy"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/usage"
)

// The runtime shows this annotation as the container's name, and stores it in a template as its source. The prefix therefore
// proves that a template contains the toolbox, and the rest names the template's image.
const titleAnnotation, titlePrefix = "nerdctl/name", "sandbox:"

// ociSpec sets no seccomp profile: the VM is the security boundary, and a browser needs namespaces for its internal sandbox.
func (s *service) ociSpec(ctx context.Context, p plan) (typeurl.Any, error) {
	spec, err := oci.GenerateSpec(namespaces.WithNamespace(ctx, s.Namespace), s.client, &containers.Container{ID: p.ID},
		oci.WithoutRunMount, oci.WithHostname(subnet.Hostname), oci.WithAnnotations(p.annotations()))
	if err != nil {
		return nil, err
	}
	spec.Process = toolbox.Process(p.env, toolbox.MountPath, toolbox.Init)
	if p.Memory > 0 {
		spec.Linux.Resources.Memory = &specs.LinuxMemory{Limit: &p.Memory}
	}
	spec.Mounts = append(spec.Mounts, subnet.Mount(s.dirOf(p.ID), "hosts"))
	if p.template == "" {
		program := filepath.Join(s.libDir(), toolbox.Program)
		if _, err := os.Stat(program); err != nil {
			return nil, fmt.Errorf("the toolbox is not installed: %w", err)
		}
		spec.Mounts = append(spec.Mounts, specs.Mount{Type: "bind", Source: program, Destination: toolbox.MountPath, Options: []string{"bind", "ro"}})
	}
	if !p.Network.Disabled {
		spec.Mounts = append(spec.Mounts, subnet.Mount(s.dirOf(p.ID), "resolv.conf"))
		wiring := s.wiring(p.ID)
		wiring.Policies = operatorPolicies(p.Network)
		spec.Hooks = wiring.Hooks(s.Program, s.node.Deadline(callDeadline))
	}
	return typeurl.MarshalAny(spec)
}

func (s *service) wiring(id string) subnet.Wiring {
	return subnet.Wiring{ID: id, Subnet: s.subnet.Prefix, CNIPath: s.CNIPath, Files: []string{s.policyFile(id)}}
}

func (p plan) annotations() map[string]string {
	all := map[string]string{
		titleAnnotation: titlePrefix + p.Image, usage.LabelPrefix + "token": p.Owner,
		settings.RootfsAnnotation: settings.BlockRoot, policy.PolicyAnnotation: p.ID,
	}
	if p.template != "" {
		all[settings.TemplateAnnotation] = p.template
	} else if p.Disk > 0 && !p.restart {
		all[settings.DiskSizeAnnotation] = strconv.FormatInt(p.Disk, 10)
	}
	lifetime := p.MaxLifetime
	if left, limited := p.lifetimeLeft(); limited && p.restart {
		lifetime = max(left, time.Second)
	}
	for key, d := range map[string]time.Duration{settings.IdleSuspendAnnotation: p.IdleSuspend, settings.MaxLifetimeAnnotation: lifetime} {
		if d > 0 {
			all[key] = d.String()
		}
	}
	if p.Network.Disabled {
		all[policy.PolicyAnnotation] = policy.None
	} else if len(p.Network.AllowedDomains) > 0 {
		all[policy.AllowAnnotation] = strings.Join(p.Network.AllowedDomains, ",")
	}
	return all
}
