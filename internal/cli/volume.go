package cli

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"github.com/agentvm/agentvm/internal/disk"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/stored"
	"github.com/agentvm/agentvm/internal/tail"
)

func volumeCommand(load loader) *cobra.Command {
	return group("volume", "Manage the disks that containers attach with io.agentvm.volumes",
		volumeCreateCommand(load), volumeLsCommand(load), volumeRmCommand(load))
}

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

func volumeCreateCommand(load loader) *cobra.Command {
	cmd := &cobra.Command{Use: "create [NAMESPACE/]NAME", Short: "Make an empty volume", Args: cobra.ExactArgs(1)}
	parse := namespaceFlag(cmd)
	sizeText := cmd.Flags().String("size", "10Gi", "how much it can hold; on the host it takes only what has been written")
	cmd.RunE = load.then(func(node settings.Node, args []string) error {
		ref, err := parse(args[0])
		if err != nil {
			return err
		}
		var size settings.Size
		if err := size.UnmarshalText([]byte(*sizeText)); err != nil {
			return fmt.Errorf("--size: %w", err)
		}
		if err := disk.VolumesOf(node).Create(cmd.Context(), ref, int64(size)); err != nil {
			return err
		}
		_, err = fmt.Fprintln(cmd.OutOrStdout(), ref)
		return err
	})
	return cmd
}

func volumeLsCommand(load loader) *cobra.Command {
	cmd := &cobra.Command{Use: "ls", Aliases: []string{"list"}, Short: "List the volumes on this node", Args: cobra.NoArgs}
	asJSON := cmd.Flags().Bool("json", false, "print JSON")
	cmd.RunE = load.then(func(node settings.Node, _ []string) error {
		volumes, err := disk.VolumesOf(node).List()
		if *asJSON {
			return errors.Join(printJSON(cmd.OutOrStdout(), volumes), err)
		}
		return errors.Join(printVolumes(cmd.OutOrStdout(), volumes), err)
	})
	return cmd
}

func printVolumes(w io.Writer, volumes []disk.Volume) error {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	_, _ = fmt.Fprintln(table, "NAME\tNAMESPACE\tSIZE\tUSED\tCREATED\tHOLDER") // Flush reports errors.
	for _, v := range volumes {
		_, _ = fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%s\t%s\n", v.Name, cmp.Or(v.Namespace, "-"), settings.Size(v.Size),
			settings.Size(v.Used), v.Created.Local().Format(time.DateTime), cmp.Or(tail.Printable(v.Holder), "-"))
	}
	return table.Flush()
}

func volumeRmCommand(load loader) *cobra.Command {
	cmd := &cobra.Command{
		Use: "rm [NAMESPACE/]NAME...", Aliases: []string{"remove"}, Short: "Delete volumes and all that they hold", Args: cobra.MinimumNArgs(1),
	}
	parse := namespaceFlag(cmd)
	cmd.RunE = load.then(func(node settings.Node, args []string) (failures error) {
		for _, arg := range args {
			ref, err := parse(arg)
			if err == nil {
				err = disk.VolumesOf(node).Remove(ref)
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
