package cli

import (
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/agentvm/agentvm/internal/sandbox"
	"github.com/agentvm/agentvm/internal/sandbox/control"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/rpc"
)

// forEachSandbox goes on past a failure, and names the container in it.
func forEachSandbox(node settings.Node, names []string, do func(socket string) error) (err error) {
	for _, name := range names {
		record, failure := findSandbox(node, name)
		if failure == nil {
			if failure = do(sandbox.ControlSocket(record.Path)); failure != nil {
				failure = fmt.Errorf("%s: %w", name, failure)
			}
		}
		err = errors.Join(err, failure)
	}
	return err
}

func someContainers(_ *cobra.Command, args []string) error {
	if len(args) == 0 {
		return errors.New("name a container; `agentvm ls` lists them")
	}
	return nil
}

func suspendCommand(load loader) *cobra.Command {
	cmd := &cobra.Command{Use: "suspend CONTAINER...", Short: "Put a container's VM on disk, until something needs it", Args: someContainers}
	until := cmd.Flags().String("until", "", "also wake it after a time (90s, 8h), or at one (2030-01-02T15:04:05Z)")
	cmd.RunE = load.then(func(node settings.Node, args []string) (err error) {
		var at time.Time
		if cmd.Flags().Changed("until") {
			if at, err = parseFuture(*until, time.Now()); err != nil {
				return fmt.Errorf("--until: %w", err)
			}
		}
		return forEachSandbox(node, args, func(socket string) error {
			_, err := control.Call(cmd.Context(), socket, control.Suspend, at)
			return err
		})
	})
	return cmd
}

func parseFuture(text string, now time.Time) (time.Time, error) {
	at, err := time.Parse(time.RFC3339, text)
	if d, notDuration := time.ParseDuration(text); notDuration == nil {
		at, err = now.Add(d), nil
	}
	switch {
	case err != nil:
		return at, fmt.Errorf("%q is neither a length of time, such as 90s or 8h, nor a time such as 2030-01-02T15:04:05Z", text)
	case !at.After(now):
		return at, fmt.Errorf("%q is not in the future", text)
	}
	return at, nil
}

func resumeCommand(load loader) *cobra.Command {
	cmd := &cobra.Command{Use: "resume CONTAINER...", Short: "Wake a suspended container", Args: someContainers}
	cmd.RunE = load.then(func(node settings.Node, args []string) error {
		return forEachSandbox(node, args, func(socket string) error {
			_, err := control.Call(cmd.Context(), socket, control.Resume, rpc.Nothing{})
			return err
		})
	})
	return cmd
}
