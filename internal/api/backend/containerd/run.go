package containerd

import (
	"bytes"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/agentvm/agentvm/internal/api/backend"
	"github.com/agentvm/agentvm/internal/api/toolbox"
)

// maxChanged bounds the files in the result of a run.
const maxChanged = 1000

// RunCode sets no deadline, because it may wait behind a run that has no timeout.
func (s *service) RunCode(ctx context.Context, ref backend.Ref, code backend.Code) (backend.CodeResult, error) {
	reply, err := s.call(ctx, ref, toolbox.Request{Op: toolbox.OpCode, Code: code.Source, Timeout: code.Timeout, MaxFiles: maxChanged}, nil)
	if err != nil {
		return backend.CodeResult{}, err
	}
	return codeResult(reply, s.MaxOutput)
}

// codeResult applies the limits to a reply again, because the guest is not trusted to have done so.
func codeResult(reply toolbox.Reply, limit int) (backend.CodeResult, error) {
	r := backend.CodeResult{Outcome: backend.Outcome(reply.Outcome), Restarted: reply.Restarted}
	if !slices.Contains([]backend.Outcome{backend.Completed, backend.Failed, backend.Interrupted, backend.TimedOut}, r.Outcome) || (r.Outcome == backend.Completed) != (reply.Exception == nil) {
		return backend.CodeResult{}, sandboxError("its code ended as %.40q", reply.Outcome)
	}
	r.Files, r.Truncated = filesOf(reply, maxChanged)
	cut := func(text string, limit int) string {
		r.Truncated = r.Truncated || len(text) > limit
		return strings.ToValidUTF8(text[:min(len(text), limit)], "")
	}
	r.Stdout, r.Stderr, r.Value = cut(string(reply.Stdout), limit), cut(string(reply.Stderr), limit), cut(reply.Value, limit)
	if e := reply.Exception; e != nil {
		r.Error = &backend.CodeError{Name: cut(e.Name, 256), Value: cut(e.Value, limit)}
		room := limit
		for _, entry := range e.Traceback {
			if kept := cut(entry, room); kept != "" {
				r.Error.Traceback, room = append(r.Error.Traceback, kept), room-len(kept)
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

func (s *service) Interrupt(ctx context.Context, ref backend.Ref) error {
	_, err := s.quickCall(ctx, ref, toolbox.Request{Op: toolbox.OpInterrupt})
	return err
}

// checkProgram refuses arguments and variables that execve cannot pass.
func checkProgram(argv []string, dir string, env map[string]string) error {
	texts := append([]string{dir}, argv...)
	for name, value := range env {
		texts = append(texts, name, value)
		if name == "" || strings.Contains(name, "=") {
			return backend.Invalid("%.80q is not the name of a variable", name)
		}
	}
	if slices.ContainsFunc(texts, func(text string) bool { return strings.ContainsRune(text, 0) }) {
		return backend.Invalid("a command, its directory and its variables cannot have a NUL")
	}
	return nil
}

func commandRequest(c backend.Command, op toolbox.Op) (toolbox.Request, error) {
	r := toolbox.Request{Op: op, ID: commandID.new(), Argv: c.Argv, Dir: c.Dir, Env: c.Env, Stdin: c.Stdin, Timeout: c.Timeout}
	if len(c.Argv) == 0 || c.Argv[0] == "" {
		return r, backend.Invalid("the command is empty")
	}
	return r, checkProgram(c.Argv, c.Dir, c.Env)
}

func (s *service) RunCommand(ctx context.Context, ref backend.Ref, command backend.Command, stream func(backend.Chunk) error) (backend.CommandResult, error) {
	r, err := commandRequest(command, toolbox.OpRun)
	if err != nil {
		return backend.CommandResult{}, err
	}
	r.Stream = stream != nil
	if r.Timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = s.withCallTimeout(ctx, r.Timeout)
		defer cancel()
	}
	reply, err := s.call(ctx, ref, r, stream)
	return s.commandResult(r.ID, reply, err)
}

func (s *service) StartCommand(ctx context.Context, ref backend.Ref, command backend.Command) (backend.CommandResult, error) {
	r, err := commandRequest(command, toolbox.OpStart)
	if err != nil {
		return backend.CommandResult{}, err
	}
	reply, err := s.quickCall(ctx, ref, r)
	return s.commandResult(r.ID, reply, err)
}

func (s *service) GetCommand(ctx context.Context, ref backend.Ref, id string) (backend.CommandResult, error) {
	return s.callOnCommand(ctx, ref, toolbox.OpGet, id)
}

func (s *service) KillCommand(ctx context.Context, ref backend.Ref, id string) (backend.CommandResult, error) {
	return s.callOnCommand(ctx, ref, toolbox.OpKill, id)
}

func (s *service) callOnCommand(ctx context.Context, ref backend.Ref, op toolbox.Op, id string) (backend.CommandResult, error) {
	if !commandID.matches(id) {
		return backend.CommandResult{}, fmt.Errorf("command %.80q: %w", id, backend.ErrNotFound)
	}
	reply, err := s.quickCall(ctx, ref, toolbox.Request{Op: op, ID: id})
	return s.commandResult(id, reply, err)
}

func (s *service) commandResult(id string, reply toolbox.Reply, err error) (backend.CommandResult, error) {
	if err != nil {
		return backend.CommandResult{}, err
	}
	r := backend.CommandResult{ID: id, Outcome: backend.Outcome(reply.Outcome), ExitCode: reply.ExitCode, Truncated: reply.Truncated}
	if !slices.Contains([]backend.Outcome{backend.InProgress, backend.Completed, backend.TimedOut, backend.Killed}, r.Outcome) || r.ExitCode < 0 || r.ExitCode > 255 {
		return backend.CommandResult{}, sandboxError("its command ended as %.40q, with status %d", reply.Outcome, reply.ExitCode)
	}
	end := func(text []byte) []byte {
		r.Truncated = r.Truncated || len(text) > s.MaxOutput
		return text[max(0, len(text)-s.MaxOutput):]
	}
	r.Stdout, r.Stderr = end(reply.Stdout), end(reply.Stderr)
	return r, nil
}
