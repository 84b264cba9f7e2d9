package cli

import (
	"cmp"
	"fmt"
	"io"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/stored"
	"github.com/agentvm/agentvm/internal/sys/tail"
	"github.com/agentvm/agentvm/rootfs/disk"
)

func volumeCommand(load loader) *cobra.Command {
	ls := listCommand(load, "List the volumes on this node", printVolumes,
		func(node settings.Node) ([]disk.Volume, error) { return disk.VolumesOf(node).List() })
	rm := removeCommand(load, "Delete volumes and all that they hold",
		func(node settings.Node, ref stored.Ref) error { return disk.VolumesOf(node).Remove(ref) })
	return group("volume", "Manage the disks that containers attach with io.agentvm.volumes", volumeCreateCommand(load), ls, rm)
}

func volumeCreateCommand(load loader) *cobra.Command {
	cmd := &cobra.Command{Use: "create [NAMESPACE/]NAME", Short: "Make an empty volume", Args: cobra.ExactArgs(1)}
	sizeText := cmd.Flags().String("size", "10Gi", "how much it can hold; on the host it takes only what has been written")
	return refCommand(load, cmd, 0, func(node settings.Node, ref *stored.Ref) error {
		var size settings.Size
		if err := size.UnmarshalText([]byte(*sizeText)); err != nil {
			return fmt.Errorf("--size: %w", err)
		}
		return disk.VolumesOf(node).Create(cmd.Context(), *ref, int64(size))
	})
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
