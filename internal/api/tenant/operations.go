package tenant

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"time"

	"github.com/agentvm/agentvm/internal/api/backend"
)

// Get describes a sandbox. Like List, Delete and Suspend, it wakes nothing, and so works while the token is on hold.
func (a *Account) Get(ctx context.Context, id string) (backend.Sandbox, error) {
	return a.Gate.service.Get(ctx, a.ref(id))
}

// List returns the token's sandboxes, oldest first.
func (a *Account) List(ctx context.Context) ([]backend.Sandbox, error) {
	return a.Gate.service.List(ctx, a.Token)
}

// Delete removes a sandbox and its files.
func (a *Account) Delete(ctx context.Context, id string) error {
	return a.Gate.service.Delete(ctx, a.ref(id))
}

// Suspend saves a sandbox to disk until a request needs it, or until the given time if that is not zero.
func (a *Account) Suspend(ctx context.Context, id string, until time.Time) (backend.Sandbox, error) {
	if until.IsZero() {
		return a.Gate.service.Suspend(ctx, a.ref(id), until)
	}
	return billableResult(ctx, a, 0, func(ctx context.Context) (backend.Sandbox, error) { // A scheduled wake counts as a wake.
		return a.Gate.service.Suspend(ctx, a.ref(id), until)
	})
}

// Resume wakes a sandbox.
func (a *Account) Resume(ctx context.Context, id string) (backend.Sandbox, error) {
	return billableResult(ctx, a, 0, func(ctx context.Context) (backend.Sandbox, error) { return a.Gate.service.Resume(ctx, a.ref(id)) })
}

// FileTooLarge returns the error for a file that is over the limit.
func (g *Gate) FileTooLarge() error {
	return fmt.Errorf("%w: a file may have at most %s (%d bytes)", ErrTooLarge, g.Settings.Limits.File, int64(g.Settings.Limits.File))
}

// WriteFile stores a file. It writes nothing if reading content fails, or if content is over the limit.
func (a *Account) WriteFile(ctx context.Context, id, path string, content io.Reader) (backend.File, error) {
	return billableResult(ctx, a, 0, func(ctx context.Context) (backend.File, error) {
		limited := http.MaxBytesReader(nil, io.NopCloser(content), int64(a.Gate.Settings.Limits.File))
		file, err := a.Gate.service.WriteFile(ctx, a.ref(id), path, limited)
		if _, over := errors.AsType[*http.MaxBytesError](err); over {
			err = a.Gate.FileTooLarge()
		}
		return file, err
	})
}

// ReadFile passes a file's content to use. The reader is valid only during that call.
func (a *Account) ReadFile(ctx context.Context, id, path string, use func(backend.File, io.Reader) error) error {
	return a.billable(ctx, 0, func(ctx context.Context) error {
		file, content, err := a.Gate.service.ReadFile(ctx, a.ref(id), path)
		if err != nil {
			return err
		}
		defer content.Close() //nolint:errcheck // It is only read.
		return use(file, content)
	})
}

// StatFile describes a file.
func (a *Account) StatFile(ctx context.Context, id, path string) (backend.File, error) {
	return billableResult(ctx, a, 0, func(ctx context.Context) (backend.File, error) {
		return a.Gate.service.StatFile(ctx, a.ref(id), path)
	})
}

// ListFiles returns the files below dir, oldest first.
func (a *Account) ListFiles(ctx context.Context, id, dir string) (files []backend.File, truncated bool, err error) {
	err = a.billable(ctx, 0, func(ctx context.Context) error {
		files, truncated, err = a.Gate.service.ListFiles(ctx, a.ref(id), dir)
		return err
	})
	return files, truncated, err
}

// DeleteFile removes a file.
func (a *Account) DeleteFile(ctx context.Context, id, path string) error {
	return a.billable(ctx, 0, func(ctx context.Context) error { return a.Gate.service.DeleteFile(ctx, a.ref(id), path) })
}

// timeout validates a caller's timeout_seconds. A background command has no default timeout, and a limit of a year.
func (a *Account) timeout(seconds *float64, background bool) (time.Duration, error) {
	fallback, most := time.Duration(a.Gate.Settings.Defaults.Timeout), time.Duration(a.Gate.Settings.Limits.Timeout)
	if background {
		fallback, most = 0, 365*24*time.Hour
	}
	switch {
	case seconds == nil:
		return fallback, nil
	case *seconds <= 0 || *seconds > most.Seconds():
		return 0, backend.Invalid("timeout_seconds must be above 0 and at most %.0f", most.Seconds())
	}
	return max(time.Duration(*seconds*float64(time.Second)), time.Millisecond), nil
}

