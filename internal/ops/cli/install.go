package cli

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"github.com/agentvm/agentvm/internal/ops/install"
)

// installOptions adds the flags that install and uninstall share, and returns what reads them.
func installOptions(cmd *cobra.Command, config *string) func() install.Options {
	var o install.Options
	cmd.Flags().StringVar(&o.Prefix, "prefix", "", "where bin and lib/agentvm are (default: as before, or /usr/local)")
	cmd.Flags().StringVar(&o.Root, "root", "", "change the tree in this directory, and leave the machine alone")
	cmd.Flags().BoolVar(&o.DryRun, "dry-run", false, "only say what would change")
	cmd.Flags().BoolVar(&o.Restart, "restart", false, "restart containerd, k3s or RKE2 through systemd, if CRI's settings change")
	return func() install.Options {
		if self, err := os.Executable(); err == nil && o.Root == "" {
			o.Prefix = cmp.Or(o.Prefix, install.PrefixOf(self))
		}
		o.Config, o.Out = *config, cmd.OutOrStdout()
		return o
	}
}

// requestFlags adds the flags that install and node share.
func requestFlags(cmd *cobra.Command, r *install.Request) {
	flags := cmd.Flags()
	r.Firecracker.Mirror = os.Getenv("AGENTVM_FIRECRACKER_MIRROR")
	flags.StringVar(&r.Firecracker.Archive, "firecracker-archive", "", "Firecracker's release archive, in place of a download")
	flags.StringVar(&r.Firecracker.SHA256, "firecracker-sha256", "", "that archive's checksum, if it is not the official one")
	flags.BoolVar(&r.Firecracker.Skip, "no-firecracker", false, "do not install Firecracker")
	flags.StringVar(&r.ContainerdConfig, "containerd-config", "", "containerd's file (default /etc/containerd/config.toml)")
	flags.StringVar(&r.DockerConfig, "docker-config", "", "Docker's file (default /etc/docker/daemon.json)")
	flags.StringVar(&r.CNIDir, "cni-dir", "", "where CNI plugins are (default: each usual directory that exists)")
}

func installCommand(config *string) *cobra.Command {
	cmd := &cobra.Command{Use: "install", Short: "Install or upgrade to this release, and register it with containerd, Docker, k3s and RKE2", Args: cobra.NoArgs}
	options, flags := installOptions(cmd, config), cmd.Flags()
	var r install.Request
	requestFlags(cmd, &r)
	cidrs := flags.StringSlice("cluster-cidrs", nil, "the ranges of the cluster's pods and Services (default: detected)")
	more := flags.String("settings", "", "a file of settings to add to the node's")
	noDoctor := flags.Bool("no-doctor", false, "do not check the node, nor make its default template")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		self, err := os.Executable()
		if err != nil {
			return err
		}
		r.Source = filepath.Dir(filepath.Dir(self))
		if r.CNIDir != "" && !filepath.IsAbs(r.CNIDir) {
			return errors.New("--cni-dir must be an absolute path")
		}
		if flags.Changed("cluster-cidrs") {
			r.ClusterCIDRs = []netip.Prefix{}
		}
		for _, word := range *cidrs {
			cidr, err := netip.ParsePrefix(strings.TrimSpace(word))
			if err != nil {
				return fmt.Errorf("--cluster-cidrs: %q is not a range, such as 10.96.0.0/12", word)
			}
			r.ClusterCIDRs = append(r.ClusterCIDRs, cidr)
		}
		if *more != "" {
			if r.Settings, err = os.ReadFile(*more); err != nil {
				return err
			}
		}
		o := options()
		command, err := install.Install(cmd.Context(), o, r)
		if err != nil || *noDoctor || o.DryRun || o.Root != "" {
			return err
		}
		// A template belongs to the guest files that it was made from, so only the installed command can make it.
		doctor := exec.Command(command, "doctor", "--config="+*config)
		doctor.Stdout, doctor.Stderr = cmd.OutOrStdout(), cmd.ErrOrStderr()
		if err := doctor.Run(); err != nil {
			return fmt.Errorf("it is installed, but this node cannot run sandboxes until `agentvm doctor` passes (%w)", err)
		}
		return nil
	}
	return cmd
}

func uninstallCommand(config *string) *cobra.Command {
	cmd := &cobra.Command{Use: "uninstall", Short: "Take back what install did, and keep settings, policies, secrets and logs", Args: cobra.NoArgs}
	options := installOptions(cmd, config)
	force := cmd.Flags().Bool("force", false, "go on although sandboxes are running")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error { return install.Uninstall(cmd.Context(), options(), *force) }
	return cmd
}
