// Command containerd-shim-agentvm-v2 is the containerd runtime io.containerd.agentvm.v2.
package main

import (
	"fmt"
	"os"

	"github.com/agentvm/agentvm/shim/launch"
)

func main() {
	if err := launch.Run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "agentvm:", err)
		os.Exit(1)
	}
}
