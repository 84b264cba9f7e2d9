// Package cli is the agentvm command.
package cli

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/version"
)

// errReported fails a command that has already said why.
var errReported = errors.New("reported")

// Run carries out a command line, and returns the exit status.
func Run(args []string, stdout, stderr io.Writer) int {
	root := &cobra.Command{
		Use:           "agentvm",
		Short:         "Inspect the microVMs that run this node's containers",
		Version:       version.Version,
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	config := root.PersistentFlags().String("config", "", "the node's settings (default "+settings.DefaultPath+")")
	load := func() (settings.Node, error) { return settings.Load(*config) }
	root.AddCommand(doctorCommand(load), lsCommand(load))
	root.SetArgs(args)
	root.SetOut(stdout)
	root.SetErr(stderr)

	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	defer stop()
	err := root.ExecuteContext(ctx)
	if err == nil {
		return 0
	}
	if err != errReported {
		_, _ = fmt.Fprintln(stderr, "agentvm:", err)
	}
	return 1
}

// printJSON prints a listing, which is an array even when it is empty.
func printJSON[T any](w io.Writer, rows []T) error {
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	return encoder.Encode(append([]T{}, rows...))
}
