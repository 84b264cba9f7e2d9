// Command agentvm-toolbox runs inside each sandbox of the API and of the Go package. It needs nothing from the image.
package main

import (
	"os"

	"github.com/agentvm/agentvm/pkg/agentvm/support/guest"
)

func main() { os.Exit(guest.Main(os.Args[1:])) }
