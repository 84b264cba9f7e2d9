// Command agent is the first process of the guest.
package main

import (
	"fmt"
	"os"

	"github.com/agentvm/agentvm/agent"
)

func main() {
	// The kernel stops when this process ends, and the host reports the console's last lines.
	fmt.Fprintln(os.Stderr, "agent:", agent.Run())
	os.Exit(1)
}
