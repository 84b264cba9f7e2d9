package driver

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/agentvm/agentvm/internal/sys/tail"
)

// Process is a running VMM.
type Process struct {
	cmd    *exec.Cmd
	output *tail.Buffer
	done   chan struct{}
	// killed is true once Kill has been called.
	killed atomic.Bool
}

// Start launches a VMM in new PID and IPC namespaces. It keeps the tail of the VMM's output, which includes the guest's console.
func Start(cmd *exec.Cmd, c Config) (*Process, error) {
	p := &Process{cmd: cmd, output: tail.New(), done: make(chan struct{})}
	cmd.Stdout, cmd.Stderr, cmd.Dir, cmd.Env = p.output, p.output, "/", []string{}
	if cmd.SysProcAttr == nil {
		cmd.SysProcAttr = &syscall.SysProcAttr{}
	}
	cmd.SysProcAttr.Cloneflags |= syscall.CLONE_NEWPID | syscall.CLONE_NEWIPC
	cmd.SysProcAttr.Setsid = true
	if err := c.Launch(cmd); err != nil {
		return nil, fmt.Errorf("start %s: %w", filepath.Base(cmd.Path), err)
	}
	go func() {
		defer close(p.done)
		_ = cmd.Wait() // Err reads the outcome.
	}()
	return p, nil
}

// PID is the VMM's process ID.
func (p *Process) PID() int { return p.cmd.Process.Pid }

// Exited reports whether Done is closed, after which the PID may be reused.
func (p *Process) Exited() bool {
	select {
	case <-p.done:
		return true
	default:
		return false
	}
}

// CPUTime is the CPU time that the VMM and its guest used. It is 0 until Done is closed.
func (p *Process) CPUTime() time.Duration {
	if !p.Exited() {
		return 0
	}
	return p.cmd.ProcessState.UserTime() + p.cmd.ProcessState.SystemTime()
}

// Done is closed when the VMM has exited.
func (p *Process) Done() <-chan struct{} { return p.done }

// Wrote returns a channel that is signalled when the VMM writes output.
func (p *Process) Wrote() <-chan struct{} { return p.output.Wrote() }

// Err says how the VMM ended. It is valid once Done is closed.
func (p *Process) Err() error {
	if status := p.cmd.ProcessState.Sys().(syscall.WaitStatus); status.Signaled() {
		return fmt.Errorf("the VMM was ended by signal %d (%s)", status.Signal(), status.Signal())
	}
	return fmt.Errorf("the VMM exited with status %d: %s", p.cmd.ProcessState.ExitCode(), likelyCause(p.output.Lines()))
}

// Signal sends sig to the VMM, unless it has exited. Root can always signal its child, so there is no error.
func (p *Process) Signal(sig syscall.Signal) { _ = p.cmd.Process.Signal(sig) }

// Kill sends SIGKILL to the VMM and waits for it to exit. A signal that Firecracker handles can deadlock its logger.
func (p *Process) Kill() {
	p.killed.Store(true)
	p.Signal(syscall.SIGKILL)
	<-p.done
}

// Watch returns a context that also ends, with Err as its cause, when the VMM exits.
func (p *Process) Watch(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	go func() {
		select {
		case <-p.done:
			cancel(p.Err())
		case <-ctx.Done():
		}
	}()
	return ctx, func() { cancel(nil) }
}

// Abandon kills a VMM after an operation failed with err. If the VMM was already exiting, it returns the reason for the exit,
// which says more than the broken connection that it caused. Otherwise it returns err.
func (p *Process) Abandon(err error) error {
	killedExternally := !p.killed.Load() && p.isDying()
	p.Kill()
	if status := p.cmd.ProcessState.Sys().(syscall.WaitStatus); status.Signal() != syscall.SIGKILL || killedExternally {
		return p.Err()
	}
	return err
}

// isDying reports whether the VMM has exited or has a SIGKILL pending. Its sockets close some time before wait returns.
func (p *Process) isDying() bool {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.PID()))
	_, pending, _ := strings.Cut(string(status), "\nShdPnd:")
	var signals uint64
	_, _ = fmt.Sscanf(pending, "%x", &signals) // A process that has exited has no pending signals.
	return err != nil || signals&(1<<(syscall.SIGKILL-1)) != 0 || p.Exited()
}
