// Package backend defines the Service that runs the API's sandboxes, with its types and errors. Each subpackage implements it on
// one platform. A sandbox is its disk and its record: it outlives its VM, and only a delete or its expiry removes it. Several
// processes may use the same sandboxes at once, and any of them may be killed at any moment.
package backend

import (
	"context"
	"fmt"
	"io"
	"net"
	"time"
)

// PublicError is a class of errors that the caller or the sandbox has caused. The text of an error that wraps a PublicError may
// be shown to the caller. Any other error may reveal details of the node, and is only logged.
type PublicError string

func (e PublicError) Error() string { return string(e) }

const (
	// ErrNotFound is for a sandbox, file or command. Another owner's sandbox is not found.
	ErrNotFound PublicError = "not found"
	// ErrInvalid is for a bad argument.
	ErrInvalid PublicError = "invalid request"
	// ErrForbidden is for something that the operator does not allow, such as a domain outside the widest policy.
	ErrForbidden PublicError = "not allowed"
	// ErrQuota means that an owner has too many sandboxes, or a sandbox has too many background commands or open calls.
	ErrQuota PublicError = "quota reached"
	// ErrExpired means that the sandbox's data is gone. Only Get, List and Delete still work on it.
	ErrExpired PublicError = "the sandbox has expired"
	// ErrStopped means that the VM died during a request.
	ErrStopped PublicError = "the sandbox stopped during the request: its processes are gone, and the next request boots it again on its disk"
	// ErrBusy refuses a suspend while a caller waits for the sandbox.
	ErrBusy PublicError = "the sandbox is in use"
	// ErrNoKernel means that the image has no Python with ipykernel.
	ErrNoKernel PublicError = "the image cannot run Python code"
	// ErrUnreachable means that nothing listens on a port.
	ErrUnreachable PublicError = "the port does not answer"
	// ErrSandbox means that an operation failed inside the sandbox, for example on a full disk, or that its reply was malformed.
	ErrSandbox PublicError = "the sandbox failed"
)

// Invalid returns an ErrInvalid with a formatted reason.
func Invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrInvalid, fmt.Sprintf(format, args...))
}

// Ref names a sandbox and the owner who asks for it.
type Ref struct{ Owner, ID string }

// Service runs sandboxes. It is safe for concurrent use. Its caller, package tenant, has validated names, sizes and durations.
//
// Get, List, Suspend, Detain, Delete and Expire do not wake a suspended sandbox. Every other method wakes the sandbox, restarts
// it if its VM is gone, and counts as activity for as long as it lasts. A Notice reports lost processes.
type Service interface {
	// Create returns once the sandbox runs.
	Create(ctx context.Context, spec Spec) (Sandbox, error)
	Get(ctx context.Context, ref Ref) (Sandbox, error)
	// List returns an owner's sandboxes, oldest first. AnyOwner lists those of all owners.
	List(ctx context.Context, owner string) ([]Sandbox, error)
	Delete(ctx context.Context, ref Ref) error
	// Expire deletes the data of sandboxes that are past their expiry or lifetime, forgets sandboxes that expired long ago, and
	// cleans up after killed processes. Call it every few seconds.
	Expire(ctx context.Context) error
	// Suspend saves the VM to disk until a request needs it, or until the given time, from which expiry then counts. It fails
	// with ErrBusy during Use, and during any request except a terminal or a connection to a port.
	Suspend(ctx context.Context, ref Ref, until time.Time) (Sandbox, error)
	// Detain suspends a sandbox whose owner is on hold. Neither network traffic nor a scheduled wake resumes it.
	Detain(ctx context.Context, ref Ref) error
	// Resume wakes the sandbox and clears its Alarm.
	Resume(ctx context.Context, ref Ref) (Sandbox, error)
	// Use marks the sandbox as in use by a request that the Service does not see, such as one on a pooled connection.
	Use(ctx context.Context, ref Ref) (done func(), err error)
	// Fork creates a sandbox with a copy of another's files, processes, settings and secrets. The parent's terminals and
	// connections are closed in the copy. An empty name means the parent's name.
	Fork(ctx context.Context, ref Ref, name string) (Sandbox, error)

	// WriteFile replaces a file atomically, and creates its directories. If reading content fails, nothing is written and the
	// error wraps the reader's. For all file methods, a path is below DataDir, and may be relative to it.
	WriteFile(ctx context.Context, ref Ref, path string, content io.Reader) (File, error)
	// ReadFile returns a reader that gives exactly File.Size bytes or fails. It is valid until ctx ends or it is closed.
	ReadFile(ctx context.Context, ref Ref, path string) (File, io.ReadCloser, error)
	StatFile(ctx context.Context, ref Ref, path string) (File, error)
	// ListFiles returns up to MaxFiles regular files at any depth below dir ("" for DataDir), oldest first. It skips directories
	// whose names start with a dot.
	ListFiles(ctx context.Context, ref Ref, dir string) (files []File, truncated bool, err error)
	DeleteFile(ctx context.Context, ref Ref, path string) error

	// RunCode runs Python on the sandbox's kernel, after any run that is in progress. An exception or a timeout is a result, not
	// an error. If ctx ends, the code keeps running until its timeout.
	RunCode(ctx context.Context, ref Ref, code Code) (CodeResult, error)
	// Interrupt raises KeyboardInterrupt in any code that is running.
	Interrupt(ctx context.Context, ref Ref) error

	// RunCommand waits for the command to exit, and kills it if ctx ends first. A program that cannot start gives ErrInvalid. If
	// stream is set, it receives all output as it comes, from one goroutine, and the result contains none. An error from stream
	// kills the command.
	RunCommand(ctx context.Context, ref Ref, command Command, stream func(Chunk) error) (CommandResult, error)
	// StartCommand runs a command in the background. Only background commands can be fetched and killed by ID.
	StartCommand(ctx context.Context, ref Ref, command Command) (CommandResult, error)
	// GetCommand returns a background command's state, and the end of its output so far.
	GetCommand(ctx context.Context, ref Ref, id string) (CommandResult, error)
	// KillCommand kills a background command and every process that it started, and returns its final state.
	KillCommand(ctx context.Context, ref Ref, id string) (CommandResult, error)

	// OpenTerminal starts a program on a terminal, which lasts until ctx ends or it is closed. If the program cannot start, the
	// terminal shows the reason and exits with 127.
	OpenTerminal(ctx context.Context, ref Ref, spec TerminalSpec) (Terminal, error)
	// DialPort connects to a TCP port on the sandbox's loopback or external address. ctx bounds only the dial. Each dial costs an
	// exec, so pool connections, but briefly: an open connection keeps the sandbox from idling and expiring.
	DialPort(ctx context.Context, ref Ref, port int) (net.Conn, error)

	// Close leaves the sandboxes running.
	Close() error
}
