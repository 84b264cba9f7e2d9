// Command agent is the init process of the guest.
package main

import (
	"fmt"
	"os"
	"runtime"

	"github.com/agentvm/agentvm/agent"
)

// Keep other goroutines off the main thread, because a goroutine that enters a container's namespaces ends its thread.
func init() { runtime.LockOSThread() }

func main() {
	// The agent mostly forwards bytes. A second thread would gain little, and waking another vCPU costs a VM exit.
	runtime.GOMAXPROCS(1)
	// The kernel stops when this process ends, and the host reports the console's last lines.
	fmt.Fprintln(os.Stderr, "agent:", agent.Run())
	os.Exit(1)
}