// RunCode runs Python on the sandbox's kernel.
func (a *Account) RunCode(ctx context.Context, id, source string, timeoutSeconds *float64) (backend.CodeResult, error) {
	timeout, err := a.timeout(timeoutSeconds, false)
	if err != nil {
		return backend.CodeResult{}, err
	}
	return billableResult(ctx, a, 0, func(ctx context.Context) (backend.CodeResult, error) {
		// The toolbox enforces the timeout, but guest code can tamper with it. This backstop allows for a wait behind another
		// run.
		limit := timeout + time.Duration(a.Gate.Settings.Limits.Timeout) + time.Minute
		ctx, cancel := context.WithTimeoutCause(ctx, limit, fmt.Errorf("%w: it did not answer within %s", backend.ErrSandbox, limit))
		defer cancel()
		return a.Gate.service.RunCode(ctx, a.ref(id), backend.Code{Source: source, Timeout: timeout})
	})
}

// Interrupt stops the code that is running.
func (a *Account) Interrupt(ctx context.Context, id string) error {
	return a.billable(ctx, stopSpare, func(ctx context.Context) error { return a.Gate.service.Interrupt(ctx, a.ref(id)) })
}

// Command is a request to run a program.
type Command struct {
	Argv           []string
	Dir, Stdin     string
	Env            map[string]string
	TimeoutSeconds *float64
	Background     bool
	// Stream, if set, receives the output as it comes. The result then contains none.
	Stream func(backend.Chunk) error
}

// Shell returns the Argv that runs a shell command.
func Shell(command string) []string { return []string{"/bin/sh", "-c", command} }

// RunCommand runs a command, and waits for it to exit unless it is a background command.
func (a *Account) RunCommand(ctx context.Context, id string, c Command) (backend.CommandResult, error) {
	timeout, err := a.timeout(c.TimeoutSeconds, c.Background)
	if err != nil {
		return backend.CommandResult{}, err
	}
	command := backend.Command{Argv: c.Argv, Dir: c.Dir, Env: c.Env, Stdin: []byte(c.Stdin), Timeout: timeout}
	return billableResult(ctx, a, 0, func(ctx context.Context) (backend.CommandResult, error) {
		if c.Background {
			return a.Gate.service.StartCommand(ctx, a.ref(id), command)
		}
		return a.Gate.service.RunCommand(ctx, a.ref(id), command, c.Stream)
	})
}

// GetCommand returns a background command's state.
func (a *Account) GetCommand(ctx context.Context, id, command string) (backend.CommandResult, error) {
	return billableResult(ctx, a, 0, func(ctx context.Context) (backend.CommandResult, error) {
		return a.Gate.service.GetCommand(ctx, a.ref(id), command)
	})
}

// KillCommand ends a background command.
func (a *Account) KillCommand(ctx context.Context, id, command string) (backend.CommandResult, error) {
	return billableResult(ctx, a, stopSpare, func(ctx context.Context) (backend.CommandResult, error) {
		return a.Gate.service.KillCommand(ctx, a.ref(id), command)
	})
}

// UseTerminal opens a terminal for the duration of use, which must return once its context ends.
func (a *Account) UseTerminal(ctx context.Context, id string, spec backend.TerminalSpec, use func(context.Context, backend.Terminal)) error {
	return a.billable(ctx, 0, func(ctx context.Context) error {
		terminal, err := a.Gate.service.OpenTerminal(ctx, a.ref(id), spec)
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

// UsePort admits one request to a port. Ownership is checked on every request, so use may pool connections. The request blocks a
// suspend unless it upgrades the protocol: like a terminal, a WebSocket survives a suspend.
func (a *Account) UsePort(ctx context.Context, id string, port int, upgrades bool, use func(context.Context, Dialer) error) error {
	return a.billable(ctx, 0, func(ctx context.Context) error {
		done, err := a.Gate.service.Use(ctx, a.ref(id))
		if err != nil {
			return err
		}
		if upgrades {
			done()
		} else {
			defer done()
		}
		return use(ctx, func(ctx context.Context) (net.Conn, error) { return a.Gate.service.DialPort(ctx, a.ref(id), port) })
	})
}

// Touch records activity for a request that a dialect answers from its cache, as for a port request that never dials.
func (a *Account) Touch(ctx context.Context, id string) error {
	return a.UsePort(ctx, id, 0, false, func(context.Context, Dialer) error { return nil })
}
