// Command agentvm-toolbox runs inside each sandbox of `agentvm serve`, whatever its image has.
package main

import (
	"os"

	"github.com/agentvm/agentvm/internal/api/toolbox"
)

func main() { os.Exit(toolbox.Main(os.Args[1:])) }
