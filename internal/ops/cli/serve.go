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

	"github.com/agentvm/agentvm/internal/api"
	"github.com/agentvm/agentvm/internal/api/backend/containerd"
	"github.com/agentvm/agentvm/internal/api/config"
	"github.com/agentvm/agentvm/internal/api/mcp"
	"github.com/agentvm/agentvm/internal/api/tenant"
	"github.com/agentvm/agentvm/internal/api/tokens"
	"github.com/agentvm/agentvm/internal/policy"
	"github.com/agentvm/agentvm/internal/settings"
)

const apiSettingsHelp = "the API's settings `FILE` (default " + config.DefaultPath + ")"

// apiFlags are the flags that serve and mcp share.
type apiFlags struct {
	nodeSettings            *string
	settings, image, listen string
}

func newAPIFlags(cmd *cobra.Command, nodeSettings *string, listenHelp string) *apiFlags {
	f := &apiFlags{nodeSettings: nodeSettings}
	cmd.Flags().StringVar(&f.settings, "settings", "", apiSettingsHelp)
	cmd.Flags().StringVar(&f.image, "image", "", "the default image for sandboxes; pull it into containerd first")
	cmd.Flags().StringVar(&f.listen, "listen", "", listenHelp)
	return f
}

func serveCommand(nodeSettings *string) *cobra.Command {
	cmd := newCommand("serve", "Serve sandboxes over HTTP: OpenAI's containers API, code, commands and MCP",
		example{"Serve sandboxes of IMAGE to local clients that have a token", "sudo agentvm serve --image IMAGE --listen 127.0.0.1:8080"})
	f := newAPIFlags(cmd, nodeSettings, "unix:PATH or HOST:PORT (default unix:/run/agentvm/api.sock)")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		return f.withGate(cmd, func(gate *tenant.Gate) error { return serveHTTP(cmd, gate) })
	}
	return cmd
}

func mcpCommand(nodeSettings *string) *cobra.Command {
	cmd := newCommand("mcp", "Offer sandboxes as MCP tools, on standard input and output or over HTTP",
		example{"Let the AI assistant that starts this command run code in sandboxes of IMAGE", "sudo agentvm mcp --image IMAGE"})
	f := newAPIFlags(cmd, nodeSettings, "serve streamable HTTP on unix:PATH or HOST:PORT, with the API's tokens")
	owner := cmd.Flags().String("as", tokens.Local, "use the sandboxes, quota and balance of the token `TOKEN_NAME`")
	sandbox := cmd.Flags().String("sandbox", mcp.DefaultSandbox, "the name of the sandbox for calls that give no ID")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if f.listen != "" && (cmd.Flags().Changed("as") || cmd.Flags().Changed("sandbox")) {
			return errors.New("--as and --sandbox do not go with --listen: there each client sends its token, and may add ?sandbox=NAME to the URL")
		}
		if err := tokens.CheckName(*owner); err != nil {
			return err
		}
		return f.withGate(cmd, func(gate *tenant.Gate) error {
			if f.listen != "" {
				return serveHTTP(cmd, gate, api.MCPRoute)
			}
			return mcp.ServeStream(cmd.Context(), cmd.InOrStdin(), cmd.OutOrStdout(), gate.Account(*owner), *sandbox)
		})
	}
	return cmd
}

func (f *apiFlags) load() (node settings.Node, s config.Settings, err error) {
	node, nodeErr := settings.Load(*f.nodeSettings)
	s, apiErr := config.Load(f.settings)
	if err := cmp.Or(nodeErr, apiErr); err != nil {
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

// withGate connects to containerd, and maintains the API's sandboxes in the background until run returns.
func (f *apiFlags) withGate(cmd *cobra.Command, run func(*tenant.Gate) error) (err error) {
	node, s, err := f.load()
	if err != nil {
		return err
	}
	log := slog.New(slog.NewTextHandler(cmd.ErrOrStderr(), nil))
	service, err := containerd.Open(cmd.Context(), containerd.Config{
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

// serveHTTP prints the listening address, and serves the routes in only, or all routes if only is empty.
func serveHTTP(cmd *cobra.Command, gate *tenant.Gate, only ...string) error {
	listener, address, err := api.Listen(gate.Settings)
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
	return api.New(gate, only...).Serve(cmd.Context(), listener)
}
