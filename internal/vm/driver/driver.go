// Package driver is what agentvm needs from a virtual machine monitor. The drivers are in the folders below.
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
	// ProgramFile names the build of the VMM that can read the others. It is absent unless Config.Programs has a copy.
	ProgramFile = "program"
)

// KernelArgs are the arguments that every driver passes. They end up in templates, so none is about a container.
//
// On a tmpfs root, crun would take its read-only program for one that it has to copy, and start three times for each
// call. The first sysctl caps each CPU's list of free pages. Left to grow, it holds tens of MiB, which the balloon cannot
// report. The rest spare an idle guest its timers, and most of the table of connections that it would sweep each minute. That
// still holds 65,536.
const KernelArgs = "loglevel=1 panic=-1 nomodule rootfstype=ramfs swiotlb=noforce rcupdate.rcu_expedited=1" +
	" sysctl.vm.percpu_pagelist_high_fraction=1024 sysctl.vm.stat_interval=10 tsc=nowatchdog nf_conntrack.hashsize=8192"

// Driver starts VMs. The context of a call bounds that call, and not the life of the VM.
type Driver interface {
	Info() Info
	// Boot starts the guest's kernel, and does not wait for it.
	Boot(ctx context.Context, c Config) (VM, error)
	// Restore continues a private copy of a snapshot, which the same driver made for the same shape. Config.Disks are
	// attached before the guest runs.
	Restore(ctx context.Context, c Config, snapshot string) (VM, error)
}

// VM is a running guest. Its owner ends it with Process().Kill, and then removes Config.Dir.
type VM interface {
	// Dial connects to the agent, waiting for it to listen if need be.
	Dial(ctx context.Context) (*net.UnixConn, error)
	// Attach puts a disk in a slot that the guest has not mounted, or with a zero Disk takes it out.
	Attach(ctx context.Context, slot int, d Disk) error
	// Save writes a snapshot into an empty directory on the filesystem of Config.Dir, and ends the VM. If it fails, the VM
	// goes on, and any connection to it may be broken.
	Save(ctx context.Context, snapshot string) error
	Process() *Process
}

// Info describes a driver.
type Info struct {
	Name string
	// Emulated means that there is no hardware virtualization, and so no security boundary.
	Emulated bool
	// Inputs are the files whose change makes a snapshot stale.
	Inputs []string
	// Overhead is the most memory that the VMM uses beside the guest's, in bytes.
	Overhead int64
}

// Guest is the files that every VM boots from.
type Guest struct {
	Kernel    string
	Initramfs string
}

// Config is one VM's place on the host.
type Config struct {
	Shape Shape
	// Dir is an empty directory for the driver's use.
	Dir string
	// UID is the user and group that the VMM runs as. No other VM has it.
	UID int
	// Tap is the VM's network device. It has the same name for every VM, and belongs to UID.
	Tap string
	// OpenTap opens it, for a VMM that takes a descriptor.
	OpenTap func() (*os.File, error)
	// Launch starts a command in the sandbox's cgroup and network namespace.
	Launch func(*exec.Cmd) error
	// Disks are in their slots, if the shape has any.
	Disks Disks
	// Rate limits each of them.
	Rate Rate
	// Programs, unless it is empty, is the directory that keeps each build of the VMM that has made a snapshot.
	Programs string
}
