package ocispec

import (
	"fmt"
	"os"
	"slices"

	"github.com/opencontainers/runtime-spec/specs-go"
)

func charDevice(path string, major, minor int64) specs.LinuxDevice {
	return specs.LinuxDevice{Path: path, Type: "c", Major: major, Minor: minor, FileMode: new(os.FileMode(0o666))}
}

var (
	// basicDevices are in every container.
	basicDevices = []specs.LinuxDevice{
		charDevice("/dev/null", 1, 3), charDevice("/dev/zero", 1, 5), charDevice("/dev/full", 1, 7),
		charDevice("/dev/random", 1, 8), charDevice("/dev/urandom", 1, 9), charDevice("/dev/tty", 5, 0),
	}
	// kernelDevices are kernel services and not hardware, so the guest's devices can replace the host's.
	kernelDevices = []specs.LinuxDevice{
		charDevice("/dev/fuse", 10, 229), charDevice("/dev/net/tun", 10, 200), charDevice("/dev/kmsg", 1, 11),
	}
)

// guestDevice returns the guest's path for a character device that exists in the guest too.
func guestDevice(major, minor int64) (path string, ok bool) {
	for _, d := range slices.Concat(basicDevices, kernelDevices) {
		if d.Major == major && d.Minor == minor {
			return d.Path, true
		}
	}
	return "", false
}

func refuseDevice(path string) error {
	return fmt.Errorf("the host device %s cannot be given to a VM, which has its own kernel", path)
}

func (t *Translation) addDevices(host *specs.Linux) error {
	guest := t.Guest.Linux
	if host.Resources != nil {
		guest.Resources.Devices = host.Resources.Devices
	}
	// A privileged container's spec lists every device of the host.
	if slices.ContainsFunc(guest.Resources.Devices, func(rule specs.LinuxDeviceCgroup) bool {
		return rule.Allow && (rule.Type == "" || rule.Type == "a") && rule.Major == nil && rule.Minor == nil
	}) {
		guest.Devices = kernelDevices
		return nil
	}
	for _, d := range host.Devices {
		if _, ok := guestDevice(d.Major, d.Minor); d.Type != "p" && (d.Type != "c" || !ok) {
			return refuseDevice(d.Path)
		}
	}
	guest.Devices = host.Devices
	return nil
}
