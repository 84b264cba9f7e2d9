package agentvm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/containerd/containerd/v2/core/containers"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/agentvm/agentvm/cni-plugin/subnet"
	"github.com/agentvm/agentvm/internal/api/toolbox"
	"github.com/agentvm/agentvm/internal/policy"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/stored"
	"github.com/agentvm/agentvm/internal/usage"
)

const (
	// namespace is shown for these sandboxes where a container has its containerd namespace.
	namespace = "agentvm"
	// nameAnnotation is where the runtime finds a container's name.
	nameAnnotation = "nerdctl/name"
	minMemory      = 32 << 20
	// cpuPeriod is the period of the CPU quota, in microseconds.
	cpuPeriod = 100_000
)

// Config describes a sandbox. Only Image is required.
type Config struct {
	// Image is an image's name, in any form that Docker accepts. The image's entrypoint and command are not run.
	Image string
	// Name is shown by the agentvm command, which accepts it in place of the ID. It may contain letters, digits, "_", "." and "-".
	Name string

	// Policy names a built-in policy or a file in /etc/agentvm/policies. The default is "public", which allows the internet and
	// denies the host and private networks.
	Policy string
	// Allow narrows the policy to these destinations, such as "example.com" or "*.example.com:8443". If it is nil, the policy
	// applies in full. An empty list that is not nil allows nothing.
	Allow []string
	// NoNetwork leaves the sandbox with only a loopback interface.
	NoNetwork bool

	// Env holds NAME=value pairs, which are added to the image's environment. Nothing is inherited from the program.
	Env []string
	// User is USER[:GROUP], by name or number. The default is the image's user.
	User string
	// Dir is the absolute path of the working directory, which is created if it is missing. The default is the image's.
	Dir string
	// Mounts are the host's files and directories that the sandbox can see.
	Mounts []Mount

	// CPUs limits the CPU time, as a number of cores, and Memory limits the memory, in bytes. The defaults are the node's.
	CPUs   float64
	Memory int64
	// Disk is the most bytes that the sandbox can write to its root filesystem. The default is 10 GiB.
	Disk int64

	// IdleSuspend, unless it is zero, suspends the sandbox when it has been idle for that long and no Cmd is running.
	IdleSuspend time.Duration
	// MaxLifetime, unless it is zero, stops the sandbox that long after its start.
	MaxLifetime time.Duration
	// Labels are copied to the sandbox's records in `agentvm usage`.
	Labels map[string]string
}

// Mount shares a file or directory of the host with a sandbox. Each side sees the other's changes as they happen.
type Mount struct {
	// Source is the path on the host, and Target is the absolute path in the sandbox. Start opens Source once, and follows
	// symbolic links, so Source must not lead through a directory that another sandbox can write to, or could earlier.
	Source, Target string
	ReadOnly       bool
}

// checked returns a copy that shares no memory with c.
func (c Config) checked() (_ Config, err error) {
	switch {
	case c.Image == "":
		return c, errors.New("a sandbox needs an image")
	case c.Dir != "" && !path.IsAbs(c.Dir):
		return c, fmt.Errorf("the working directory %q is not an absolute path", c.Dir)
	case c.CPUs != 0 && (c.CPUs < 0.01 || c.CPUs > settings.MaxVCPUs || math.IsNaN(c.CPUs)):
		return c, fmt.Errorf("CPUs is %g, but must be from 0.01 to %d", c.CPUs, settings.MaxVCPUs)
	case c.Memory != 0 && c.Memory < minMemory:
		return c, fmt.Errorf("a sandbox needs at least %d MiB of memory, and Memory is in bytes", minMemory>>20)
	case c.Disk < 0 || c.IdleSuspend < 0 || c.MaxLifetime < 0:
		return c, errors.New("a size or a duration is negative")
	case c.NoNetwork && len(c.Allow) > 0:
		return c, errors.New("a sandbox with NoNetwork cannot allow destinations")
	}
	if c.Name != "" {
		err = stored.Ref{Name: c.Name}.Check()
	}
	if err := errors.Join(err, checkEnv(c.Env)); err != nil {
		return c, err
	}
	c.Allow, c.Env, c.Mounts, c.Labels = slices.Clone(c.Allow), slices.Clone(c.Env), slices.Clone(c.Mounts), maps.Clone(c.Labels)
	for _, m := range c.Mounts {
		if !path.IsAbs(m.Target) || path.Clean(m.Target) == "/" {
			return c, fmt.Errorf("the mount target %q is not an absolute path below /", m.Target)
		}
	}
	return c, nil
}

