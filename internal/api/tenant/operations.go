package tenant

import (
	"context"
	"fmt"
	"io"
	"net"
	"time"

	"github.com/agentvm/agentvm/internal/api/backend"
	"github.com/agentvm/agentvm/internal/settings"
)

// Get wakes nothing, so like List, Delete and Suspend it works when the balance is spent.
func (a *Account) Get(ctx context.Context, id string) (backend.Sandbox, error) {
	return a.gate.service.Get(ctx, a.ref(id))
}

// List returns the token's sandboxes, oldest first.
func (a *Account) List(ctx context.Context) ([]backend.Sandbox, error) {
	return a.gate.service.List(ctx, a.Token)
}

// Delete removes a sandbox and its files.
func (a *Account) Delete(ctx context.Context, id string) error {
	return a.gate.service.Delete(ctx, a.ref(id))
}

// Suspend puts a sandbox on disk until something needs it, or until a time that is not zero.
func (a *Account) Suspend(ctx context.Context, id string, until time.Time) (backend.Sandbox, error) {
	if until.IsZero() {
		return a.gate.service.Suspend(ctx, a.ref(id), until)
	}
	return awakeFor(ctx, a, func(ctx context.Context) (backend.Sandbox, error) { // An alarm is a way to wake it.
		return a.gate.service.Suspend(ctx, a.ref(id), until)
	})
}

// Resume wakes a sandbox.
func (a *Account) Resume(ctx context.Context, id string) (backend.Sandbox, error) {
	return awakeFor(ctx, a, func(ctx context.Context) (backend.Sandbox, error) { return a.gate.service.Resume(ctx, a.ref(id)) })
}

// FileTooLarge is the refusal of a file over the limit.
func (g *Gate) FileTooLarge() error {
	return fmt.Errorf("%w: a file may have at most %s (%d bytes)", ErrTooLarge, g.Settings.Limits.File, int64(g.Settings.Limits.File))
}

type boundedFile struct {
	io.Reader
	left settings.Size
	gate *Gate
}

func (f *boundedFile) Read(p []byte) (int, error) {
	n, err := f.Reader.Read(p)
	if f.left -= settings.Size(n); f.left < 0 {
		return 0, f.gate.FileTooLarge()
	}
	return n, err
}

// WriteFile writes nothing if content fails, or is over the limit.
func (a *Account) WriteFile(ctx context.Context, id, path string, content io.Reader) (backend.File, error) {
	return awakeFor(ctx, a, func(ctx context.Context) (backend.File, error) {
		return a.gate.service.WriteFile(ctx, a.ref(id), path, &boundedFile{content, a.gate.Settings.Limits.File, a.gate})
	})
}

// ReadFile lends a file's content to use.
func (a *Account) ReadFile(ctx context.Context, id, path string, use func(backend.File, io.Reader) error) error {
	return a.awake(ctx, func(ctx context.Context) error {
		file, content, err := a.gate.service.ReadFile(ctx, a.ref(id), path)
		if err != nil {
			return err
		}
		defer content.Close() //nolint:errcheck // It is only read.
		return use(file, content)
	})
}

// StatFile describes a file.
func (a *Account) StatFile(ctx context.Context, id, path string) (backend.File, error) {
	return awakeFor(ctx, a, func(ctx context.Context) (backend.File, error) {
		return a.gate.service.StatFile(ctx, a.ref(id), path)
	})
}

// ListFiles returns the files below dir, oldest first.
func (a *Account) ListFiles(ctx context.Context, id, dir string) (files []backend.File, truncated bool, err error) {
	err = a.awake(ctx, func(ctx context.Context) error {
		files, truncated, err = a.gate.service.ListFiles(ctx, a.ref(id), dir)
		return err
	})
	return files, truncated, err
}

// Touch stands for a request that is answered from what the sandbox has said before.
func (a *Account) Touch(ctx context.Context, id string) error {
	return a.awake(ctx, func(ctx context.Context) error {
		done, err := a.gate.service.Use(ctx, a.ref(id))
		if err == nil {
			done()
		}
		return err
	})
}

// DeleteFile removes a file.
func (a *Account) DeleteFile(ctx context.Context, id, path string) error {
	return a.awake(ctx, func(ctx context.Context) error { return a.gate.service.DeleteFile(ctx, a.ref(id), path) })
}

