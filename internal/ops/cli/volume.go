package cli

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/stored"
	"github.com/agentvm/agentvm/rootfs/disk"
)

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
