package cli

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/agentvm/agentvm/internal/sandbox/control"
	"github.com/agentvm/agentvm/internal/sandbox/snapshot"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/stored"
	"github.com/agentvm/agentvm/rootfs/disk"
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
	cmd := newCommand("save CONTAINER [NAMESPACE/]TEMPLATE", "Save a running container that has a block root, with its memory",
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

func volumeCommand(load nodeLoader) *cobra.Command {
	list := func(node settings.Node) ([]disk.Volume, error) { return disk.VolumesOf(node).List() }
	ls := listCommand(load, list, "List the volumes on this node", example{"Show each volume's size and who uses it", "sudo agentvm volume ls"},
		"NAME\tNAMESPACE\tSIZE\tUSED\tCREATED\tHOLDER", func(v disk.Volume) []any {
			return []any{v.Name, v.Namespace, settings.Size(v.Size), settings.Size(v.Used), v.Created, v.Holder}
		})
	rm := newCommand("rm [NAMESPACE/]VOLUME...", "Delete volumes and the files in them",
		example{"Delete the volume cache", "sudo agentvm volume rm cache"})
	rm.Aliases = []string{"remove"}
	runOnRefs(load, rm, 0, func(node settings.Node, ref *stored.Ref) error { return disk.VolumesOf(node).Remove(*ref) })
	return group("volume", "Manage volumes: disks that the annotation io.agentvm.volumes attaches", volumeCreateCommand(load), ls, rm)
}

func volumeCreateCommand(load nodeLoader) *cobra.Command {
	cmd := newCommand("create [NAMESPACE/]NAME", "Create an empty volume",
		example{"Create a volume named cache that can hold 50 GiB", "sudo agentvm volume create cache --size 50Gi"})
	sizeText := cmd.Flags().String("size", "10Gi", "how much it can hold; on the host it takes only what has been written")
	return runOnRefs(load, cmd, 0, func(node settings.Node, ref *stored.Ref) error {
		var size settings.Size
		if err := size.UnmarshalText([]byte(*sizeText)); err != nil {
			return fmt.Errorf("--size: %w", err)
		}
		return disk.VolumesOf(node).Create(cmd.Context(), *ref, int64(size))
	})
}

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
