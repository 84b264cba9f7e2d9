package cli

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/agentvm/agentvm/internal/api/config"
	"github.com/agentvm/agentvm/internal/api/tokens"
)

func tokenCommand() *cobra.Command {
	var path string
	load := loader[tokens.Store](func() (tokens.Store, error) {
		s, err := config.Load(path)
		return tokens.Store(s.TokenDir), err
	})
	create := newCommand("create TOKEN_NAME", "Create a token and print it; only its hash is stored",
		example{"Give the client alice a token for the API", "sudo agentvm token create alice"})
	replace := create.Flags().Bool("replace", false, "give an existing token a new secret; it keeps its sandboxes")
	create.RunE = load.then(func(store tokens.Store, args []string) error {
		token, err := store.Create(args[0], *replace)
		if err == nil {
			_, err = fmt.Fprintln(create.OutOrStdout(), token)
		}
		return err
	})
	// The store is read while loading, so that a failure prints no empty list.
	loadAll := func() ([]tokens.Info, error) {
		store, err := load()
		if err != nil {
			return nil, err
		}
		return store.List()
	}
	all := func(infos []tokens.Info) ([]tokens.Info, error) { return infos, nil }
	ls := listCommand(loadAll, all, "List the tokens' names", example{"Show who can use the API", "sudo agentvm token ls"},
		"NAME\tCREATED", func(info tokens.Info) []any { return []any{info.Name, info.Created} })
	rm := newCommand("rm TOKEN_NAME", "Revoke a token; its sandboxes stay until they expire",
		example{"Revoke the token of the client alice", "sudo agentvm token rm alice"})
	rm.RunE = load.then(func(store tokens.Store, args []string) error { return store.Remove(args[0]) })

	cmd := group("token", "Manage the bearer tokens of `agentvm serve`", create, ls, rm)
	cmd.PersistentFlags().StringVar(&path, "settings", "", apiSettingsHelp)
	return cmd
}
