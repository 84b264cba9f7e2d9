// Package ocispec translates a container's OCI spec into a spec for the guest, and refuses what a VM cannot provide.
package ocispec

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/wire"
	"github.com/agentvm/agentvm/rootfs/share"
)

// Translation is a container as the host and the guest each see it.
type Translation struct {
	// Guest is the spec for the guest's OCI runtime.
	Guest *specs.Spec
	// Shares are the root, and then the bind mounts.
	Shares []share.Share
	// Netns is the path of the host network namespace to join, or empty to create a namespace.
	Netns string
	// OwnNetwork is true if the guest's spec creates a network namespace. A container in a user namespace needs that, because its
	// capabilities apply only to a network namespace that the user namespace owns.
	OwnNetwork bool
	// Subpaths are the sources that the guest must prepare.
	Subpaths []*wire.Subpath
	// RootMounts are the mount points in a root that the guest assembles. FindCovers sets them.
	RootMounts []share.Cover
	// Masked lists those of them that have files which a tmpfs or a device hides. A clone keeps such mounts, unlike bind mounts.
	Masked []string

	id    string
	peers Peers
	// rootInGuest is true if the host sees only the blocks of the root, and so cannot enforce a rule in it.
	rootInGuest bool
}

// Peers finds a container of the same pod by the PID that was reported for it.
type Peers func(pid int) (id string, ok bool)

// Load reads a bundle's spec.
func Load(bundle string) (*specs.Spec, error) {
	content, err := os.ReadFile(filepath.Join(bundle, "config.json"))
	if err != nil {
		return nil, err
	}
	var spec specs.Spec
	if err := json.Unmarshal(content, &spec); err != nil {
		return nil, fmt.Errorf("read the container's spec: %w", err)
	}
	if spec.Linux == nil || spec.Root == nil || spec.Process == nil {
		return nil, errors.New("the container's spec needs a root, a process and a linux section")
	}
	return &spec, nil
}

// Translate builds the guest's spec. It changes neither spec nor the host. peers is nil unless the container joins a pod.
func Translate(id, bundle string, spec *specs.Spec, peers Peers) (*Translation, error) {
	if err := settings.CheckAnnotations(spec.Annotations); err != nil {
		return nil, err
	}
	if err := checkAppArmor(spec.Process.ApparmorProfile); err != nil {
		return nil, err
	}
	host := spec.Linux
	switch {
	case host.Seccomp != nil && host.Seccomp.ListenerPath != "":
		return nil, errors.New("a seccomp listener is not supported: it would get descriptors of the guest's kernel")
	case len(host.NetDevices) > 0:
		return nil, errors.New("a host device cannot be given to a VM: the spec asks for network devices")
	case host.IntelRdt != nil:
		return nil, errors.New("an Intel RDT class is not supported")
	}
	t := &Translation{id: id, peers: peers, Guest: &specs.Spec{
		Version:    spec.Version,
		Process:    Process(spec.Process),
		Hostname:   spec.Hostname,
		Domainname: spec.Domainname,
		Linux: &specs.Linux{
			UIDMappings: host.UIDMappings, GIDMappings: host.GIDMappings, Sysctl: host.Sysctl, Seccomp: host.Seccomp,
			MaskedPaths: host.MaskedPaths, ReadonlyPaths: host.ReadonlyPaths, Personality: host.Personality,
			TimeOffsets: host.TimeOffsets, CgroupsPath: wire.CgroupParent + "/" + id,
		},
	}}
	if spec.Hooks != nil && len(spec.Hooks.StartContainer) > 0 {
		t.Guest.Hooks = &specs.Hooks{StartContainer: spec.Hooks.StartContainer}
	}
	resources := host.Resources
	if PodOf(spec.Annotations).ID != "" {
		resources = WithoutCPUSet(resources)
	}
	var err error
	if t.Guest.Linux.Resources, err = Resources(resources); err != nil {
		return nil, err
	}
	if err := t.addNamespaces(host.Namespaces); err != nil {
		return nil, err
	}
	if err := t.addDevices(host); err != nil {
		return nil, err
	}
	return t, t.addMounts(bundle, spec)
}

// Process returns a copy of a process's spec without the host's security labels and CPU affinity.
func Process(host *specs.Process) *specs.Process {
	guest := *host
	guest.ApparmorProfile, guest.SelinuxLabel, guest.ExecCPUAffinity = "", "", nil
	return &guest
}

// processNamespace matches the way that clients name a namespace of another container.
var processNamespace = regexp.MustCompile(`^/proc/(\d+)/ns/(\w+)$`)

// peerNamespace returns the guest's path for a namespace of another container in the pod.
func (t *Translation) peerNamespace(path string) (guestPath string, ok bool) {
	match := processNamespace.FindStringSubmatch(path)
	if match == nil || t.peers == nil {
		return "", false
	}
	pid, _ := strconv.Atoi(match[1]) // No container has the PID that an overflow gives.
	id, ok := t.peers(pid)
	return filepath.Join(wire.BundlesDir, id, wire.NamespacesLink, match[2]), ok
}

func (t *Translation) addNamespaces(host []specs.LinuxNamespace) error {
	has := func(kind specs.LinuxNamespaceType) bool {
		return slices.ContainsFunc(host, func(ns specs.LinuxNamespace) bool { return ns.Type == kind })
	}
	switch {
	case !has(specs.NetworkNamespace):
		return errors.New("the host network is not available in a VM, which has its own kernel: publish ports instead")
	case !has(specs.PIDNamespace):
		return errors.New("the host PID namespace is not available in a VM, which has its own kernel")
	case !has(specs.IPCNamespace):
		return errors.New("the host IPC namespace is not available in a VM, which has its own kernel")
	case !has(specs.UTSNamespace) || t.Guest.Hostname == "" && slices.Contains(host, specs.LinuxNamespace{Type: specs.UTSNamespace}):
		t.Guest.Hostname, _ = os.Hostname() // Under runc the container inherits the hostname. The call cannot fail on Linux.
	}
	// A cgroup namespace makes the container find its own limits at /sys/fs/cgroup, as it would on a cgroup v1 host.
	guest := []specs.LinuxNamespace{{Type: specs.MountNamespace}, {Type: specs.UTSNamespace}, {Type: specs.CgroupNamespace}}
	for _, ns := range host {
		switch path, inPeer := t.peerNamespace(ns.Path); {
		case inPeer:
			ns.Path = path
		case ns.Type == specs.NetworkNamespace && !processNamespace.MatchString(ns.Path):
			t.Netns, ns.Path = ns.Path, wire.NetnsPath
			if has(specs.UserNamespace) {
				t.OwnNetwork, ns.Path = true, ""
			}
		case ns.Type == specs.UserNamespace && len(t.Guest.Linux.UIDMappings) > 0 && !processNamespace.MatchString(ns.Path):
			ns.Path = "" // The pod's user namespace is on the host, so the guest creates another with the same mappings.
		case ns.Path != "":
			return fmt.Errorf("cannot join the %s namespace %s: a VM has its own kernel, and shares no namespace with the host or another container", ns.Type, ns.Path)
		}
		guest = append(slices.DeleteFunc(guest, func(other specs.LinuxNamespace) bool { return other.Type == ns.Type }), ns)
	}
	t.Guest.Linux.Namespaces = guest
	return nil
}
