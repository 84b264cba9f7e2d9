package mcp

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/agentvm/agentvm/internal/api/backend"
	"github.com/agentvm/agentvm/internal/api/tenant"
	"github.com/agentvm/agentvm/internal/api/transcript"
)

type codeArguments struct {
	Code           string   `json:"code" jsonschema:"Python, as in a notebook cell"`
	TimeoutSeconds *float64 `json:"timeout_seconds,omitempty" jsonschema:"Interrupt the code after this many seconds; variables are kept"`
	target
}

type commandArguments struct {
	Command        string   `json:"command" jsonschema:"A shell command, run with /bin/sh -c"`
	Cwd            string   `json:"cwd,omitempty" jsonschema:"The working directory; /mnt/data by default"`
	Stdin          string   `json:"stdin,omitempty"`
	TimeoutSeconds *float64 `json:"timeout_seconds,omitempty" jsonschema:"Kill the command after this many seconds"`
	Background     bool     `json:"background,omitempty" jsonschema:"Return at once, with an ID for check_command; for servers and long jobs"`
	target
}

type checkArguments struct {
	CommandID string `json:"command_id"`
	Kill      bool   `json:"kill,omitempty" jsonschema:"Kill the command and every process that it started"`
	target
}

func (t tools) addRunning(server *sdk.Server) {
	addInSandbox(t, server, &sdk.Tool{
		Name: "run_code",
		Description: "Run Python in a Jupyter kernel that keeps its variables between calls. Returns what was printed, the value of " +
			"the last expression, any traceback, Matplotlib charts as images, and the files made in /mnt/data.",
	}, t.runCode)
	addInSandbox(t, server, &sdk.Tool{
		Name: "interrupt_code", Description: "Interrupt Python that is still running from an earlier call. Variables are kept.",
	}, func(ctx context.Context, id string, _ target) (reply, error) {
		return reply{text: "Interrupted whatever was running."}, t.account.Interrupt(ctx, id)
	})
	addInSandbox(t, server, &sdk.Tool{
		Name: "run_command", Description: "Run a shell command in the sandbox. Returns its output and exit code.",
	}, func(ctx context.Context, id string, in commandArguments) (reply, error) {
		return commandReply(t.account.RunCommand(ctx, id, tenant.Command{
			Argv: tenant.Shell(in.Command), Dir: in.Cwd, Stdin: in.Stdin, TimeoutSeconds: in.TimeoutSeconds, Background: in.Background,
		}))
	})
	addInSandbox(t, server, &sdk.Tool{
		Name: "check_command", Description: "Get the state and latest output of a background command, or kill it.",
	}, func(ctx context.Context, id string, in checkArguments) (reply, error) {
		if in.Kill {
			return commandReply(t.account.KillCommand(ctx, id, in.CommandID))
		}
		return commandReply(t.account.GetCommand(ctx, id, in.CommandID))
	})
}

func (t tools) runCode(ctx context.Context, id string, in codeArguments) (reply, error) {
	result, err := t.account.RunCode(ctx, id, in.Code, in.TimeoutSeconds)
	r := reply{failed: result.Outcome != backend.Completed}
	r.text = cmp.Or(transcript.Join(
		transcript.Code(result),
		note(result.Outcome == backend.TimedOut, "The code ran out of time, and was interrupted."),
		note(result.Restarted, "The kernel was restarted, so earlier variables are gone."),
		note(result.Truncated, "Some output was left out."),
		note(len(result.Images) > 0, fmt.Sprintf("Images: %d.", len(result.Images))),
		note(len(result.Files) > 0, "Files made or changed:\n"+t.listing(result.Files)),
	), "[No output.]")
	for _, png := range result.Images {
		r.media = append(r.media, &sdk.ImageContent{MIMEType: "image/png", Data: png})
	}
	return r, err
}

func commandReply(result backend.CommandResult, err error) (reply, error) {
	running := result.Outcome == backend.InProgress
	return reply{
		text: transcript.Join(
			strings.ToValidUTF8(string(result.Stdout), "\uFFFD"),
			note(len(result.Stderr) > 0, "stderr"),
			strings.ToValidUTF8(string(result.Stderr), "\uFFFD"),
			note(result.Truncated, "Only the end of the output is shown."),
			note(result.Outcome == backend.TimedOut, "The command ran out of time, and was killed."),
			note(running, "Running, as "+result.ID+"."),
			note(!running, fmt.Sprintf("Exit code %d.", result.ExitCode)),
		),
		failed: result.Outcome == backend.TimedOut || result.Outcome == backend.Completed && result.ExitCode != 0,
	}, err
}
