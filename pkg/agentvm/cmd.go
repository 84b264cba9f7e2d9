package agentvm

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"syscall"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/agentvm/agentvm/internal/api/toolbox"
	"github.com/agentvm/agentvm/internal/sandbox"
	"github.com/agentvm/agentvm/pkg/agentvm/support/guest"
)

const (
	// killTimeout is how long, on hardware, a guest gets to kill a command before Wait stops waiting.
	killTimeout  = 5 * time.Second
	killInterval = 100 * time.Millisecond
)

var (
	errNotStarted = errors.New("the command has not been started")
	errNotKilled  = errors.New("the sandbox has not killed the command, which may run until the sandbox is closed")
	errOutputLost = errors.New("some of the command's output was lost")
)

// Cmd is a command in a sandbox, and is used like an [os/exec.Cmd]. It runs only once.
type Cmd struct {
	// Args holds the program and its arguments. The program is looked up in the sandbox's PATH.
	Args []string
	// Env holds NAME=value pairs, which are added to the sandbox's environment.
	Env []string
	// Dir and User replace the sandbox's working directory and user. A relative Dir starts at the sandbox's.
	Dir, User string

	// Stdin is the command's input. If it is nil, the input is empty. No Read starts once the command has ended, but Wait does
	// not wait for a Read that is in progress, whose data is dropped.
	Stdin io.Reader
	// Stdout and Stderr receive the output. If one is nil, that output is discarded. They may be the same writer. If a Read or a
	// Write fails, the command is killed.
	Stdout, Stderr io.Writer
	// Terminal, unless it is nil, runs the command in a terminal of that size. All output then goes to Stdout.
	Terminal *TerminalSize

	ctx     context.Context
	sandbox *Sandbox
	// mode is one of the modes of package guest, or empty for a caller's command.
	mode    string
	process *sandbox.Process
	// done is closed when the command has ended, and err has been set.
	done chan struct{}
	err  error
}

// TerminalSize is in characters.
type TerminalSize struct{ Columns, Rows uint16 }

// ExitError reports that a command did not exit with status 0.
type ExitError struct {
	// Code is what a shell would report: the exit status, 128 plus the number of a fatal signal, 127 if the program or the
	// directory does not exist, or 126 if the command could not be started for another reason.
	Code int
	// Stderr holds the end of the standard error, if Output has collected it. Like all output, it is not safe to print as it is.
	Stderr []byte
}

func (e *ExitError) Error() string { return fmt.Sprint("exit status ", e.Code) }

// Command returns a Cmd that runs a program with arguments. If ctx ends before the command does, the command is killed, together
// with every process that it has started. The guest does the killing, so only Close is enforced against a hostile guest.
func (s *Sandbox) Command(ctx context.Context, program string, args ...string) *Cmd {
	return &Cmd{Args: append([]string{program}, args...), ctx: ctx, sandbox: s}
}

// Run starts the command and waits for it.
func (c *Cmd) Run() error {
	if err := c.Start(); err != nil {
		return err
	}
	return c.Wait()
}

// Output runs the command and returns its standard output. Beyond Options.MaxOutput, it kills the command and fails with
// [ErrTooLarge].
func (c *Cmd) Output() ([]byte, error) {
	if c.Stdout != nil {
		return nil, errors.New("the command's Stdout is already set")
	}
	stdout, stderr := c.newBuffer(), &tailBuffer{}
	c.Stdout = stdout
	if c.Stderr == nil {
		c.Stderr = stderr
	}
	err := c.Run()
	if exit, ok := errors.AsType[*ExitError](err); ok {
		exit.Stderr = stderr.data
	}
	return stdout.data.Bytes(), err
}

// CombinedOutput is like Output, and returns the standard error too. The order between the two streams is not exact.
func (c *Cmd) CombinedOutput() ([]byte, error) {
	if c.Stdout != nil || c.Stderr != nil {
		return nil, errors.New("the command's Stdout or Stderr is already set")
	}
	both := c.newBuffer()
	c.Stdout, c.Stderr = both, both
	err := c.Run()
	return both.data.Bytes(), err
}

// Start starts the command, and resumes the sandbox first if it is suspended.
func (c *Cmd) Start() error {
	switch {
	case c.sandbox == nil:
		return errors.New("a Cmd must come from Sandbox.Command")
	case c.process != nil:
		return errors.New("the command has already been started")
	}
	if err := cmp.Or(c.sandbox.check(), context.Cause(c.ctx), checkEnv(c.Env)); err != nil {
		return err
	}
	ctx, cancel := context.WithCancelCause(c.ctx)
	streams := &streams{fail: cancel}
	process, err := c.sandbox.container.AddExec(ctx, rand.Text(), c.ociProcess(), streams.opener(c))
	if err == nil {
		if err = process.Start(ctx); err != nil {
			_ = process.Delete(ctx) // It goes with the sandbox at the latest.
		}
	}
	if err != nil {
		defer cancel(nil)
		streams.abort()
		return c.sandbox.explain(orCause(ctx, err))
	}
	streams.copyInput(ctx, c.Stdin, process.Dead())
	c.process, c.done = process, make(chan struct{})
	go func() {
		defer close(c.done)
		defer cancel(nil)
		c.err = c.await(ctx, streams)
	}()
	return nil
}

