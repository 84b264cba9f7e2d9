package cli

import (
	"cmp"
	"fmt"
	"io"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"github.com/agentvm/agentvm/internal/sandbox"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/tail"
)

func lsCommand(load loader) *cobra.Command {
	return listCommand(load, "List the sandboxes on this node", printSandboxes,
		func(node settings.Node) ([]sandbox.Record, error) { return listNamed(node, newNamer(node)) })
}

func printSandboxes(w io.Writer, records []sandbox.Record) error {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	_, _ = fmt.Fprintln(table, "ID\tNAME\tNAMESPACE\tSTATUS\tPOLICY\tVMM\tVCPUS\tMEMORY\tBOOT\tPID\tAGE") // Flush reports errors.
	for _, r := range records {
		if r.Emulated {
			r.VMM += " (emulated)"
		}
		_, _ = fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%s\t%s\t%d\t%s\t%s\t%d\t%s\n", shortID(r.ID), cmp.Or(tail.Printable(r.Name), "-"), r.Namespace,
			r.Status, r.Policy, r.VMM, r.VCPUs, settings.Size(r.Memory), r.Boot, r.TaskPID, time.Since(r.Created).Round(time.Second))
	}
	return table.Flush()
}
