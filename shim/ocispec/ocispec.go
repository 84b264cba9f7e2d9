// Package ocispec turns a container's OCI spec into the guest's, and refuses what a VM cannot give.
package ocispec

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"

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
	// Netns is the host's network namespace to use, or empty for a new one.
	Netns string
}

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

// Translate leaves spec as it is, and only reads the host.
func Translate(id, bundle string, spec *specs.Spec) (*Translation, error) {
	if err := settings.CheckAnnotations(spec.Annotations); err != nil {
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
	t := &Translation{Guest: &specs.Spec{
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
	var err error
	if t.Guest.Linux.Resources, err = Resources(host.Resources); err != nil {
		return nil, err
	}
	if err := t.addNamespaces(host.Namespaces); err != nil {
		return nil, err
	}
	if err := t.addDevices(host); err != nil {
		return nil, err
	}
	return t, t.addMounts(id, bundle, spec)
}

// Process returns a copy without what belongs to the host's security modules and CPUs.
func Process(host *specs.Process) *specs.Process {
	guest := *host
	guest.ApparmorProfile, guest.SelinuxLabel, guest.ExecCPUAffinity = "", "", nil
	return &guest
}

// processNetns matches the way that clients name the network of another container.
var processNetns = regexp.MustCompile(`^/proc/\d+/ns/net$`)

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
	case !has(specs.UTSNamespace) || t.Guest.Hostname == "":
		t.Guest.Hostname, _ = os.Hostname() // It would inherit this under runc. Linux always has one.
	}
	// A cgroup namespace makes the container find its own limits at /sys/fs/cgroup, as it would on a cgroup v1 host.
	guest := []specs.LinuxNamespace{{Type: specs.MountNamespace}, {Type: specs.UTSNamespace}, {Type: specs.CgroupNamespace}}
	for _, ns := range host {
		switch {
		case ns.Type == specs.NetworkNamespace && !processNetns.MatchString(ns.Path):
			t.Netns, ns.Path = ns.Path, wire.NetnsPath
		case ns.Path != "":
			return fmt.Errorf("cannot join the %s namespace %s: a VM has its own kernel, and shares no namespace with the host or another container", ns.Type, ns.Path)
		}
		if !slices.Contains(guest, ns) {
			guest = append(guest, ns)
		}
	}
	t.Guest.Linux.Namespaces = guest
	return nil
}
