package backend

import (
	"bytes"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/agentvm/agentvm/internal/api/toolbox"
)

// maxChanged bounds the files in the result of a run.
const maxChanged = 1000

// RunCode has no deadline but its caller's, since it may wait behind a run that has no timeout.
func (s *service) RunCode(ctx context.Context, ref Ref, code Code) (CodeResult, error) {
	if code.Timeout < 0 {
		return CodeResult{}, fmt.Errorf("%w: the timeout is below zero", ErrInvalid)
	}
	reply, err := s.do(ctx, ref, toolbox.Request{Op: toolbox.OpCode, Code: code.Source, Timeout: code.Timeout, MaxFiles: maxChanged}, nil)
	if err != nil {
		return CodeResult{}, err
	}
	return codeResult(reply, s.MaxOutput)
}

// codeResult holds the reply to the limits again, since the sandbox may not have.
func codeResult(reply toolbox.Reply, limit int) (CodeResult, error) {
	r := CodeResult{Outcome: Outcome(reply.Outcome), Restarted: reply.Restarted}
	if !slices.Contains([]Outcome{Completed, Failed, Interrupted, TimedOut}, r.Outcome) || (r.Outcome == Completed) != (reply.Exception == nil) {
		return CodeResult{}, broken("its code ended as %.40q", reply.Outcome)
	}
	r.Files, r.Truncated = filesOf(reply, maxChanged)
	cut := func(text string, limit int) string {
		r.Truncated = r.Truncated || len(text) > limit
		return strings.ToValidUTF8(text[:min(len(text), limit)], "")
	}
	r.Stdout, r.Stderr, r.Value = cut(string(reply.Stdout), limit), cut(string(reply.Stderr), limit), cut(reply.Value, limit)
	if e := reply.Exception; e != nil {
		r.Error = &CodeError{Name: cut(e.Name, 256), Value: cut(e.Value, limit)}
		room := limit
		for _, entry := range e.Traceback {
			if entry = cut(entry, room); entry != "" {
				r.Error.Traceback, room = append(r.Error.Traceback, entry), room-len(entry)
			}
		}
	}
	room := toolbox.MaxImageBytes
	for _, image := range reply.Images {
		if len(r.Images) == toolbox.MaxImages || len(image) > room || !bytes.HasPrefix(image, []byte("\x89PNG\r\n\x1a\n")) {
			r.Truncated = true
			continue
		}
		r.Images, room = append(r.Images, image), room-len(image)
	}
	return r, nil
}

func (s *service) Interrupt(ctx context.Context, ref Ref) error {
	_, err := s.ask(ctx, ref, toolbox.Request{Op: toolbox.OpInterrupt})
	return err
}

// checkProgram refuses what no process can be given.
func checkProgram(argv []string, dir string, env map[string]string) error {
	texts := append([]string{dir}, argv...)
	for name, value := range env {
		if texts = append(texts, name, value); name == "" || strings.Contains(name, "=") {
			return fmt.Errorf("%w: %.80q is not the name of a variable", ErrInvalid, name)
		}
	}
	if slices.ContainsFunc(texts, func(text string) bool { return strings.ContainsRune(text, 0) }) {
		return fmt.Errorf("%w: a command, its directory and its variables cannot have a NUL", ErrInvalid)
	}
	return nil
}

func (c Command) request(op toolbox.Op) (toolbox.Request, error) {
	r := toolbox.Request{Op: op, ID: commandID.new(), Argv: c.Argv, Dir: c.Dir, Env: c.Env, Stdin: c.Stdin, Timeout: c.Timeout}
	switch {
	case len(c.Argv) == 0 || c.Argv[0] == "":
		return r, fmt.Errorf("%w: the command is empty", ErrInvalid)
	case c.Timeout < 0:
		return r, fmt.Errorf("%w: the timeout is below zero", ErrInvalid)
	}
	return r, checkProgram(c.Argv, c.Dir, c.Env)
}

func (s *service) RunCommand(ctx context.Context, ref Ref, command Command, stream func(Chunk) error) (CommandResult, error) {
	r, err := command.request(toolbox.OpRun)
	if err != nil {
		return CommandResult{}, err
	}
	if r.Stream = stream != nil; r.Timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = s.bounded(ctx, r.Timeout)
		defer cancel()
	}
	reply, err := s.do(ctx, ref, r, stream)
	return s.commandResult(r.ID, reply, err)
}

func (s *service) StartCommand(ctx context.Context, ref Ref, command Command) (CommandResult, error) {
	r, err := command.request(toolbox.OpStart)
	if err != nil {
		return CommandResult{}, err
	}
	reply, err := s.ask(ctx, ref, r)
	return s.commandResult(r.ID, reply, err)
}

func (s *service) GetCommand(ctx context.Context, ref Ref, id string) (CommandResult, error) {
	return s.askCommand(ctx, ref, toolbox.OpGet, id)
}

func (s *service) KillCommand(ctx context.Context, ref Ref, id string) (CommandResult, error) {
	return s.askCommand(ctx, ref, toolbox.OpKill, id)
}

func (s *service) askCommand(ctx context.Context, ref Ref, op toolbox.Op, id string) (CommandResult, error) {
	if !commandID.matches(id) {
		return CommandResult{}, fmt.Errorf("command %.80q: %w", id, ErrNotFound)
	}
	reply, err := s.ask(ctx, ref, toolbox.Request{Op: op, ID: id})
	return s.commandResult(id, reply, err)
}

func (s *service) commandResult(id string, reply toolbox.Reply, err error) (CommandResult, error) {
	if err != nil {
		return CommandResult{}, err
	}
	r := CommandResult{ID: id, Outcome: Outcome(reply.Outcome), ExitCode: reply.ExitCode, Truncated: reply.Truncated}
	if !slices.Contains([]Outcome{InProgress, Completed, TimedOut, Killed}, r.Outcome) || r.ExitCode < 0 || r.ExitCode > 255 {
		return CommandResult{}, broken("its command ended as %.40q, with status %d", reply.Outcome, reply.ExitCode)
	}
	end := func(text []byte) []byte {
		r.Truncated = r.Truncated || len(text) > s.MaxOutput
		return text[max(0, len(text)-s.MaxOutput):]
	}
	r.Stdout, r.Stderr = end(reply.Stdout), end(reply.Stderr)
	return r, nil
}