func (c *Cmd) ociProcess() *specs.Process {
	s, mode := c.sandbox, cmp.Or(c.mode, guest.Exec)
	if c.Terminal != nil {
		mode = guest.ExecInTerminal
	}
	program := toolbox.First
	if mode == guest.Prepare {
		program = toolbox.MountPath // The init process may not have been executed yet.
	}
	args := slices.Concat([]string{program, mode, cmp.Or(c.User, s.config.User), s.resolve(c.Dir)}, c.Args)
	process := toolbox.Process(mergeEnv(s.config.Env, c.Env), args...)
	if size := c.Terminal; size != nil {
		process.ConsoleSize = &specs.Box{Width: uint(size.Columns), Height: uint(size.Rows)}
	}
	return process
}

// await returns the command's result once its output has been copied.
func (c *Cmd) await(ctx context.Context, streams *streams) error {
	state, err := c.process.Wait(ctx)
	if err != nil {
		return c.abandon(context.Cause(ctx), streams)
	}
	_ = c.process.Delete(context.WithoutCancel(ctx)) // It goes with the sandbox at the latest.
	streams.wait()
	if err := streams.failure(); err != nil {
		return err
	}
	if c.mode != guest.Probe && (state.Interrupted || state.Exit.Status == 128+uint32(syscall.SIGKILL)) {
		if err := c.sandbox.checkAfterKill(context.WithoutCancel(ctx), state.Interrupted); err != nil {
			return err
		}
	}
	switch {
	case state.Exit.Status != 0:
		return &ExitError{Code: int(state.Exit.Status)}
	case state.Interrupted:
		return errOutputLost
	}
	return nil
}

// abandon kills a command that has been cancelled, and returns the error for Wait.
func (c *Cmd) abandon(cause error, streams *streams) error {
	defer streams.abort()
	if err := c.kill(); err != nil {
		return errors.Join(cause, err) // The process goes with the sandbox.
	}
	ctx, cancel := c.killContext()
	defer cancel()
	_, _ = c.process.Wait(ctx) // It times out only if Stdout or Stderr is slow.
	_ = c.process.Delete(ctx)  // It goes with the sandbox at the latest.
	return cause
}

func (c *Cmd) killContext() (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.WithoutCancel(c.ctx), c.sandbox.runtime.node.Deadline(killTimeout))
}

// kill returns when the command has ended, and fails if the guest has not ended it within killTimeout.
func (c *Cmd) kill() error {
	ctx, cancel := c.killContext()
	defer cancel()
	signals := []syscall.Signal{syscall.SIGKILL}
	if c.mode == "" && c.Terminal == nil {
		signals = []syscall.Signal{guest.KillSignal, syscall.SIGCONT} // The command may have stopped its supervisor.
	}
	for ctx.Err() == nil {
		for _, sig := range signals {
			_ = c.process.Signal(ctx, sig, false) // It may have exited.
		}
		select {
		case <-c.process.Dead():
			return nil
		case <-time.After(killInterval):
		}
	}
	return errNotKilled
}

// Wait waits until the command has exited and its output has been copied. It returns an [*ExitError] if the status is not 0, the
// context's error if the command was cancelled, and [ErrClosed] or [ErrStopped] if the sandbox has ended before the
// output was complete. If a cancelled command could not be killed, the error says that too.
//
// Processes that the command leaves in the background keep running. They should redirect their output, which is closed.
func (c *Cmd) Wait() error {
	if c.process == nil {
		return errNotStarted
	}
	<-c.done
	return c.err
}

// Signal sends a signal to the started command. SIGKILL also reaches the processes that the command has started, and
// fails if the command does not end. SIGSTOP needs a Terminal.
func (c *Cmd) Signal(sig syscall.Signal) error {
	if c.process == nil {
		return errNotStarted
	}
	select {
	case <-c.done:
		return os.ErrProcessDone
	default:
	}
	if sig == syscall.SIGKILL {
		return c.kill()
	}
	if sig == syscall.SIGSTOP && c.Terminal == nil {
		// It would stop the process that passes signals on, and leave the command running.
		return fmt.Errorf("SIGSTOP for a command without a terminal: %w", errors.ErrUnsupported)
	}
	return c.sandbox.explain(c.process.Signal(c.ctx, sig, false))
}

// Resize changes the size of the started command's terminal.
func (c *Cmd) Resize(size TerminalSize) error {
	if c.process == nil {
		return errNotStarted
	}
	return c.sandbox.explain(c.process.Resize(c.ctx, uint32(size.Columns), uint32(size.Rows)))
}

func (c *Cmd) newBuffer() *limitedBuffer {
	if c.sandbox == nil {
		return &limitedBuffer{} // Start reports the mistake.
	}
	return &limitedBuffer{limit: c.sandbox.runtime.options.MaxOutput}
}
