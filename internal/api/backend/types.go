package backend

import (
	"io"
	"time"
)

const (
	// AnyOwner lists every owner's sandboxes. No owner has this name.
	AnyOwner = "*"
	// DataDir has a sandbox's files, and is where its code and commands start.
	DataDir = "/mnt/data"
	// MaxFiles bounds a listing.
	MaxFiles = 10000
)

// Spec is what Create makes. The caller has checked that the owner may have this image, template and policy.
type Spec struct {
	// Owner is a token's name. It is also labels.token in the usage records.
	Owner string
	Name  string
	// Image is one that containerd has; its tag is "latest" by default. With a Template, which was saved from one of these sandboxes, it may be empty.
	Image, Template string
	// Memory and Disk are in bytes. Zero is the runtime's default, or the template's. A clone cannot have more
	// memory than its template's VM.
	Memory, Disk int64
	// ExpiresAfter counts from the last activity. For all three, zero is never.
	ExpiresAfter, IdleSuspend, MaxLifetime time.Duration
	Network                                Network
}

// Network is what a sandbox may reach: what Widest, Policy and AllowedDomains all allow, and never another sandbox
// or the node.
type Network struct {
	// Disabled allows nothing, and goes with no domains or secrets.
	Disabled bool
	// Widest is the operator's ceiling, by name: "public" if empty. Every sandbox gets its credentials.
	Widest string
	// Policy is one of the operator's, by name, with its credentials. Empty does not narrow.
	Policy string
	// AllowedDomains are names or wildcards ("*.example"), on ports 80 and 443. None does not narrow.
	AllowedDomains []string
	Secrets        []Secret
}

// Secret is put in place of a placeholder in HTTPS requests to Domain, which must be allowed.
type Secret struct {
	Domain string
	// Name is the variable that has the placeholder. It may come again for another domain, with the same value.
	Name string
	// Value is empty in what this package returns.
	Value string
}

// ForkSpec is how a fork differs from its parent.
type ForkSpec struct {
	// Name is the parent's if empty.
	Name string
}

// Status is a sandbox's state.
type Status string

// A Stopped sandbox has lost its VM while it ran, and has only its disk. One that is past ExpiresAfter or MaxLifetime is Expired.
const (
	Running   Status = "running"
	Suspended Status = "suspended"
	Stopped   Status = "stopped"
	Expired   Status = "expired"
)

// Sandbox is what is known of one without waking it.
type Sandbox struct {
	// ID is "cntr_" and 32 hex digits, and is the container's ID in containerd and in the usage records.
	ID string
	// Spec is as it was given, without the values of secrets, and with a template's Image.
	Spec
	Status              Status
	Created, LastActive time.Time
	// Restarted is when it last booted again on its disk, or zero.
	Restarted time.Time
	// Alarm is the time that a Suspend has set, or zero. A shim keeps it only while it lives, so call Resume once it has passed.
	Alarm time.Time
	// Parent is the ID of the sandbox that this is a fork of.
	Parent string
}

// Source says who made a file, in OpenAI's words.
type Source string

// A file that WriteFile wrote is the user's until something in the sandbox changes it.
const (
	FromUser Source = "user"
	FromCode Source = "assistant"
)

// File is a regular file below DataDir.
type File struct {
	// ID is FileID(Path).
	ID string
	// Path is absolute.
	Path     string
	Size     int64
	Modified time.Time
	Source   Source
}

// Code is Python, as in a notebook's cell.
type Code struct {
	Source string
	// Timeout counts from when the code starts; it is then interrupted. Zero is none.
	Timeout time.Duration
}

// Outcome is how a run of code or a command stands.
type Outcome string

// Code ends as Completed, Failed, Interrupted or TimedOut. A command is InProgress, Completed (with any exit code),
// TimedOut or Killed.
const (
	InProgress  Outcome = "running"
	Completed   Outcome = "completed"
	Failed      Outcome = "failed"
	Interrupted Outcome = "interrupted"
	TimedOut    Outcome = "timed_out"
	Killed      Outcome = "killed"
)

// CodeResult is what a run gave.
type CodeResult struct {
	Outcome        Outcome
	Stdout, Stderr string
	// Value is the last expression, as text.
	Value string
	// Error is nil if the run is Completed. Its name is "KernelDied" if the kernel did.
	Error *CodeError
	// Images are PNGs.
	Images [][]byte
	// Files are those that the run made or changed.
	Files []File
	// Truncated says that some text, images or files were left out.
	Truncated bool
	// Restarted says that the kernel died, in this run or since the last, and so the earlier variables are gone.
	Restarted bool
}

// CodeError is an exception, without colours.
type CodeError struct {
	Name, Value string
	Traceback   []string
}

// Command is a program to run. For a shell's command, give {"/bin/sh", "-c", text}.
type Command struct {
	Argv []string
	// Dir is DataDir if empty, or relative to it, or anywhere in the sandbox.
	Dir string
	// Env adds to the image's.
	Env   map[string]string
	Stdin []byte
	// Timeout kills the command and all that it started. Zero is none.
	Timeout time.Duration
}

// Chunk is a piece of a command's output. It may end inside a character, and Data lasts only for the call.
type Chunk struct {
	Stderr bool
	Data   []byte
}

// CommandResult is a command's state.
type CommandResult struct {
	// ID is "cmd_" and 24 hex digits.
	ID      string
	Outcome Outcome
	// ExitCode is 128 and the number of a signal that ended it. It means nothing while the command is InProgress.
	ExitCode int
	// Stdout and Stderr have the last Config.MaxOutput bytes each, which need not be UTF-8.
	Stdout, Stderr []byte
	Truncated      bool
}

// TerminalSpec is a program for a terminal.
type TerminalSpec struct {
	// Argv is bash or sh if empty.
	Argv []string
	Dir  string
	Env  map[string]string
	// Rows and Columns are 24 and 80 if zero.
	Rows, Columns uint16
}

// Terminal is read for the screen, until io.EOF, and written for the keys. Close hangs it up.
type Terminal interface {
	io.ReadWriteCloser
	Resize(rows, columns uint16) error
	// ExitCode is the program's, once Read has returned io.EOF.
	ExitCode() int
}
