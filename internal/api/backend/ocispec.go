package backend

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/containerd/containerd/v2/core/containers"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/agentvm/agentvm/internal/api/toolbox"
	"github.com/agentvm/agentvm/internal/policy"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/usage"
)

const (
	hostname = "sandbox"
	// boundSteward is in /dev, which is a tmpfs, so that nothing is made in the image.
	boundSteward = "/dev/agentvm-steward"
	stateDir     = "/run/agentvm-steward"

	// The runtime shows this annotation as the container's name, and keeps it in a template as its source. So a
	// template tells that it has a steward, and the name of its image.
	titleAnnotation = "nerdctl/name"
	titlePrefix     = "sandbox:"

	defaultPath = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
)

// capabilities are those that Docker gives.
var capabilities = []string{
	"CAP_AUDIT_WRITE", "CAP_CHOWN", "CAP_DAC_OVERRIDE", "CAP_FOWNER", "CAP_FSETID", "CAP_KILL", "CAP_MKNOD",
	"CAP_NET_BIND_SERVICE", "CAP_NET_RAW", "CAP_SETFCAP", "CAP_SETGID", "CAP_SETPCAP", "CAP_SETUID", "CAP_SYS_CHROOT",
}

// process is the steward, as root. env is the image's.
func process(env []string, args ...string) *specs.Process {
	if !slices.ContainsFunc(env, func(pair string) bool { return strings.HasPrefix(pair, "PATH=") }) {
		env = append(slices.Clone(env), defaultPath)
	}
	return &specs.Process{
		Args: args, Env: env, Cwd: "/",
		Capabilities: &specs.LinuxCapabilities{Bounding: capabilities, Permitted: capabilities, Effective: capabilities},
		Rlimits:      []specs.POSIXRlimit{{Type: "RLIMIT_NOFILE", Soft: 65536, Hard: 65536}},
	}
}

func processOf(c containers.Container) (*specs.Process, error) {
	var spec struct{ Process specs.Process }
	if err := json.Unmarshal(c.Spec.GetValue(), &spec); err != nil {
		return nil, fmt.Errorf("read the spec of %s: %w", c.ID, err)
	}
	return &spec.Process, nil
}

// ociSpec has no seccomp profile: the VM is the boundary, and a browser needs namespaces for its own sandbox.
func (s *service) ociSpec(ctx context.Context, p plan) (*specs.Spec, error) {
	spec, err := oci.GenerateSpec(namespaces.WithNamespace(ctx, s.Namespace), s.client, &containers.Container{ID: p.ID},
		oci.WithoutRunMount, oci.WithHostname(hostname), oci.WithAnnotations(p.annotations()))
	if err != nil {
		return nil, err
	}
	spec.Process = process(p.env, boundSteward, toolbox.Init)
	if p.Memory > 0 {
		spec.Linux.Resources.Memory = &specs.LinuxMemory{Limit: &p.Memory}
	}
	bind := func(source, target string) {
		spec.Mounts = append(spec.Mounts, specs.Mount{Type: "bind", Source: source, Destination: target, Options: []string{"bind", "ro"}})
	}
	bind(filepath.Join(s.dirOf(p.ID), "hosts"), "/etc/hosts")
	if p.template == "" {
		program := filepath.Join(s.libDir(), "agentvm-steward")
		if _, err := os.Stat(program); err != nil {
			return nil, fmt.Errorf("the steward is not installed: %w", err)
		}
		bind(program, boundSteward)
	}
	if !p.Network.Disabled {
		bind(filepath.Join(s.dirOf(p.ID), "resolv.conf"), "/etc/resolv.conf")
		spec.Hooks = s.hooks(p.box)
	}
	return spec, nil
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
