// Package backend has the operations behind `agentvm serve` and `agentvm mcp`, as a client of containerd and
// our runtime. A sandbox is its container's labels, its disk, and a directory with its secrets and any saved memory. It
// outlasts its VM, and only a delete or its expiry removes it. A process that uses this package may be killed at any
// moment, and several may run at once.
package backend

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"net"
	"time"
)

// Errors wrap one of these when the caller is to blame, or the sandbox; their text is then fit to show to the caller.
// Any other error is the node's.
var (
	// ErrNotFound is for a sandbox, file or command. Another owner's sandbox is not found.
	ErrNotFound = errors.New("not found")
	// ErrInvalid is for a bad argument.
	ErrInvalid = errors.New("invalid request")
	// ErrForbidden is for a domain that the widest policy does not allow.
	ErrForbidden = errors.New("not allowed")
	// ErrQuota says that an owner has as many sandboxes as it may, or a sandbox too many background commands or open
	// calls.
	ErrQuota = errors.New("quota reached")
	// ErrExpired says that the sandbox has ended. Only Get, List and Delete work on it.
	ErrExpired = errors.New("the sandbox has expired")
	// ErrStopped says that the VM ended under a request. The next request starts another.
	ErrStopped = errors.New("the sandbox stopped during the request: its processes are gone, and the next request boots it again on its disk")
	// ErrBusy refuses a suspend while a caller waits for the sandbox.
	ErrBusy = errors.New("the sandbox is in use")
	// ErrNoKernel says that the image has no Python with ipykernel.
	ErrNoKernel = errors.New("the image cannot run Python code")
	// ErrUnreachable says that nothing listens on a port.
	ErrUnreachable = errors.New("the port does not answer")
	// ErrSandbox says that the sandbox could not do it: its disk is full, say, or it answered with nonsense.
	ErrSandbox = errors.New("the sandbox failed")
)

// Ref names a sandbox, and who asks for it.
type Ref struct{ Owner, ID string }

// Service is what Open returns, and what a test may fake. It is safe for concurrent use.
//
// Get, List, Suspend, Detain, Delete and Expire leave a suspended sandbox asleep. All else wakes it, or starts it
// again if it has lost its VM, and counts as activity for as long as it lasts. A Notice tells of lost processes.
type Service interface {
	// Create returns once the sandbox runs.
	Create(ctx context.Context, spec Spec) (Sandbox, error)
	Get(ctx context.Context, ref Ref) (Sandbox, error)
	// List returns an owner's sandboxes, oldest first. AnyOwner gives everybody's.
	List(ctx context.Context, owner string) ([]Sandbox, error)
	Delete(ctx context.Context, ref Ref) error
	// Expire discards the data of sandboxes that are past their expiry or lifetime, forgets those that did so
	// Config.KeepExpired ago, and collects what a killed process left half made. Call it every few seconds.
	Expire(ctx context.Context) error
	// Suspend puts the VM on disk until something needs it, or until a time that is not zero. Its expiry counts from then.
	// It fails with ErrBusy during Use, and during any request but a terminal or a connection to a port.
	Suspend(ctx context.Context, ref Ref, until time.Time) (Sandbox, error)
	// Detain is a Suspend that nothing from the network ends, and no time that was set before.
	Detain(ctx context.Context, ref Ref) error
	// Resume also clears the Alarm.
	Resume(ctx context.Context, ref Ref) (Sandbox, error)
	// Use stands for a request that the Service does not see, such as one on a connection that is already open.
	Use(ctx context.Context, ref Ref) (done func(), err error)
	// Fork makes a sandbox with a copy of another's files, processes, settings and secrets.
	// Its parent's terminals and connections are hung up in it.
	Fork(ctx context.Context, ref Ref, fork ForkSpec) (Sandbox, error)

	// WriteFile replaces a file in one step, and makes its directories. If content fails, nothing is written, and
	// the error wraps content's. Here and below, a path is in DataDir or relative to it; FilePath gives an ID's.
	WriteFile(ctx context.Context, ref Ref, path string, content io.Reader) (File, error)
	// ReadFile streams exactly File.Size bytes, or else the reader fails. It lasts until ctx ends or it is closed.
	ReadFile(ctx context.Context, ref Ref, path string) (File, io.ReadCloser, error)
	StatFile(ctx context.Context, ref Ref, path string) (File, error)
	// ListFiles returns the regular files at any depth below dir ("" for DataDir), oldest first, and MaxFiles at
	// most. It does not go into directories whose names start with a dot.
	ListFiles(ctx context.Context, ref Ref, dir string) (files []File, truncated bool, err error)
	DeleteFile(ctx context.Context, ref Ref, path string) error

	// RunCode runs Python on the sandbox's kernel, after any run that is under way. An exception or a timeout is
	// in the result, and is no error. If ctx ends, the code runs on until its timeout.
	RunCode(ctx context.Context, ref Ref, code Code) (CodeResult, error)
	// Interrupt raises KeyboardInterrupt in the code that runs, if any does.
	Interrupt(ctx context.Context, ref Ref) error

	// RunCommand waits for the command's end. If ctx ends first, the command is killed. With a stream, output goes
	// there as it comes, without a limit and from one goroutine, and is not in the result; its error kills the command.
	// A program that cannot be started is ErrInvalid.
	RunCommand(ctx context.Context, ref Ref, command Command, stream func(Chunk) error) (CommandResult, error)
	// StartCommand runs a command in the background. Only these can be fetched and killed by their ID.
	StartCommand(ctx context.Context, ref Ref, command Command) (CommandResult, error)
	// GetCommand returns a background command's state, and the end of its output so far.
	GetCommand(ctx context.Context, ref Ref, id string) (CommandResult, error)
	// KillCommand kills a background command and all that it started, and returns its last state.
	KillCommand(ctx context.Context, ref Ref, id string) (CommandResult, error)

	// OpenTerminal starts a program on a terminal, which lasts until ctx ends or it is closed.
	// One that cannot be started says why on the screen, and exits with 127.
	OpenTerminal(ctx context.Context, ref Ref, spec TerminalSpec) (Terminal, error)
	// DialPort connects to a TCP port on the sandbox's loopback or its own address. ctx bounds only the dial.
	// It costs an exec, so keep connections for reuse; but an open one keeps the sandbox from idling and expiring.
	DialPort(ctx context.Context, ref Ref, port int) (net.Conn, error)

	// Close leaves the sandboxes running.
	Close() error
}

// Config says where things are. Every field has a default.
type Config struct {
	// Address is containerd's socket: $CONTAINERD_ADDRESS, or /run/containerd/containerd.sock.
	Address string
	// Namespace is containerd's, and has the images: "default".
	Namespace string
	// Snapshotter is containerd's default one if empty.
	Snapshotter string
	// NodeSettings is the runtime's settings file, if it is not /etc/agentvm/config.toml.
	NodeSettings string
	// Subnet gives the sandboxes their addresses: 10.87.0.0/16.
	Subnet string
	// CNIPath has the standard CNI plugins: those that come with Program.
	CNIPath string
	// Resolvers are the sandboxes' name servers: the host's, less those on loopback.
	Resolvers []string
	// Program is the agentvm command, which the runtime calls to set up a network and take it down: this process.
	Program string
	// MaxOutput bounds each of a result's stdout, stderr and value, in bytes: 1 MiB.
	MaxOutput int
	// KeepExpired is how long an expired sandbox stays listed: 24 hours.
	KeepExpired time.Duration
	// Log is told of each restart and each removal: slog's default.
	Log *slog.Logger
}