// checkEnv never quotes a value, which may be a secret.
func checkEnv(env []string) error {
	for i, pair := range env {
		if strings.Index(pair, "=") < 1 || strings.Contains(pair, "\x00") {
			return fmt.Errorf("entry %d of Env is not NAME=value", i)
		}
	}
	return nil
}

// mergeEnv keeps the last value of each variable.
func mergeEnv(base, overrides []string) (merged []string) {
	for _, pair := range slices.Concat(base, overrides) {
		name, _, _ := strings.Cut(pair, "=")
		merged = append(slices.DeleteFunc(merged, func(earlier string) bool { return strings.HasPrefix(earlier, name+"=") }), pair)
	}
	return merged
}

// annotations are what a user of containerd would pass for the same sandbox.
func (c Config) annotations() map[string]string {
	all := map[string]string{settings.RootfsAnnotation: settings.BlockRoot, policy.PolicyAnnotation: cmp.Or(c.Policy, policy.Public)}
	if c.Name != "" {
		all[nameAnnotation] = c.Name
	}
	if c.NoNetwork && c.Policy == "" {
		all[policy.PolicyAnnotation] = policy.None
	}
	if c.Allow != nil {
		all[policy.AllowAnnotation] = strings.Join(c.Allow, ",")
	}
	if c.Disk > 0 {
		all[settings.DiskSizeAnnotation] = strconv.FormatInt(c.Disk, 10)
	}
	if c.IdleSuspend > 0 {
		all[settings.IdleSuspendAnnotation] = c.IdleSuspend.String()
	}
	if c.MaxLifetime > 0 {
		all[settings.MaxLifetimeAnnotation] = c.MaxLifetime.String()
	}
	for key, value := range c.Labels {
		all[usage.LabelPrefix+key] = value
	}
	return all
}

// ociSpec starts from containerd's defaults. It adds no seccomp profile, because the VM is the boundary.
func (s *Sandbox) ociSpec(ctx context.Context, isFork bool) (*specs.Spec, error) {
	c := s.config
	spec, err := oci.GenerateSpec(namespaces.WithNamespace(ctx, namespace), nil, &containers.Container{ID: s.id},
		oci.WithoutRunMount, oci.WithHostname(subnet.Hostname), oci.WithAnnotations(c.annotations()))
	if err != nil {
		return nil, err
	}
	spec.Process = toolbox.Process(c.Env, toolbox.MountPath, toolbox.Init)
	spec.Linux.CgroupsPath = "" // The runtime chooses a cgroup.
	if c.Memory > 0 {
		spec.Linux.Resources.Memory = &specs.LinuxMemory{Limit: &c.Memory}
	}
	if c.CPUs > 0 {
		spec.Linux.Resources.CPU = &specs.LinuxCPU{Quota: new(int64(math.Round(c.CPUs * cpuPeriod))), Period: new(uint64(cpuPeriod))}
	}
	spec.Mounts = append(spec.Mounts, subnet.Mount(s.bundle, "hosts"))
	if isFork {
		spec.Annotations[settings.TemplateAnnotation] = s.id
	} else {
		spec.Mounts = append(spec.Mounts, Mount{settings.LibFile(toolbox.Program), toolbox.MountPath, true}.oci())
	}
	if !c.NoNetwork {
		spec.Mounts = append(spec.Mounts, subnet.Mount(s.bundle, "resolv.conf"))
		wiring := subnet.Wiring{ID: s.id, Subnet: s.runtime.subnet.Prefix, CNIPath: settings.LibFile("")}
		spec.Hooks = wiring.Hooks(agentvmCommand(), s.runtime.node.Deadline(callTimeout))
	}
	// A mount must follow the mounts that contain it.
	for _, m := range slices.SortedStableFunc(slices.Values(s.sources.mounts(c.Mounts)), func(a, b Mount) int {
		return cmp.Compare(path.Clean(a.Target), path.Clean(b.Target))
	}) {
		spec.Mounts = append(spec.Mounts, m.oci())
	}
	return spec, nil
}

func (m Mount) oci() specs.Mount {
	options := []string{"rbind", "rw"}
	if m.ReadOnly {
		options = []string{"rbind", "ro"}
	}
	return specs.Mount{Type: "bind", Source: m.Source, Destination: path.Clean(m.Target), Options: options}
}
