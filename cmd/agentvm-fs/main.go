// Command agentvm-fs serves one VM's shares. The shim starts it, as `agentvm-fs UID GUEST_MEMORY`.
package main

import (
	"errors"
	"fmt"
	"os"
	"strconv"

	"github.com/agentvm/agentvm/rootfs/fileserver"
)

func main() {
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func run() error {
	if len(os.Args) != 3 || os.Getpid() != 1 {
		return errors.New("this program is started by containerd-shim-agentvm-v2")
	}
	uid, uidErr := strconv.Atoi(os.Args[1])
	guestMemory, memoryErr := strconv.ParseInt(os.Args[2], 10, 64)
	if err := errors.Join(uidErr, memoryErr); err != nil {
		return err
	}
	return fileserver.Run(uid, guestMemory)
}
