// Command agentvm is the operator's tool.
package main

import (
	"os"

	"github.com/agentvm/agentvm/internal/ops/cli"
)

func main() {
	os.Exit(cli.Run(os.Args[1:], os.Stdin, os.Stdout, os.Stderr))
}
