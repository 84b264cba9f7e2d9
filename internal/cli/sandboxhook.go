package cli

import (
	"github.com/spf13/cobra"

	operations "github.com/agentvm/agentvm/internal/sandboxes"
)

func sandboxHookCommand() *cobra.Command {
	return &cobra.Command{
		Use: operations.HookCommand + " WIRING", Short: "Set up or take down the network of a sandbox of `agentvm serve`, as its OCI hook",
		Hidden: true, Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			return operations.Hook(cmd.Context(), args[0], cmd.InOrStdin())
		},
	}
}
