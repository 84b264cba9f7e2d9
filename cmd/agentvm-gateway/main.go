// Command agentvm-gateway is one sandbox's DNS server and proxy. The shim starts it, as
// `agentvm-gateway UID ROOT DECRYPTS`.
package main

import (
	"errors"
	"fmt"
	"os"
	"strconv"

	"github.com/agentvm/agentvm/cni-plugin/gateway"
)

func main() {
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func run() error {
	if len(os.Args) != 4 || os.Getpid() != 1 {
		return errors.New("this program is started by containerd-shim-agentvm-v2")
	}
	uid, err := strconv.Atoi(os.Args[1])
	if err != nil {
		return err
	}
	return gateway.Run(uid, os.Args[2], os.Args[3] == "true")
}
