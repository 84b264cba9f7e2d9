// Package cli implements the agentvm command: its subcommands, help, completion and output.
package cli

import (
	"context"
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

// errReported makes a command fail after it has printed the reason itself.
var errReported = errors.New("reported")

// Run executes a command line, and returns the exit status.
func Run(args []string, stdin io.Reader, stdout, stderr io.Writer) int {
	root := rootCommand(stdout)
	root.SetIn(stdin)
	root.SetArgs(args)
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
		root.PrintErrln("agentvm:", err)
	}
	return 1
}

func rootCommand(stdout io.Writer) *cobra.Command {
	root := &cobra.Command{
		Use: "agentvm", Short: "Inspect and control the microVMs that run this node's containers",
		Version: version.Version, SilenceErrors: true, SilenceUsage: true,
		Example: formatExamples(example{"Check that this machine can run sandboxes", "sudo agentvm doctor"}),
	}
	root.SetOut(stdout)
	config := root.PersistentFlags().String("config", "", "the node's settings `FILE` (default "+settings.DefaultPath+")")
	load := func() (settings.Node, error) { return settings.Load(*config) }
	root.AddCommand(
		lsCommand(load), suspendCommand(load), resumeCommand(load), templateCommand(load), volumeCommand(load),
		policyCommand(load), secretCommand(load), auditCommand(load), captureCommand(load), usageCommand(load), metricsCommand(load),
		installCommand(config), uninstallCommand(config), nodeCommand(config), doctorCommand(load), gcCommand(load),
		serveCommand(config), mcpCommand(config), tokenCommand(), sandboxHookCommand(), sandboxWatchCommand(),
	)
	root.CompletionOptions.SetDefaultShellCompDirective(cobra.ShellCompDirectiveNoFileComp)
	completeFlags(root)

	// Cobra's built-in commands have no examples.
	root.InitDefaultHelpCmd()
	root.InitDefaultCompletionCmd()
	help, _, _ := root.Find([]string{"help"})
	help.Example = formatExamples(example{"Explain a command", "agentvm help policy set"})
	completion, _, _ := root.Find([]string{"completion"})
	completion.Example = formatExamples(example{"Turn on Tab completion in this bash session", "source <(agentvm completion bash)"})
	for _, shell := range completion.Commands() {
		shell.Example = formatExamples(example{"Print the script that this shell must load", shell.CommandPath()})
	}
	return root
}
