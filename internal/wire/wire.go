// Package wire is the protocol between the host and the agent in the guest: the control calls, and the names
// that both sides must agree on. Byte streams are in package stream.
package wire

import (
	"encoding/binary"
	"io"
	"strconv"
)

//go:generate sh -c "protoc --plugin=protoc-gen-go=$(go tool -n protoc-gen-go) --plugin=protoc-gen-go-ttrpc=$(go tool -n protoc-gen-go-ttrpc) -Iagentvm/v1=. --go_out=module=github.com/agentvm/agentvm:../.. --go-ttrpc_out=module=github.com/agentvm/agentvm:../.. agentvm/v1/agent.proto"

const (
	// Version is stored with each snapshot of a workload, because the snapshot contains the agent that it booted with. A release
	// must keep speaking every version that an earlier release has stored.
	Version = 1

	// VsockPort is where the agent listens, in a guest that has vsock.
	VsockPort = 1024

	// SerialLinkEnv is set to 1 on the kernel's command line in a guest that has a virtio-serial port instead.
	SerialLinkEnv = "AGENTVM_SERIAL_LINK"

	// SharesDir is where the guest mounts the file server. Each share is an entry in it.
	SharesDir = "/run/shares"

	// ImagesDir is where the guest mounts the images of native roots. Each image is an entry in it.
	ImagesDir = "/run/images"

	// VolumesDir contains the volumes that are stored in the guest's memory.
	VolumesDir = "/run/volumes"

	// DisksDir contains the mount point of each slot's disk, named by the slot's number.
	DisksDir = "/run/disks"
	// VolumeData is the directory on a block volume that containers see, so that they do not see lost+found.
	VolumeData = "data"
	// TreesOnDisk is the directory on a writable disk that contains the volumes that are written back.
	TreesOnDisk = "volumes"
	// RootsDir contains the mount point of each native or block root, named by its container's ID.
	RootsDir = "/run/roots"

	// GenerationFile exists in a clone and in a restored container, and holds a different value in each.
	GenerationFile = "/dev/agentvm-generation"

	// BundlesDir contains the OCI bundle of each container, named by its ID.
	BundlesDir = "/run/bundles"
	// NamespacesLink is the symbolic link in a bundle that leads to the container's /proc/PID/ns.
	NamespacesLink = "ns"

	// CurrentVersion is kubelet's name for the symbolic link that leads to a mirrored volume's current files.
	CurrentVersion = "..data"

	// NetnsPath is the guest's network namespace for workloads.
	NetnsPath = "/run/netns"

	// CgroupParent is the guest's cgroup that contains each container's cgroup, named by the container's ID.
	CgroupParent = "/containers"
)

// Slots is how many disks a VM can have: all the devices that Firecracker has left.
const Slots = 14

// A VM that comes with a root disk has only RootSlots slots, which start at RootSlot. The first holds that disk.
const (
	RootSlot  = Slots / 2
	RootSlots = 2
)

// MaxDirty bounds the dirty pages of a guest with disks, because the guest's exit waits until they are written.
const MaxDirty = 128 << 20

// IsWritableSlot reports whether a slot is in the writable half. A VMM cannot change a slot's mode after the boot.
func IsWritableSlot(slot int) bool { return slot >= Slots/2 }

// SlotName is the serial number of a slot's device, if the VMM can set serial numbers. Otherwise the devices are in order.
func SlotName(slot int) string { return "slot" + strconv.Itoa(slot) }

// DiskPath is where the guest mounts a slot's disk.
func DiskPath(slot int) string { return DisksDir + "/" + strconv.Itoa(slot) }

// A connection to the agent starts with the number of the channel that it carries.
const (
	// ControlChannel carries ttrpc.
	ControlChannel uint32 = iota
	// FilesChannel is the stream of FUSE messages.
	FilesChannel
	// ImagesChannel is the stream of FUSE messages for ImagesDir.
	ImagesChannel
	// TreesChannel carries the write-back.
	TreesChannel
	// FirstStdioChannel is the lowest number that the host may give to a process's stream.
	FirstStdioChannel uint32 = 16
)

// WriteChannel sends the channel number that starts a connection.
func WriteChannel(w io.Writer, channel uint32) error {
	return binary.Write(w, binary.BigEndian, channel)
}

// ReadChannel reads the channel number that starts a connection.
func ReadChannel(r io.Reader) (channel uint32, err error) {
	err = binary.Read(r, binary.BigEndian, &channel)
	return channel, err
}
