// Package cli is the agentvm command.
package cli

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/version"
)

// errReported fails a command that has already said why.
var errReported = errors.New("reported")

// Run carries out a command line, and returns the exit status.
func Run(args []string, stdin io.Reader, stdout, stderr io.Writer) int {
	root := &cobra.Command{
		Use:           "agentvm",
		Short:         "Inspect and control the microVMs that run this node's containers",
		Version:       version.Version,
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	config := root.PersistentFlags().String("config", "", "the node's settings (default "+settings.DefaultPath+")")
	load := func() (settings.Node, error) { return settings.Load(*config) }
	root.AddCommand(sandboxHookCommand())
	root.AddCommand(doctorCommand(load), gcCommand(load), lsCommand(load), policyCommand(load), secretCommand(load), auditCommand(load), captureCommand(load))
	root.AddCommand(suspendCommand(load), resumeCommand(load), templateCommand(load), volumeCommand(load), usageCommand(load), metricsCommand(load))
	root.AddCommand(installCommand(config), uninstallCommand(config), nodeCommand(config))
	root.AddCommand(serveCommand(config), mcpCommand(config), tokenCommand())
	root.SetIn(stdin)
	root.SetArgs(args)
	root.SetOut(stdout)
	root.SetErr(stderr)

	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	defer stop()
	err := root.ExecuteContext(ctx)
	if err == nil {
		return 0
	}
	if errors.Is(err, fs.ErrPermission) {
		err = fmt.Errorf("%w: run this as root", err)
	}
	if err != errReported {
		_, _ = fmt.Fprintln(stderr, "agentvm:", err)
	}
	return 1
}

// loader reads the settings that the command line names.
type loader func() (settings.Node, error)

func (load loader) then(run func(node settings.Node, args []string) error) func(*cobra.Command, []string) error {
	return func(_ *cobra.Command, args []string) error {
		node, err := load()
		if err != nil {
			return err
		}
		return run(node, args)
	}
}

// group is a command that only has others. Unlike cobra's own, it fails if none of them is named.
func group(name, short string, commands ...*cobra.Command) *cobra.Command {
	cmd := &cobra.Command{Use: name, Short: short, RunE: func(cmd *cobra.Command, args []string) error {
		if len(args) == 0 {
			return cmd.Help()
		}
		return fmt.Errorf("unknown command %q: `agentvm %s --help` lists them", args[0], name)
	}}
	cmd.AddCommand(commands...)
	return cmd
}

// listCommand prints the rows that list could read, and then fails for any that it could not.
func listCommand[T any](load loader, short string, printTable func(io.Writer, []T) error, list func(settings.Node) ([]T, error)) *cobra.Command {
	cmd := &cobra.Command{Use: "ls", Aliases: []string{"list"}, Short: short, Args: cobra.NoArgs}
	asJSON := cmd.Flags().Bool("json", false, "print JSON")
	cmd.RunE = load.then(func(node settings.Node, _ []string) error {
		rows, err := list(node)
		if *asJSON {
			return errors.Join(printJSON(cmd.OutOrStdout(), rows), err)
		}
		return errors.Join(printTable(cmd.OutOrStdout(), rows), err)
	})
	return cmd
}

// printJSON prints a listing, which is an array even when it is empty.
func printJSON[T any](w io.Writer, rows []T) error {
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	return encoder.Encode(append([]T{}, rows...))
}
