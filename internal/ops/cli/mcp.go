package cli

import (
	"errors"

	"github.com/spf13/cobra"

	"github.com/agentvm/agentvm/internal/api/mcp"
	"github.com/agentvm/agentvm/internal/api/openai"
	"github.com/agentvm/agentvm/internal/api/tenant"
	"github.com/agentvm/agentvm/internal/api/tokens"
)

func mcpCommand(nodeSettings *string) *cobra.Command {
	cmd := &cobra.Command{Use: "mcp", Short: "Offer sandboxes as MCP tools, on standard input and output or over HTTP", Args: cobra.NoArgs}
	f := newAPIFlags(cmd, nodeSettings, "serve streamable HTTP on unix:PATH or HOST:PORT, with the API's tokens")
	owner := cmd.Flags().String("as", tokens.Local, "the name of the token whose sandboxes, quota and balance to use")
	sandbox := cmd.Flags().String("sandbox", mcp.DefaultSandbox, "the name of the sandbox for calls that give no ID")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if f.listen != "" && (cmd.Flags().Changed("as") || cmd.Flags().Changed("sandbox")) {
			return errors.New("--as and --sandbox do not go with --listen: there each client sends its token, and may add ?sandbox=NAME to the URL")
		}
		if err := tokens.CheckName(*owner); err != nil {
			return err
		}
		return f.withGate(cmd, func(gate *tenant.Gate) error {
			if f.listen != "" {
				return serveHTTP(cmd, gate, openai.MCPRoute)
			}
			return mcp.ServeStream(cmd.Context(), cmd.InOrStdin(), cmd.OutOrStdout(), gate, gate.Account(*owner), *sandbox)
		})
	}
	return cmd
}
