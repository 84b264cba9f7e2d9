// Lab runs a command in an emulated x86-64 machine whose /dev/kvm works, so that Firecracker can be tested where the
// hardware offers no virtualisation.
//
// This one program is both ends: on the machine it starts QEMU and relays the command's input, output and exit status,
// and in the lab it is PID 1.
package main

import (
	"flag"
	"fmt"
	"os"
	"time"
)

// labFailed is the exit status when the lab failed, as opposed to the command in it.
const labFailed = 125

func main() {
	if os.Getpid() == 1 && os.Args[0] == "/init" {
		// The kernel panics when PID 1 exits, which ends QEMU, and the other end then shows the console.
		fmt.Fprintln(os.Stderr, "lab init:", runInit())
		os.Exit(1)
	}

	var m machine
	flag.StringVar(&m.hostDir, "host", "", "`directory` with Debian 13's QEMU and virtiofsd")
	flag.StringVar(&m.bootDir, "boot", "", "`directory` with the lab's kernel, modules and initramfs")
	flag.StringVar(&m.disk, "disk", "", "`file` that the lab sees as /dev/vda; it is left unchanged")
	flag.IntVar(&m.memoryMiB, "memory", 6144, "the lab's memory in `MiB`, backed only as touched")
	flag.DurationVar(&m.watchdog, "watchdog", 2*time.Minute, "how long the lab may give no sign of life")
	flag.Parse()
	if m.hostDir == "" || m.bootDir == "" || m.disk == "" || flag.NArg() == 0 {
		fmt.Fprintln(os.Stderr, "usage: lab -host DIR -boot DIR -disk FILE -- COMMAND [ARG...]")
		os.Exit(2)
	}
	status, err := m.run(flag.Args())
	if err != nil {
		fmt.Fprintln(os.Stderr, "agentvm: the lab itself failed, not the command in it:", err)
		status = labFailed
	}
	os.Exit(status)
}
