package cli

import (
	"cmp"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/agentvm/agentvm/internal/sandbox/control"
	"github.com/agentvm/agentvm/internal/sandbox/snapshot"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/stored"
)

func templateCommand(load nodeLoader) *cobra.Command {
	list := func(node settings.Node) ([]snapshot.Template, error) { return snapshot.TemplatesOf(node).List() }
	ls := listCommand(load, list, "List the templates on this node", example{"Show each template's source and size", "sudo agentvm template ls"},
		"NAME\tNAMESPACE\tSOURCE\tVMM\tVCPUS\tMEMORY\tUSED\tCREATED", func(t snapshot.Template) []any {
			return []any{t.Name, t.Namespace, t.Source, t.VMM, t.VCPUs, settings.Size(t.Memory), settings.Size(t.Used), t.Created}
		})
	rm := newCommand("rm [NAMESPACE/]TEMPLATE...", "Delete templates; their clones keep running",
		example{"Delete the template analyst", "sudo agentvm template rm analyst"})
	rm.Aliases = []string{"remove"}
	runOnRefs(load, rm, 0, func(node settings.Node, ref *stored.Ref) error { return snapshot.TemplatesOf(node).Remove(*ref) })
	return group("template", "Manage templates: saved containers that the annotation io.agentvm.template clones", templateSaveCommand(load), ls, rm)
}

func templateSaveCommand(load nodeLoader) *cobra.Command {
	cmd := newCommand("save CONTAINER [NAMESPACE/]TEMPLATE", "Save a running container, with its memory and its files",
		example{"Save the container web as the template analyst, for new containers to start from", "sudo agentvm template save web analyst"})
	force := cmd.Flags().BoolP("force", "f", false, "replace a template of that name")
	runOnRefs(load, cmd, 1, func(node settings.Node, ref *stored.Ref) error {
		container := cmd.Flags().Arg(0)
		record, err := findSandbox(node, container)
		if err != nil {
			return err
		}
		if !cmd.Flags().Changed("namespace") {
			ref.Namespace = cmp.Or(ref.Namespace, record.PodNamespace)
		}
		if _, err := control.Call(cmd.Context(), record, control.SaveTemplate, control.Template{Ref: *ref, Replace: *force}); err != nil {
			return fmt.Errorf("%s: %w", container, err)
		}
		return nil
	})
	cmd.Flags().Lookup("namespace").Usage = "the Kubernetes namespace whose pods may clone it (default the container's own, or none)"
	return cmd
}
