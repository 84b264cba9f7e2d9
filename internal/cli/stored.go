package cli

import (
	"errors"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/stored"
)

// namespaceFlag adds --namespace, and returns what reads NAME or NAMESPACE/NAME in its light.
func namespaceFlag(cmd *cobra.Command) func(string) (stored.Ref, error) {
	namespace := cmd.Flags().StringP("namespace", "n", "", "the Kubernetes namespace that it belongs to (default none)")
	return func(arg string) (stored.Ref, error) {
		ref, err := stored.ParseRef(arg)
		if err != nil || *namespace == "" {
			return ref, err
		}
		if ref.Namespace != "" && ref.Namespace != *namespace {
			return ref, fmt.Errorf("%s is not in the namespace %q that --namespace names", ref, *namespace)
		}
		ref.Namespace = *namespace
		return ref, ref.Check()
	}
}

// listCommand prints the rows that list could read, and then fails for any that it could not.
func listCommand[T any](load loader, short string, printTable func(io.Writer, []T) error, list func(settings.Node) ([]T, error)) *cobra.Command {
	cmd := &cobra.Command{Use: "ls", Aliases: []string{"list"}, Short: short, Args: cobra.NoArgs}
	asJSON := cmd.Flags().Bool("json", false, "print JSON")
	cmd.RunE = load.then(func(node settings.Node, _ []string) error {
		rows, err := list(node)
		if *asJSON {
			return errors.Join(printJSON(cmd.OutOrStdout(), rows), err)
		}
		return errors.Join(printTable(cmd.OutOrStdout(), rows), err)
	})
	return cmd
}

// removeCommand goes on past a failure.
func removeCommand(load loader, short string, remove func(settings.Node, stored.Ref) error) *cobra.Command {
	cmd := &cobra.Command{Use: "rm [NAMESPACE/]NAME...", Aliases: []string{"remove"}, Short: short, Args: cobra.MinimumNArgs(1)}
	parse := namespaceFlag(cmd)
	cmd.RunE = load.then(func(node settings.Node, args []string) (failures error) {
		for _, arg := range args {
			ref, err := parse(arg)
			if err == nil {
				err = remove(node, ref)
			}
			if err == nil {
				_, err = fmt.Fprintln(cmd.OutOrStdout(), ref)
			}
			failures = errors.Join(failures, err)
		}
		return failures
	})
	return cmd
}
