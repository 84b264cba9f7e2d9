package cli

import (
	"fmt"
	"io"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"github.com/agentvm/agentvm/internal/ops/gc"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/tail"
)

func gcCommand(load loader) *cobra.Command {
	var dryRun bool
	cmd := listCommand(load, "Remove what a power loss or a crash has left; it is safe beside running sandboxes",
		func(w io.Writer, found []gc.Leftover) error { return printLeftovers(w, found, dryRun) },
		func(node settings.Node) ([]gc.Leftover, error) { return gc.Run(node, dryRun) })
	cmd.Use, cmd.Aliases = "gc", nil
	cmd.Flags().BoolVar(&dryRun, "dry-run", false, "only list it")
	return cmd
}

func printLeftovers(w io.Writer, found []gc.Leftover, dryRun bool) error {
	if len(found) == 0 {
		_, err := fmt.Fprintln(w, "no leftovers")
		return err
	}
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	_, _ = fmt.Fprintln(table, "KIND\tSIZE\tPATH") // Flush reports errors.
	var total settings.Size
	for _, l := range found {
		total += settings.Size(l.Bytes)
		_, _ = fmt.Fprintf(table, "%s\t%s\t%s\n", l.Kind, settings.Size(l.Bytes), tail.Printable(l.Path))
	}
	verb := "freed"
	if dryRun {
		verb = "would free"
	}
	_, _ = fmt.Fprintln(table, verb, total)
	return table.Flush()
}
