// Command agentvm-anchor is the host process whose PID stands for a container.
//
// Clients configure the network and copy files through /proc/PID, so that PID must have the container's network namespace and
// root. The shim starts it in the namespace, as `agentvm-anchor ROOT UID`. It writes a zero byte once it has entered the root,
// and then the number of each signal that it receives. It exits when its standard input ends.
package main

import (
	"os"
	"os/signal"
	"strconv"
	"syscall"
)

func main() {
	if len(os.Args) != 3 {
		fail("this program is started by containerd-shim-agentvm-v2")
	}
	uid, err := strconv.Atoi(os.Args[2])
	check("read the uid", err)
	check("enter the container's root", syscall.Chroot(os.Args[1]))
	check("enter the container's root", syscall.Chdir("/"))
	check("drop groups", syscall.Setgroups(nil))
	check("change group", syscall.Setgid(uid))
	check("change user", syscall.Setuid(uid))

	signals := make(chan os.Signal, 16)
	signal.Notify(signals, syscall.SIGHUP, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGTERM, syscall.SIGUSR1, syscall.SIGUSR2)
	report(0)
	go func() {
		for sig := range signals {
			report(byte(sig.(syscall.Signal)))
		}
	}()
	_, _ = os.Stdin.Read(make([]byte, 1))
}

func report(b byte) {
	_, err := os.Stdout.Write([]byte{b})
	check("write to the shim", err)
}

func check(step string, err error) {
	if err != nil {
		fail(step + ": " + err.Error())
	}
}

func fail(message string) {
	_, _ = os.Stderr.WriteString(message + "\n")
	os.Exit(1)
}
