package cli

import (
	"cmp"
	"fmt"
	"io"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"github.com/agentvm/agentvm/internal/sandbox"
	"github.com/agentvm/agentvm/internal/sandbox/control"
	"github.com/agentvm/agentvm/internal/sandbox/snapshot"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/stored"
	"github.com/agentvm/agentvm/internal/sys/tail"
)

func templateCommand(load loader) *cobra.Command {
	ls := listCommand(load, "List the templates on this node", printTemplates,
		func(node settings.Node) ([]snapshot.Template, error) { return snapshot.TemplatesOf(node).List() })
	rm := removeCommand(load, "Delete templates; their clones go on",
		func(node settings.Node, ref stored.Ref) error { return snapshot.TemplatesOf(node).Remove(ref) })
	return group("template", "Manage the saved containers that others start from with io.agentvm.template", templateSaveCommand(load), ls, rm)
}

func templateSaveCommand(load loader) *cobra.Command {
	cmd := &cobra.Command{Use: "save CONTAINER [NAMESPACE/]NAME", Short: "Save a running container that has a block root", Args: cobra.ExactArgs(2)}
	force := cmd.Flags().BoolP("force", "f", false, "replace a template of that name")
	refCommand(load, cmd, 1, func(node settings.Node, ref *stored.Ref) error {
		container := cmd.Flags().Arg(0)
		record, err := findSandbox(node, container)
		if err != nil {
			return err
		}
		if !cmd.Flags().Changed("namespace") {
			ref.Namespace = cmp.Or(ref.Namespace, record.PodNamespace)
		}
		if _, err := control.Call(cmd.Context(), sandbox.ControlSocket(record.Path), control.SaveTemplate, control.Template{Ref: *ref, Replace: *force}); err != nil {
			return fmt.Errorf("%s: %w", container, err)
		}
		return nil
	})
	cmd.Flags().Lookup("namespace").Usage = "the Kubernetes namespace whose pods may clone it (default the container's own, or none)"
	return cmd
}

func printTemplates(w io.Writer, templates []snapshot.Template) error {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	_, _ = fmt.Fprintln(table, "NAME\tNAMESPACE\tSOURCE\tVMM\tVCPUS\tMEMORY\tUSED\tCREATED") // Flush reports errors.
	for _, t := range templates {
		_, _ = fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%d\t%s\t%s\t%s\n", t.Name, cmp.Or(t.Namespace, "-"), tail.Printable(t.Source), t.VMM,
			t.VCPUs, settings.Size(t.Memory), settings.Size(t.Used), t.Created.Local().Format(time.DateTime))
	}
	return table.Flush()
}
