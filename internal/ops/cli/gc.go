package cli

import (
	"cmp"
	"errors"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/agentvm/agentvm/internal/ops/gc"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/pkg/agentvm/support/owner"
)

func gcCommand(load nodeLoader) *cobra.Command {
	cmd := newCommand("gc", "Remove what a crash or a power loss left behind; safe while sandboxes run",
		example{"List the leftovers and their size, without removing them", "sudo agentvm gc --dry-run"})
	asJSON := cmd.Flags().Bool("json", false, "print JSON")
	dryRun := cmd.Flags().Bool("dry-run", false, "only list what would be removed")
	cmd.RunE = load.then(func(node settings.Node, _ []string) error {
		found, err := gc.Run(node, *dryRun)
		if *asJSON {
			return errors.Join(printJSON(cmd.OutOrStdout(), found), err)
		}
		return errors.Join(printLeftovers(cmd.OutOrStdout(), found, *dryRun), err)
	})
	return cmd
}

func sandboxWatchCommand() *cobra.Command {
	cmd := newCommand(owner.WatchCommand+" DIRECTORY VERSION", "Wait for a program that uses the Go package to exit, and remove its sandboxes")
	cmd.Hidden = true
	cmd.RunE = func(_ *cobra.Command, args []string) error { return owner.Watch(args[0], args[1], cmd.OutOrStdout()) }
	return cmd
}

func printLeftovers(w io.Writer, found []gc.Leftover, dryRun bool) error {
	if len(found) == 0 {
		_, err := fmt.Fprintln(w, "no leftovers")
		return err
	}
	var total settings.Size
	tableErr := printTable(w, "KIND\tSIZE\tPATH", found, func(l gc.Leftover) []any {
		total += settings.Size(l.Bytes)
		return []any{l.Kind, settings.Size(l.Bytes), l.Path}
	})
	verb := "freed"
	if dryRun {
		verb = "would free"
	}
	_, err := fmt.Fprintln(w, verb, total)
	return cmp.Or(tableErr, err)
}
