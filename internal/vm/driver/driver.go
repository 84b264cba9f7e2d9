// Package driver defines what agentvm needs from a virtual machine monitor (VMM). Its subpackages are the drivers.
package driver

import (
	"context"
	"net"
	"os"
	"os/exec"
)

// A snapshot is a directory with these files. Nothing may change them while a VM restored from them runs.
const (
	StateFile  = "state"
	MemoryFile = "memory"
	// ProgramFile identifies the VMM binary that can read the snapshot. It is written only if Config.Programs is set.
	ProgramFile = "program"
)

// KernelArgs is the part of the kernel command line that all drivers share. It ends up in boot snapshots, so it must not depend
// on the container.
//
// The root is a ramfs because on a tmpfs crun would copy its own binary and start three times per call. The first sysctl caps
// each CPU's list of free pages, which otherwise holds tens of MiB that the balloon cannot report. The remaining arguments cut an
// idle guest's timers, and shrink the conntrack hash table that it scans every minute. The guest still tracks 65,536 connections.
const KernelArgs = "loglevel=1 panic=-1 nomodule rootfstype=ramfs swiotlb=noforce rcupdate.rcu_expedited=1" +
	" sysctl.vm.percpu_pagelist_high_fraction=1024 sysctl.vm.stat_interval=10 tsc=nowatchdog nf_conntrack.hashsize=8192"

// Driver starts VMs. The context of a call bounds that call, and not the life of the VM.
type Driver interface {
	Info() Info
	// Boot starts the guest's kernel, and does not wait for it.
	Boot(ctx context.Context, c Config) (VM, error)
	// Restore runs a private copy of a snapshot that the same driver made for the same shape. It attaches Config.Disks before the
	// guest runs.
	Restore(ctx context.Context, c Config, snapshot string) (VM, error)
}

// VM is a running guest. Its owner ends it with Process().Kill, and then removes Config.Dir.
type VM interface {
	// Dial connects to the agent, waiting for it to listen if need be.
	Dial(ctx context.Context) (*net.UnixConn, error)
	// Attach puts a disk in a slot that the guest has not mounted. An empty Disk empties the slot.
	Attach(ctx context.Context, slot int, d Disk) error
	// Save writes a snapshot into an empty directory on the filesystem of Config.Dir, and kills the VM. If Save fails, the VM
	// keeps running, but connections to it may be broken.
	Save(ctx context.Context, snapshot string) error
	Process() *Process
}

// Info describes a driver and its capabilities.
type Info struct {
	Name string
	// Emulated means that there is no hardware virtualization, and so no security boundary.
	Emulated bool
	// Inputs are the files whose change makes a snapshot stale.
	Inputs []string
	// Overhead is the most memory that the VMM uses in addition to the guest's, in bytes.
	Overhead int64
	// DiskSlots is how many read-only disks a VM with slots can take, and also how many writable disks. It is at most wire.Slots/2.
	DiskSlots int
	// GrowsMemory means that a running or restored VM can take more memory than its shape states.
	GrowsMemory bool
}

// Guest is the files that every VM boots from.
type Guest struct {
	Kernel    string
	Initramfs string
}

// Config holds the host resources of one VM.
type Config struct {
	Shape Shape
	// Dir is an empty directory for the driver's use.
	Dir string
	// UID is the user and group ID that the VMM runs as. It is unique to the VM.
	UID int
	// Tap is the name of the VM's network device, which is the same for every VM. UID owns the device.
	Tap string
	// OpenTap opens the tap, for a VMM that takes a file descriptor.
	OpenTap func() (*os.File, error)
	// Launch starts a command in the sandbox's cgroup and network namespace.
	Launch func(*exec.Cmd) error
	// Disks are the disks to attach, if the shape has slots.
	Disks Disks
	// Rate limits each disk separately.
	Rate Rate
	// Programs is the directory that archives each VMM binary that has made a snapshot. If empty, nothing is archived.
	Programs string
}
