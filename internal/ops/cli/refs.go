package cli

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/stored"
)

// runOnRefs makes cmd call act for each [NAMESPACE/]NAME in args[first:], and continue after a failure. After each success it
// prints the name, which act may have completed with a namespace.
func runOnRefs(load nodeLoader, cmd *cobra.Command, first int, act func(settings.Node, *stored.Ref) error) *cobra.Command {
	namespace := cmd.Flags().StringP("namespace", "n", "", "the Kubernetes namespace that it belongs to (default none)")
	cmd.RunE = load.then(func(node settings.Node, args []string) (failures error) {
		for _, arg := range args[first:] {
			ref, err := parseRef(arg, *namespace)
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

// parseRef combines a [NAMESPACE/]NAME argument with the value of --namespace.
func parseRef(arg, namespace string) (stored.Ref, error) {
	ref, err := stored.ParseRef(arg)
	if err != nil || namespace == "" {
		return ref, err
	}
	if ref.Namespace != "" && ref.Namespace != namespace {
		return ref, fmt.Errorf("%s is not in the namespace %q that --namespace names", ref, namespace)
	}
	ref.Namespace = namespace
	return ref, ref.Check()
}
