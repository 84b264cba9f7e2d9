package ocispec

import (
	"errors"
	"fmt"
	"slices"

	"github.com/containerd/log"
	"github.com/opencontainers/runtime-spec/specs-go"
)

// defaultAppArmorProfiles are the profiles that clients apply by default. They protect the host's kernel, as the VM does.
var defaultAppArmorProfiles = []string{"", "unconfined", "docker-default", "nerdctl-default", "cri-containerd.apparmor.d", "default"}

// checkAppArmor refuses a custom profile, because nothing would enforce its rules.
func checkAppArmor(profile string) error {
	if slices.Contains(defaultAppArmorProfiles, profile) {
		return nil
	}
	return fmt.Errorf("the AppArmor profile %q cannot be applied in a VM, which has its own kernel: remove it, and restrict the container with a policy", profile)
}

// checkResources refuses the settings that neither the guest nor the host would apply. Limits on swap and RDMA are always met,
// because the guest has neither. A limit of zero huge pages is accepted, because kubelet sets it on every container.
func checkResources(r *specs.LinuxResources) error {
	switch {
	case slices.ContainsFunc(r.HugepageLimits, func(l specs.LinuxHugepageLimit) bool { return l.Limit > 0 }):
		return errors.New("huge pages cannot be reserved for a VM: remove the limit on them")
	case r.CPU != nil && unlessZero(r.CPU.RealtimeRuntime) != nil:
		return errors.New("a real-time CPU budget is not supported: the host schedules a VM as an ordinary process")
	case r.Network != nil && (r.Network.ClassID != nil && *r.Network.ClassID != 0 || len(r.Network.Priorities) > 0):
		return errors.New("a network class or priority is not supported: a VM's packets come from no socket of the host")
	case r.Memory != nil && r.Memory.DisableOOMKiller != nil && *r.Memory.DisableOOMKiller:
		return errors.New("the out-of-memory killer cannot be disabled: the guest has cgroup v2, which has no such setting")
	}
	return nil
}

// propagates matches the options that ask for mounts to propagate, which they cannot do from one kernel to another.
func propagates(option string) bool {
	return slices.Contains([]string{"shared", "rshared", "slave", "rslave"}, option)
}

// checkPropagation refuses a bind mount with shared propagation. Slave propagation only gets a warning, because Docker adds rslave
// unasked to a bind mount that overlaps its data directory. As under runc, the last propagation option decides.
func (t *Translation) checkPropagation(m specs.Mount) error {
	for _, option := range slices.Backward(m.Options) {
		switch option {
		case "shared", "rshared":
			return fmt.Errorf("the mount at %s cannot have %s propagation (Bidirectional in Kubernetes): "+
				"a VM has its own kernel, so its mounts never reach the host: remove the option", m.Destination, option)
		case "slave", "rslave":
			log.L.Warnf("the mount at %s in the container %s has %s propagation (HostToContainer in Kubernetes), which is not "+
				"applied: the container will not see what the host mounts or unmounts there later", m.Destination, t.id, option)
			return nil
		case "private", "rprivate", "unbindable", "runbindable":
			return nil
		}
	}
	return nil
}
