package cli

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/agentvm/agentvm/internal/sandbox/control"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/rpc"
)

// callEach sends a request to each named container. It continues after a failure, and names the container in the error.
func callEach[Request any](ctx context.Context, node settings.Node, names []string, method rpc.Method[Request, rpc.Nothing], request Request) (errs error) {
	for _, name := range names {
		record, err := findSandbox(node, name)
		if err != nil {
			errs = errors.Join(errs, err)
		} else if _, err := control.Call(ctx, record, method, request); err != nil {
			errs = errors.Join(errs, fmt.Errorf("%s: %w", name, err))
		}
	}
	return errs
}

func suspendCommand(load nodeLoader) *cobra.Command {
	cmd := newCommand("suspend CONTAINER...", "Save a container's VM to disk and free its memory, until something needs it",
		example{"Suspend the container web, and wake it in two hours at the latest", "sudo agentvm suspend web --until 2h"})
	until := cmd.Flags().String("until", "", "also wake it after a duration (90s, 8h) or at a time (2030-01-02T15:04:05Z)")
	cmd.RunE = load.then(func(node settings.Node, args []string) (err error) {
		var at time.Time
		if cmd.Flags().Changed("until") {
			if at, err = parseFuture(*until, time.Now()); err != nil {
				return fmt.Errorf("--until: %w", err)
			}
		}
		return callEach(cmd.Context(), node, args, control.Suspend, at)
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

func resumeCommand(load nodeLoader) *cobra.Command {
	cmd := newCommand("resume CONTAINER...", "Wake a suspended container", example{"Wake the container web now", "sudo agentvm resume web"})
	cmd.RunE = load.then(func(node settings.Node, args []string) error {
		return callEach(cmd.Context(), node, args, control.Resume, rpc.Nothing{})
	})
	return cmd
}
