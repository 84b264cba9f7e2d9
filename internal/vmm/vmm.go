// Package vmm is what agentvm needs from a virtual machine monitor. The drivers are in the folders below.
package vmm

import (
	"context"
	"net"
	"os"
	"os/exec"
)

// A snapshot is a directory with these two files. Nothing may change them while a VM restored from them runs.
const (
	StateFile  = "state"
	MemoryFile = "memory"
)

// KernelArgs are the arguments that every driver passes. They end up in templates, so none is about a container.
//
// The sysctl caps each CPU's list of free pages. Left to grow, it holds tens of MiB, which the balloon cannot report.
const KernelArgs = "loglevel=1 panic=-1 nomodule swiotlb=noforce rcupdate.rcu_expedited=1" +
	" sysctl.vm.percpu_pagelist_high_fraction=1024"

// Driver starts VMs. The context of a call bounds that call, and not the life of the VM.
type Driver interface {
	Info() Info
	// Boot starts the guest's kernel, and does not wait for it.
	Boot(ctx context.Context, c Config) (VM, error)
	// Restore continues a private copy of a snapshot, which the same driver made for the same shape.
	Restore(ctx context.Context, c Config, snapshot string) (VM, error)
}

// VM is a running guest. Its owner ends it with Process().Kill, and then removes Config.Dir.
type VM interface {
	// Dial connects to the agent, waiting for it to listen if need be.
	Dial(ctx context.Context) (*net.UnixConn, error)
	// Save writes a snapshot into an empty directory on the filesystem of Config.Dir. It breaks every connection
	// and leaves the VM stopped. The VM must have been booted with Config.WillSave.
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
	// WillSave announces a call to Save.
	WillSave bool
}
