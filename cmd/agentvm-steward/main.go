// Command agentvm-steward runs inside each sandbox of `agentvm serve`, whatever its image has.
package main

import (
	"os"

	"github.com/agentvm/agentvm/internal/sandboxes/steward"
)

func main() { os.Exit(steward.Main(os.Args[1:])) }
