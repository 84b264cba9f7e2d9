package cli

import (
	"fmt"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"github.com/agentvm/agentvm/internal/api/config"
	"github.com/agentvm/agentvm/internal/api/tokens"
)

func tokenCommand() *cobra.Command {
	create := &cobra.Command{Use: "create NAME", Short: "Print a new token, of which only a hash is kept", Args: cobra.ExactArgs(1)}
	list := &cobra.Command{Use: "ls", Aliases: []string{"list"}, Short: "List the tokens' names", Args: cobra.NoArgs}
	remove := &cobra.Command{Use: "rm NAME", Short: "Make a token stop working; its sandboxes stay until they expire", Args: cobra.ExactArgs(1)}
	cmd := group("token", "Manage the bearer tokens of `agentvm serve`", create, list, remove)
	path := cmd.PersistentFlags().String("settings", "", apiSettingsHelp)
	withStore := func(run func(tokens.Store, []string) error) func(*cobra.Command, []string) error {
		return func(_ *cobra.Command, args []string) error {
			s, err := config.Load(*path)
			if err != nil {
				return err
			}
			return run(tokens.Store(s.TokenDir), args)
		}
	}

	replace := create.Flags().Bool("replace", false, "give an existing token a new secret; it keeps its sandboxes")
	create.RunE = withStore(func(store tokens.Store, args []string) error {
		token, err := store.Create(args[0], *replace)
		if err == nil {
			_, err = fmt.Fprintln(cmd.OutOrStdout(), token)
		}
		return err
	})
	asJSON := list.Flags().Bool("json", false, "print JSON")
	list.RunE = withStore(func(store tokens.Store, _ []string) error {
		infos, err := store.List()
		if err != nil {
			return err
		}
		if *asJSON {
			return printJSON(cmd.OutOrStdout(), infos)
		}
		table := tabwriter.NewWriter(cmd.OutOrStdout(), 0, 0, 2, ' ', 0) // It keeps its first error for the flush.
		_, _ = fmt.Fprintln(table, "NAME\tCREATED")
		for _, info := range infos {
			_, _ = fmt.Fprintf(table, "%s\t%s\n", info.Name, info.Created.Local().Format(time.DateTime))
		}
		return table.Flush()
	})
	remove.RunE = withStore(func(store tokens.Store, args []string) error { return store.Remove(args[0]) })
	return cmd
}
