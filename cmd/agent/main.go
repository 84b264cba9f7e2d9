// Command agent is the first process of the guest.
package main

import (
	"fmt"
	"os"
	"runtime"

	"github.com/agentvm/agentvm/agent"
)

// The first thread is kept from other goroutines, since those that enter a container's namespaces end their thread.
func init() { runtime.LockOSThread() }

func main() {
	// It only passes bytes on. A second thread would gain little, and each wake of another vCPU is an exit to the host.
	runtime.GOMAXPROCS(1)
	// The kernel stops when this process ends, and the host reports the console's last lines.
	fmt.Fprintln(os.Stderr, "agent:", agent.Run())
	os.Exit(1)
}
