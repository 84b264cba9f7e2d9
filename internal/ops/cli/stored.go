package cli

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/stored"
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

// refCommand makes cmd act on each of the names among its arguments, which start at first. It prints those that it has
// acted on, as act has left them, and goes on past a failure.
func refCommand(load loader, cmd *cobra.Command, first int, act func(settings.Node, *stored.Ref) error) *cobra.Command {
	parse := namespaceFlag(cmd)
	cmd.RunE = load.then(func(node settings.Node, args []string) (failures error) {
		for _, arg := range args[first:] {
			ref, err := parse(arg)
			if err == nil {
				err = act(node, &ref)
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

func removeCommand(load loader, short string, remove func(settings.Node, stored.Ref) error) *cobra.Command {
	cmd := &cobra.Command{Use: "rm [NAMESPACE/]NAME...", Aliases: []string{"remove"}, Short: short, Args: cobra.MinimumNArgs(1)}
	return refCommand(load, cmd, 0, func(node settings.Node, ref *stored.Ref) error { return remove(node, *ref) })
}