// timeout checks a caller's timeout_seconds. In the background, there is no default, and only a nominal limit.
func (a *Account) timeout(seconds *float64, background bool) (time.Duration, error) {
	usual, most := time.Duration(a.gate.Settings.Defaults.Timeout), time.Duration(a.gate.Settings.Limits.Timeout)
	if background {
		usual, most = 0, 365*24*time.Hour
	}
	switch {
	case seconds == nil:
		return usual, nil
	case *seconds <= 0 || *seconds > most.Seconds():
		return 0, Invalid("timeout_seconds must be above 0 and at most %.0f", most.Seconds())
	}
	return max(time.Duration(*seconds*float64(time.Second)), time.Millisecond), nil
}

// RunCode runs Python on the sandbox's kernel.
func (a *Account) RunCode(ctx context.Context, id, source string, timeoutSeconds *float64) (backend.CodeResult, error) {
	timeout, err := a.timeout(timeoutSeconds, false)
	if err != nil {
		return backend.CodeResult{}, err
	}
	return awakeFor(ctx, a, func(ctx context.Context) (backend.CodeResult, error) {
		// The sandbox keeps the timeout, unless its code has tampered with that. The run may wait behind another.
		limit := timeout + time.Duration(a.gate.Settings.Limits.Timeout) + time.Minute
		ctx, cancel := context.WithTimeoutCause(ctx, limit, fmt.Errorf("%w: it did not answer within %s", backend.ErrSandbox, limit))
		defer cancel()
		return a.gate.service.RunCode(ctx, a.ref(id), backend.Code{Source: source, Timeout: timeout})
	})
}

// Interrupt stops the code that runs.
func (a *Account) Interrupt(ctx context.Context, id string) error {
	return a.stopping(ctx, func(ctx context.Context) error { return a.gate.service.Interrupt(ctx, a.ref(id)) })
}

// Command is a caller's wish to run a program.
type Command struct {
	Argv           []string
	Dir, Stdin     string
	Env            map[string]string
	TimeoutSeconds *float64
	Background     bool
	// Stream, unless it is nil, takes the output in place of the result.
	Stream func(backend.Chunk) error
}

// Shell is the Argv of a shell's command.
func Shell(command string) []string { return []string{"/bin/sh", "-c", command} }

// RunCommand waits for the command's end, unless it is in the background.
func (a *Account) RunCommand(ctx context.Context, id string, c Command) (backend.CommandResult, error) {
	timeout, err := a.timeout(c.TimeoutSeconds, c.Background)
	if err != nil {
		return backend.CommandResult{}, err
	}
	command := backend.Command{Argv: c.Argv, Dir: c.Dir, Env: c.Env, Stdin: []byte(c.Stdin), Timeout: timeout}
	return awakeFor(ctx, a, func(ctx context.Context) (backend.CommandResult, error) {
		if c.Background {
			return a.gate.service.StartCommand(ctx, a.ref(id), command)
		}
		return a.gate.service.RunCommand(ctx, a.ref(id), command, c.Stream)
	})
}

// GetCommand returns a background command's state.
func (a *Account) GetCommand(ctx context.Context, id, command string) (backend.CommandResult, error) {
	return awakeFor(ctx, a, func(ctx context.Context) (backend.CommandResult, error) {
		return a.gate.service.GetCommand(ctx, a.ref(id), command)
	})
}

// KillCommand ends a background command.
func (a *Account) KillCommand(ctx context.Context, id, command string) (result backend.CommandResult, err error) {
	err = a.stopping(ctx, func(ctx context.Context) error {
		result, err = a.gate.service.KillCommand(ctx, a.ref(id), command)
		return err
	})
	return result, err
}

// UseTerminal lends a new terminal to use, which must return once its context ends.
func (a *Account) UseTerminal(ctx context.Context, id string, spec backend.TerminalSpec, use func(context.Context, backend.Terminal)) error {
	return a.awake(ctx, func(ctx context.Context) error {
		terminal, err := a.gate.service.OpenTerminal(ctx, a.ref(id), spec)
		if err != nil {
			return err
		}
		defer terminal.Close() //nolint:errcheck // Its program may have ended.
		use(ctx, terminal)
		return nil
	})
}

// Dialer connects to one port of one sandbox.
type Dialer func(context.Context) (net.Conn, error)

// UsePort admits one request to a port. The sandbox is looked up each time, so use may keep connections to it. The request
// prevents a suspend, unless it upgrades: a WebSocket lasts through one, as a terminal does.
func (a *Account) UsePort(ctx context.Context, id string, port int, upgrades bool, use func(context.Context, Dialer) error) error {
	return a.awake(ctx, func(ctx context.Context) error {
		done, err := a.gate.service.Use(ctx, a.ref(id))
		if err != nil {
			return err
		}
		if upgrades {
			done()
		} else {
			defer done()
		}
		return use(ctx, func(ctx context.Context) (net.Conn, error) { return a.gate.service.DialPort(ctx, a.ref(id), port) })
	})
}
