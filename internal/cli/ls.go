package cli

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"github.com/agentvm/agentvm/internal/sandbox"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/tail"
)

func lsCommand(load loader) *cobra.Command {
	cmd := &cobra.Command{Use: "ls", Aliases: []string{"list"}, Short: "List the sandboxes on this node", Args: cobra.NoArgs}
	asJSON := cmd.Flags().Bool("json", false, "print JSON")
	cmd.RunE = load.then(func(node settings.Node, _ []string) error {
		records, err := listNamed(node, newNamer(node))
		if *asJSON {
			return errors.Join(printJSON(cmd.OutOrStdout(), records), err)
		}
		return errors.Join(printSandboxes(cmd.OutOrStdout(), records), err)
	})
	return cmd
}

func printSandboxes(w io.Writer, records []sandbox.Record) error {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	_, _ = fmt.Fprintln(table, "ID\tNAME\tNAMESPACE\tSTATUS\tPOLICY\tVMM\tVCPUS\tMEMORY\tBOOT\tPID\tAGE") // Flush reports errors.
	for _, r := range records {
		const hashLength, shortLength = 64, 12
		if len(r.ID) == hashLength {
			r.ID = r.ID[:shortLength]
		}
		if r.Emulated {
			r.VMM += " (emulated)"
		}
		_, _ = fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%s\t%s\t%d\t%s\t%s\t%d\t%s\n", r.ID, cmp.Or(tail.Printable(r.Name), "-"), r.Namespace,
			r.Status, r.Policy, r.VMM, r.VCPUs, settings.Size(r.Memory), r.Boot, r.TaskPID, time.Since(r.Created).Round(time.Second))
	}
	return table.Flush()
}
