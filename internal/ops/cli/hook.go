package cli

import (
	"github.com/spf13/cobra"

	"github.com/agentvm/agentvm/cni-plugin/subnet"
)

func sandboxHookCommand() *cobra.Command {
	cmd := newCommand(subnet.HookCommand+" WIRING", "Set up or tear down the network of a sandbox of the API or the Go package, as its OCI hook")
	cmd.Hidden = true
	cmd.RunE = func(_ *cobra.Command, args []string) error {
		return subnet.Hook(cmd.Context(), args[0], cmd.InOrStdin())
	}
	return cmd
}
