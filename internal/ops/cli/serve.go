package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"path/filepath"
	"strings"
	"sync"

	"github.com/spf13/cobra"

	"github.com/agentvm/agentvm/internal/api/backend"
	"github.com/agentvm/agentvm/internal/api/config"
	"github.com/agentvm/agentvm/internal/api/openai"
	"github.com/agentvm/agentvm/internal/api/tenant"
	"github.com/agentvm/agentvm/internal/api/tokens"
	"github.com/agentvm/agentvm/internal/policy"
	"github.com/agentvm/agentvm/internal/settings"
)

const apiSettingsHelp = "the API's settings (default " + config.DefaultPath + ")"

// apiFlags are those that serve and mcp share.
type apiFlags struct {
	nodeSettings            *string
	settings, image, listen string
}

func newAPIFlags(cmd *cobra.Command, nodeSettings *string, listenHelp string) *apiFlags {
	f := &apiFlags{nodeSettings: nodeSettings}
	cmd.Flags().StringVar(&f.settings, "settings", "", apiSettingsHelp)
	cmd.Flags().StringVar(&f.image, "image", "", "offer this image, which containerd must have, as the default")
	cmd.Flags().StringVar(&f.listen, "listen", "", listenHelp)
	return f
}

func serveCommand(nodeSettings *string) *cobra.Command {
	cmd := &cobra.Command{Use: "serve", Short: "Serve sandboxes over HTTP: OpenAI's containers API, code, commands and MCP", Args: cobra.NoArgs}
	f := newAPIFlags(cmd, nodeSettings, "unix:PATH or HOST:PORT (default unix:/run/agentvm/api.sock)")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		return f.withGate(cmd, func(gate *tenant.Gate) error { return serveHTTP(cmd, gate) })
	}
	return cmd
}

func (f *apiFlags) load() (node settings.Node, s config.Settings, err error) {
	if node, err = settings.Load(*f.nodeSettings); err != nil {
		return node, s, err
	}
	if s, err = config.Load(f.settings); err != nil {
		return node, s, err
	}
	s.Listen = cmp.Or(f.listen, s.Listen, "unix:"+filepath.Join(node.RunDir, "api.sock"))
	if f.image != "" {
		s.UseImage(f.image)
	}
	if len(s.Images)+len(s.Templates) == 0 {
		return node, s, fmt.Errorf("there is no image for the sandboxes: give --image, or list some under [images] in %s", cmp.Or(f.settings, config.DefaultPath))
	}
	library := policy.NewLibrary(node)
	for _, name := range s.PolicyNames() {
		if _, err := library.Load(name); err != nil {
			return node, s, err
		}
	}
	return node, s, nil
}

// withGate connects to containerd, and looks after the sandboxes for as long as run lasts.
func (f *apiFlags) withGate(cmd *cobra.Command, run func(*tenant.Gate) error) (err error) {
	node, s, err := f.load()
	if err != nil {
		return err
	}
	log := slog.New(slog.NewTextHandler(cmd.ErrOrStderr(), nil))
	service, err := backend.Open(cmd.Context(), backend.Config{
		Address: s.Node.Containerd, Namespace: s.Node.Namespace, Snapshotter: s.Node.Snapshotter, NodeSettings: *f.nodeSettings,
		Subnet: s.Node.Subnet, CNIPath: s.Node.CNIPath, Resolvers: s.Node.Resolvers, MaxOutput: int(s.Limits.Output), Log: log,
	})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, service.Close()) }()
	gate, err := tenant.New(service, &s, node, log)
	if err != nil {
		return err
	}
	var maintaining sync.WaitGroup
	defer maintaining.Wait()
	ctx, cancel := context.WithCancel(cmd.Context())
	defer cancel()
	maintaining.Go(func() { gate.Maintain(ctx) })
	return run(gate)
}

// serveHTTP prints its address, and serves all routes or only some.
func serveHTTP(cmd *cobra.Command, gate *tenant.Gate, only ...string) error {
	listener, address, err := openai.Listen(gate.Settings)
	if err != nil {
		return err
	}
	if !strings.HasPrefix(address, "unix:") {
		if len(only) == 1 {
			address += only[0]
		}
		if all, err := tokens.Store(gate.Settings.TokenDir).List(); err == nil && len(all) == 0 {
			gate.Log.Warn("every request will be refused until there is a token: run `agentvm token create NAME`")
		}
	}
	if _, err := fmt.Fprintln(cmd.OutOrStdout(), address); err != nil {
		return errors.Join(err, listener.Close())
	}
	return openai.New(gate, only...).Serve(cmd.Context(), listener)
}
