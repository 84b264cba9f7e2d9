package cli

import (
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/agentvm/agentvm/internal/settings"
)

// example is a shell command line for --help, and a sentence that says what it does.
type example struct{ purpose, line string }

// newCommand declares a command. Its usage line, such as "capture CONTAINER [FILE]", also determines how its arguments are
// checked and completed. Brackets mark an optional argument, and "..." marks a last argument that may be repeated.
func newCommand(use, short string, examples ...example) *cobra.Command {
	cmd := &cobra.Command{Use: use, Short: short, Example: formatExamples(examples...)}
	params, repeats := strings.Fields(use)[1:], strings.HasSuffix(use, "...")
	cmd.Args = func(_ *cobra.Command, args []string) error {
		missing := slices.DeleteFunc(slices.Clone(params[min(len(args), len(params)):]), isOptional)
		switch {
		case len(missing) > 0:
			return misuse(cmd, "missing "+strings.TrimSuffix(strings.Join(missing, " and "), "..."))
		case len(args) > len(params) && !repeats:
			return misuse(cmd, fmt.Sprintf("unexpected argument %q", args[len(params)]))
		}
		return nil
	}
	cmd.ValidArgsFunction = func(_ *cobra.Command, args []string, typed string) ([]string, cobra.ShellCompDirective) {
		switch {
		case len(args) < len(params):
			return complete(cmd, params[len(args)], typed, nil)
		case repeats:
			return complete(cmd, params[len(params)-1], typed, args)
		}
		return nil, cobra.ShellCompDirectiveNoFileComp
	}
	return cmd
}

func isOptional(param string) bool { return strings.HasSuffix(param, "]") }

func misuse(cmd *cobra.Command, problem string) error {
	cmd.PrintErrf("%s: %s\nUsage: %s\n", cmd.CommandPath(), problem, cmd.UseLine())
	return errReported
}

func formatExamples(examples ...example) (text string) {
	for _, e := range examples {
		text += "\n\n  # " + e.purpose + "\n  " + e.line
	}
	return strings.TrimPrefix(text, "\n\n")
}

// group declares a command that only contains subcommands, and shows their examples. Unlike cobra's default, it fails on an
// unknown subcommand.
func group(name, short string, commands ...*cobra.Command) *cobra.Command {
	cmd := &cobra.Command{Use: name, Short: short, RunE: func(cmd *cobra.Command, args []string) error {
		if len(args) == 0 {
			return cmd.Help()
		}
		return fmt.Errorf("unknown command %q: `agentvm %s --help` lists them", args[0], name)
	}}
	for _, sub := range commands {
		cmd.AddCommand(sub)
		cmd.Example = strings.TrimPrefix(cmd.Example+"\n\n"+sub.Example, "\n\n")
	}
	return cmd
}

// loader opens what a command works on. It is called after the flags are parsed, because they name the settings file.
type loader[T any] func() (T, error)

type nodeLoader = loader[settings.Node]

// then returns a RunE function that calls load and passes the result to run.
func (load loader[T]) then(run func(loaded T, args []string) error) func(*cobra.Command, []string) error {
	return func(_ *cobra.Command, args []string) error {
		loaded, err := load()
		if err != nil {
			return err
		}
		return run(loaded, args)
	}
}
