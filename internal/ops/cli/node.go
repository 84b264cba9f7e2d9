package cli

import (
	"errors"
	"log"
	"net"
	"os"
	"path/filepath"
	"time"

	"github.com/spf13/cobra"

	"github.com/agentvm/agentvm/internal/ops/install"
	"github.com/agentvm/agentvm/internal/ops/nodeagent"
)

func nodeCommand(config *string) *cobra.Command {
	cmd := newCommand("node", "Keep agentvm installed and configured on a Kubernetes node; the DaemonSet in deploy/ runs this",
		example{"In the DaemonSet's pod, manage the node worker-1", "agentvm node --name worker-1"})
	flags := cmd.Flags()
	host := &nodeagent.Machine{Options: install.Options{Restart: true}}
	name := flags.String("name", "", "the node's name in the cluster")
	uninstall := flags.Bool("uninstall", false, "remove the node's ready label, and uninstall once the node's sandboxes have ended")
	flags.StringVar(&host.Options.Prefix, "prefix", "", "the `DIR` to install under, as for agentvm install")
	requestFlags(cmd, &host.Request)
	podRoot := flags.String("pod-root", "", "the path of the pod's files in the node's mount namespace")
	flags.Lookup("pod-root").Hidden = true
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		server, port := os.Getenv("KUBERNETES_SERVICE_HOST"), os.Getenv("KUBERNETES_SERVICE_PORT")
		if *name == "" || server == "" {
			return errors.New("this command runs in a pod, with --name: use `kubectl apply -k deploy`")
		}
		if *podRoot == "" {
			return nodeagent.RunOnNode(cmd.Context(), func(root string) []string { return append(os.Args[1:], "--pod-root="+root) })
		}
		cluster, err := nodeagent.NewCluster(net.JoinHostPort(server, port), filepath.Join(*podRoot, "var/run/secrets/kubernetes.io/serviceaccount"), *name)
		if err != nil {
			return err
		}
		host.Options.Config, host.Options.Out, host.Request.Source = *config, cmd.ErrOrStderr(), *podRoot
		agent := nodeagent.Agent{
			Host: host, Cluster: cluster, Volumes: filepath.Join(*podRoot, "volumes"), Interval: time.Second,
			Audit: cmd.OutOrStdout(), Log: log.New(cmd.ErrOrStderr(), "", 0),
		}
		if *uninstall {
			agent.Uninstall(cmd.Context())
		} else {
			agent.Run(cmd.Context())
		}
		return nil
	}
	return cmd
}
