package openai

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/http"
	"unicode/utf8"

	"github.com/agentvm/agentvm/internal/api/backend"
	"github.com/agentvm/agentvm/internal/api/tenant"
)

type commandObject struct {
	ID          string `json:"id"`
	Object      string `json:"object"`
	ContainerID string `json:"container_id"`
	Status      string `json:"status"`
	ExitCode    *int   `json:"exit_code"`
	Stdout      string `json:"stdout"`
	Stderr      string `json:"stderr"`
	Truncated   bool   `json:"truncated"`
	Restarted   bool   `json:"restarted"`
}

func commandOf(c call, r backend.CommandResult) *commandObject {
	o := &commandObject{r.ID, "container.command", c.container(), string(r.Outcome), nil, string(r.Stdout), string(r.Stderr), r.Truncated, c.restarted()}
	if r.Outcome != backend.InProgress {
		o.ExitCode = &r.ExitCode
	}
	return o
}

func (d *Dialect) runCommand(c call) (any, error) {
	var body struct {
		Command        string            `json:"command"`
		Argv           []string          `json:"argv"`
		Cwd            string            `json:"cwd"`
		Env            map[string]string `json:"env"`
		Stdin          string            `json:"stdin"`
		TimeoutSeconds *float64          `json:"timeout_seconds"`
		Stream         bool              `json:"stream"`
		Background     bool              `json:"background"`
	}
	switch err := cmp.Or(c.decode(&body), refuseRetry(c)); {
	case err != nil:
		return nil, err
	case (body.Command == "") == (len(body.Argv) == 0):
		return nil, invalid("command", "or argv is required, but not both")
	case body.Stream && body.Background:
		return nil, invalid("stream", "cannot go with background")
	case body.Command != "":
		body.Argv = tenant.Shell(body.Command)
	}
	command := tenant.Command{Argv: body.Argv, Dir: body.Cwd, Env: body.Env, Stdin: body.Stdin, TimeoutSeconds: body.TimeoutSeconds, Background: body.Background}
	if body.Stream {
		return nil, d.streamCommand(c, command)
	}
	result, err := c.account.RunCommand(c.r.Context(), c.container(), command)
	return commandOf(c, result), err
}

func getCommand(c call) (any, error) {
	result, err := c.account.GetCommand(c.r.Context(), c.container(), c.r.PathValue("command_id"))
	return commandOf(c, result), err
}

func killCommand(c call) (any, error) {
	result, err := c.account.KillCommand(c.r.Context(), c.container(), c.r.PathValue("command_id"))
	return commandOf(c, result), err
}

type commandEvent struct {
	Type    string         `json:"type"`
	Text    string         `json:"text,omitempty"`
	Command *commandObject `json:"command,omitempty"`
	Error   *errorObject   `json:"error,omitempty"`
}

// eventStream writes server-sent events. It sends no header before the first event, so that a refusal still gets its HTTP status.
type eventStream struct {
	w       http.ResponseWriter
	started bool
	// partial holds, for stdout and stderr, the first bytes of a UTF-8 character that the next chunk will complete.
	partial map[string][]byte
}

func (e *eventStream) send(event commandEvent) error {
	e.started = true
	e.w.Header().Set("Content-Type", "text/event-stream")
	data, _ := json.Marshal(event) // These types always encode.
	if _, err := fmt.Fprintf(e.w, "event: %s\ndata: %s\n\n", event.Type, data); err != nil {
		return err
	}
	return http.NewResponseController(e.w).Flush()
}

func (e *eventStream) output(chunk backend.Chunk) error {
	name := "stdout"
	if chunk.Stderr {
		name = "stderr"
	}
	data := append(e.partial[name], chunk.Data...)
	whole := len(data)
	for i := max(len(data)-utf8.UTFMax+1, 0); i < whole; i++ {
		if !utf8.FullRune(data[i:]) {
			whole = i
		}
	}
	e.partial[name] = data[whole:]
	if whole == 0 {
		return nil
	}
	return e.send(commandEvent{Type: name, Text: string(data[:whole])})
}

func (d *Dialect) streamCommand(c call, command tenant.Command) error {
	events := &eventStream{w: c.w, partial: map[string][]byte{}}
	command.Stream = events.output
	result, err := c.account.RunCommand(c.r.Context(), c.container(), command)
	if err != nil && !events.started {
		return err
	}
	// From here on, a send fails only if the client has disconnected.
	for name, rest := range events.partial {
		if len(rest) > 0 {
			_ = events.send(commandEvent{Type: name, Text: string(rest)})
		}
	}
	last := commandEvent{Type: "exit", Command: commandOf(c, result)}
	if err != nil {
		_, object := d.describeError(c.w, c.r, err)
		last = commandEvent{Type: "error", Error: &object}
	}
	_ = events.send(last)
	return nil
}
