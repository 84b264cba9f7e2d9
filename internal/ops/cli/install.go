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

// installOptions adds the flags that install and uninstall share. The options are complete by the time the command runs.
func installOptions(cmd *cobra.Command, config *string) *install.Options {
	var o install.Options
	cmd.Flags().StringVar(&o.Prefix, "prefix", "", "the `DIR` that contains bin and lib/agentvm (default: the last install's, or /usr/local)")
	cmd.Flags().StringVar(&o.Root, "root", "", "treat `DIR` as the root directory, and leave the running machine alone")
	cmd.Flags().BoolVar(&o.DryRun, "dry-run", false, "only say what would change")
	cmd.Flags().BoolVar(&o.Restart, "restart", false, "restart containerd, k3s or RKE2 through systemd, if CRI's settings change")
	cmd.PreRun = func(*cobra.Command, []string) {
		if self, err := os.Executable(); err == nil && o.Root == "" {
			o.Prefix = cmp.Or(o.Prefix, install.PrefixOf(self))
		}
		o.Config, o.Out = *config, cmd.OutOrStdout()
	}
	return &o
}

// requestFlags adds the flags that install and node share.
func requestFlags(cmd *cobra.Command, r *install.Request) {
	flags := cmd.Flags()
	r.Firecracker.Mirror = os.Getenv("AGENTVM_FIRECRACKER_MIRROR")
	flags.StringVar(&r.Firecracker.Archive, "firecracker-archive", "", "take Firecracker's release archive from `FILE` instead of downloading it")
	flags.StringVar(&r.Firecracker.SHA256, "firecracker-sha256", "", "the archive's checksum, if it is not the official release")
	flags.BoolVar(&r.Firecracker.Skip, "no-firecracker", false, "do not install Firecracker")
	flags.StringVar(&r.ContainerdConfig, "containerd-config", "", "containerd's configuration `FILE` (default /etc/containerd/config.toml)")
	flags.StringVar(&r.DockerConfig, "docker-config", "", "Docker's configuration `FILE` (default /etc/docker/daemon.json)")
	flags.StringVar(&r.CNIDir, "cni-dir", "", "the `DIR` of the CNI plugins (default: each usual directory that exists)")
}

func installCommand(config *string) *cobra.Command {
	cmd := newCommand("install", "Install or upgrade to this release, and register it with containerd, Docker, k3s and RKE2",
		example{"See which files an install would change", "sudo agentvm install --dry-run"},
		example{"Install, and restart containerd if Kubernetes needs that to see the runtime", "sudo agentvm install --restart"})
	o, flags := installOptions(cmd, config), cmd.Flags()
	var r install.Request
	requestFlags(cmd, &r)
	cidrs := flags.StringSlice("cluster-cidrs", nil, "the address ranges of the cluster's pods and Services (default: detected)")
	more := flags.String("settings", "", "a `FILE` of settings to add to the node's")
	noDoctor := flags.Bool("no-doctor", false, "do not check the node or fill its boot cache")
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
		command, err := install.Install(cmd.Context(), *o, r)
		if err != nil || *noDoctor || o.DryRun || o.Root != "" {
			return err
		}
		// An entry of the boot cache is tied to the guest files that it was made from, so the installed command must be the one to make it.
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
	cmd := newCommand("uninstall", "Undo the install, but keep settings, policies, secrets and logs",
		example{"Remove agentvm from this machine, once its sandboxes have been removed", "sudo agentvm uninstall"})
	options := installOptions(cmd, config)
	force := cmd.Flags().Bool("force", false, "uninstall even if sandboxes are running")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error { return install.Uninstall(cmd.Context(), *options, *force) }
	return cmd
}
