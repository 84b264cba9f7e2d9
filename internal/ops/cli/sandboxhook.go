package cli

import (
	"github.com/spf13/cobra"

	"github.com/agentvm/agentvm/internal/api/backend"
)

func sandboxHookCommand() *cobra.Command {
	return &cobra.Command{
		Use: backend.HookCommand + " WIRING", Short: "Set up or take down the network of a sandbox of `agentvm serve`, as its OCI hook",
		Hidden: true, Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			return backend.Hook(cmd.Context(), args[0], cmd.InOrStdin())
		},
	}
}
