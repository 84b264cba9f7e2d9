// Package wire is the protocol between the host and the agent in the guest: the control calls, and the names
// that both sides must agree on. Byte streams are in package stream.
package wire

import (
	"encoding/binary"
	"io"
	"strconv"
)

//go:generate sh -c "protoc --plugin=protoc-gen-go=$(go tool -n protoc-gen-go) --plugin=protoc-gen-go-ttrpc=$(go tool -n protoc-gen-go-ttrpc) --go_out=paths=source_relative:. --go-ttrpc_out=paths=source_relative:. agent.proto clock.proto"

const (
	// Version is stored with each snapshot of a workload, whose agent is the one that it booted with. A release must go
	// on speaking every version that an earlier one has stored.
	Version = 1

	// VsockPort is where the agent listens, in a guest that has vsock.
	VsockPort = 1024

	// SerialLinkEnv is set to 1 on the kernel's command line in a guest that has a virtio-serial port instead.
	SerialLinkEnv = "AGENTVM_SERIAL_LINK"

	// SharesDir is where the guest mounts the file server. Each share is an entry in it.
	SharesDir = "/run/shares"

	// VolumesDir holds the volumes that are the guest's own memory.
	VolumesDir = "/run/volumes"

	// DisksDir has a directory for each slot whose disk is mounted, named by its number.
	DisksDir = "/run/disks"
	// VolumeData is the directory on a block volume that containers see. That keeps lost+found from them.
	VolumeData = "data"
	// RootsDir has each block root, named by its container's ID.
	RootsDir = "/run/roots"

	// GenerationFile is in a clone and in a restored container, with a value of its own in each.
	GenerationFile = "/dev/agentvm-generation"

	// BundlesDir has a directory for each container, named by its ID.
	BundlesDir = "/run/bundles"
	// NamespacesLink is the link in such a directory to the container's /proc/PID/ns.
	NamespacesLink = "ns"

	// CurrentVersion is the link in a mirrored volume that leads to its files, under the name that kubelet gives it.
	CurrentVersion = "..data"

	// NetnsPath is the guest's network namespace for workloads.
	NetnsPath = "/run/netns"

	// CgroupParent is the guest's cgroup under which each container has one named by its ID.
	CgroupParent = "/containers"
)

// Slots is how many disks a VM can have: all the devices that Firecracker has left.
const Slots = 14

// MaxDirty is the most that a guest with disks lets its processes write ahead of them, since its exit waits for that.
const MaxDirty = 128 << 20

// IsWritableSlot tells the two halves of the slots apart. A VMM cannot change that after the boot.
func IsWritableSlot(slot int) bool { return slot >= Slots/2 }

// SlotName is the serial number of a slot's device, under a VMM that can set one. Elsewhere they are in order.
func SlotName(slot int) string { return "slot" + strconv.Itoa(slot) }

// DiskPath is where the guest mounts a slot's disk.
func DiskPath(slot int) string { return DisksDir + "/" + strconv.Itoa(slot) }

// A connection to the agent opens with the number of the channel that it carries.
const (
	// ControlChannel carries ttrpc.
	ControlChannel uint32 = iota
	// FilesChannel is the stream of FUSE messages.
	FilesChannel
	// FirstStdioChannel is the lowest number that the host may give to a process's stream.
	FirstStdioChannel uint32 = 16
)

// WriteChannel opens a connection.
func WriteChannel(w io.Writer, channel uint32) error {
	_, err := w.Write(binary.BigEndian.AppendUint32(nil, channel))
	return err
}

// ReadChannel reads what WriteChannel wrote.
func ReadChannel(r io.Reader) (uint32, error) {
	var b [4]byte
	_, err := io.ReadFull(r, b[:])
	return binary.BigEndian.Uint32(b[:]), err
}
