package cli

import (
	"github.com/spf13/cobra"

	"github.com/agentvm/agentvm/cni-plugin/subnet"
)

func sandboxHookCommand() *cobra.Command {
	return &cobra.Command{
		Use: subnet.HookCommand + " WIRING", Short: "Set up or take down the network of a sandbox of the API or the Go package, as its OCI hook",
		Hidden: true, Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			return subnet.Hook(cmd.Context(), args[0], cmd.InOrStdin())
		},
	}
}
